import asyncio
import threading
import time

import pytest

from kvboost import ClosedError, PromptError
from tests.models import assert_as_stock, text


def test_coroutines_and_threads_share_passes(serve, model, steps):
    engine, prompts, seen = serve(), [text(seed, 30) for seed in range(4)], []

    async def streamed(prompt):
        stream = engine.astream(prompt, 60, ignore_eos=True, on_token=seen.append)
        assert "".join([piece async for piece in stream]) == stream.result.output_text
        return stream.result

    async def together():
        return await asyncio.gather(
            streamed(prompts[0]),
            *(engine.agenerate(prompt, 60, ignore_eos=True) for prompt in prompts[1:3]),
            asyncio.to_thread(engine.generate, prompts[3], 60, ignore_eos=True),
        )

    for prompt, result in zip(prompts, results := asyncio.run(together()), strict=True):
        assert_as_stock(model, prompt, result)
    assert seen == results[0].token_ids
    assert [1, 1, 1, 1] in steps


@pytest.mark.parametrize("how", ["break", "cancel"])
def test_leaving_cancels_the_request(serve, steps, how):
    engine = serve()

    async def leave():
        if how == "cancel":
            task = asyncio.create_task(
                engine.agenerate([1], 1000, ignore_eos=True, on_token=lambda _: task.cancel())
            )
            await asyncio.wait([task])
        else:
            async for _ in engine.astream([1], 1000, ignore_eos=True):
                break
        while (await asyncio.to_thread(engine.cache_stats))["running_requests"]:
            pass

    asyncio.run(leave())
    assert len(steps) < 500


def test_ttft_includes_the_wait_for_a_thread_to_tokenize_in(serve, monkeypatch):
    engine, clock, to_thread, waits = serve(), time.perf_counter, asyncio.to_thread, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(waits))
    monkeypatch.setattr(asyncio, "to_thread", lambda *call: waits.append(3600) or to_thread(*call))
    assert asyncio.run(engine.agenerate([1], 1)).ttft_ms > 3600 * 1000


def test_errors_reach_the_coroutine(serve):
    engine = serve()
    with pytest.raises(PromptError):
        asyncio.run(engine.agenerate(""))
    with pytest.raises(ClosedError):
        asyncio.run(engine.agenerate([1], 1000, ignore_eos=True, on_token=lambda _: engine.close()))


def test_a_stream_that_starts_after_close_starts_no_engine_thread(serve):
    engine = serve()
    stream, before = engine.astream("a", 5), set(threading.enumerate())
    engine.close()

    async def read():
        return [piece async for piece in stream]

    with pytest.raises(ClosedError):
        asyncio.run(read())
    assert not set(threading.enumerate()) - before
