"""The engine core. Its step is the only loop: schedule, execute, sample, update."""

import time
from dataclasses import replace

from kvboost.cache.pool import KVPool
from kvboost.engine.scheduler import Scheduler
from kvboost.kernels.devices import compute_stream
from kvboost.model import ModelRunner, is_out_of_memory
from kvboost.sampling.batch import sample_batch
from kvboost.step import StepPlan


class EngineCore:
    """Joins the scheduler, the model runner and the sampler. One thread at a time may use it."""

    def __init__(self, scheduler: Scheduler, runner: ModelRunner, pool: KVPool) -> None:
        self.scheduler, self.runner, self.pool = scheduler, runner, pool
        self.cache = scheduler.cache

    def step(self, waits: bool = True) -> StepPlan:
        """Run the running sequences, usually in one forward pass, or make one edit of moved KV.

        If nothing can run, it `waits` briefly for a tier or for the batching window.
        """
        try:
            with compute_stream(self.runner.device):
                plan = self.scheduler.schedule()
                if not plan.is_empty:
                    self._run(plan)
                elif waits:
                    self.scheduler.wait_for_work()
        except BaseException as error:
            # Neither the model nor a request failed, so the reference counts may be half updated.
            self.scheduler.start_over(error)
            raise
        return plan

    def _run(self, plan: StepPlan) -> None:
        start = time.perf_counter()
        try:
            output = self.runner.execute(plan, self.pool)
        except (Exception, KeyboardInterrupt) as error:
            self.scheduler.fail(plan, error, is_out_of_memory(error))
            return
        sampled = sample_batch(plan, output)
        # On a GPU the pass is still running when the sampler starts, so the two are timed as one.
        self.scheduler.update(plan, replace(output, seconds=time.perf_counter() - start), sampled)

    def close(self) -> None:
        self.cache.close()
        self.runner.close()
