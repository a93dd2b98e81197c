import random

import numpy as np
import pytest

from kvboost.bench.simulate.replay import Replay
from kvboost.bench.simulate.traffic import TracedRequest
from kvboost.options import GenerationMode, Options
from tests.models import text


def test_a_move_too_small_to_be_worthwhile_is_found_but_not_used():
    replay = Replay(5000, Options(), GenerationMode.CHUNK_KV_REUSE)
    for pieces in ([(0, 100)], [(1, 450), (0, 100), (2, 450)]):
        replay.serve(TracedRequest(pieces, 0))
    assert (replay.found, replay.used) == (100, 0)


@pytest.mark.parametrize("eviction", ["auto", "lru"])
def test_the_simulator_finds_what_the_engine_finds(serve, eviction):
    options = {"chunk_size": 32, "eviction": eviction, "recompute_strategy": "none"}
    engine = serve(max_cache_bytes=768 * 900, **options)
    replay = Replay(900, Options(**options), GenerationMode.CHUNK_KV_REUSE)
    chance, simulated, real = random.Random(0), [], []
    for number in range(60):
        passages = chance.choices(range(14), [1 / rank for rank in range(1, 15)], k=3)
        prompt = [token for seed in (99, *passages) for token in text(seed, 60)] + text(
            100 + number, 20
        )
        result = engine.generate(prompt, 10, ignore_eos=True)
        real.append(result.cached_tokens + result.repaired_tokens)
        replay.serve(TracedRequest(engine._client.inputs.encoder.encode(prompt), 10))
        simulated.append(replay.used - sum(simulated))
    assert engine.cache_stats()["evictions"] > 100
    assert simulated == real


@pytest.mark.parametrize(("slots", "moves"), [(500, False), (600, True)])
def test_a_move_needs_room_for_the_whole_reply_as_in_the_engine(serve, slots, moves):
    engine = serve(max_cache_bytes=768 * slots, recompute_strategy="none")
    replay = Replay(slots, Options(), GenerationMode.CHUNK_KV_REUSE)
    for prompt, output_tokens in (text(0, 200), 1), (text(1, 5) + text(0, 200), 150):
        result = engine.generate(prompt, output_tokens, ignore_eos=True)
        replay.serve(TracedRequest(np.array(prompt, np.int32), output_tokens))
    assert bool(replay.used) == bool(result.moved_tokens) == moves
