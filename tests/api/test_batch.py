import torch

from kvboost.api import batch
from kvboost.engine import client
from kvboost.engine.scheduler import Scheduler
from tests.models import text
from tests.server.hosts import until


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


def test_the_requests_of_a_batch_are_audited(serve, monkeypatch, tmp_path):
    monkeypatch.setattr(batch, "MAX_LOGIT_BYTES", 0)
    engine = serve(audit_rate=1, spill_dir=tmp_path)
    engine.warm(text(0, 200))
    engine.generate_batch([[n, *text(0, 200), *text(n, 20)] for n in (1, 2)], 2)
    until(lambda: not engine.cache_stats()["idle_backlog"])
    assert engine.cache_stats()["audited_requests"] == 2
