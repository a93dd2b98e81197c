"""Samples a step's sequences: one by one on the host, or together on a CUDA device."""

from kvboost.sampling.device_sampler import sample_on_device
from kvboost.sampling.sampler import sample_on_host
from kvboost.step import SamplerOutput, StepOutput, StepPlan


def sample_batch(plan: StepPlan, output: StepOutput) -> list[SamplerOutput]:
    """Return a `SamplerOutput` for each sequence of the plan."""
    work = {
        number: (scheduled.sampling, computed.logits)
        for number, (scheduled, computed) in enumerate(zip(plan.batch, output.batch, strict=True))
        if scheduled.sampling and computed.logits is not None
    }
    if any(logits.is_cuda for _, logits in work.values()):
        results = sample_on_device([*work.values()])
    else:
        results = [sample_on_host(*each) for each in work.values()]
    by_number = dict(zip(work, results, strict=True))
    return [by_number.get(number, SamplerOutput()) for number in range(len(plan.batch))]
