import torch

from kvboost.api import batch
from kvboost.engine import client
from kvboost.engine.scheduler import Scheduler
from tests.models import text


def test_a_large_batch_is_submitted_in_part_and_its_logits_leave_memory(
    serve, monkeypatch, tmp_path
):
    engine, prompts = serve(spill_dir=tmp_path), [text(seed, 10) for seed in range(40)]
    expected, schedule, held = engine.generate_batch(prompts, 3, "baseline"), Scheduler.schedule, []
    monkeypatch.setattr(client, "MAX_SUBMITTED", 6)
    monkeypatch.setattr(batch, "MAX_LOGIT_BYTES", 7 * 4 * 258)
    monkeypatch.setattr(
        Scheduler,
        "schedule",
        lambda x: held.append(len(x.arrivals) + len(x.waiting) + len(x.running)) or schedule(x),
    )
    results = engine.generate_batch(prompts, 3, "baseline")
    assert max(held) == 6
    assert len({x.first_token_logits.untyped_storage().data_ptr() for x in results}) == 40 // 8
    for result, alone in zip(results, expected, strict=True):
        assert result.token_ids == alone.token_ids
        assert torch.allclose(result.first_token_logits, alone.first_token_logits, atol=1e-4)
