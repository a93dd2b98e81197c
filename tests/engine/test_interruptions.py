"""However a call ends, its slots return and the cache stays right."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from kvboost.index import Index
from kvboost.kernels import Twins
from kvboost.kv import Slots
from tests.models import assert_as_stock, assert_no_leak, text

STORED = text(1, 100) + text(2, 100)
PROMPT = [*text(3, 40), *text(2, 100), *text(1, 100), *text(4, 20)]


def at_call(monkeypatch, owner, name, number, act):
    """Runs `act` just after the method's call of that number."""
    method, calls = getattr(owner, name), count()

    def wrapped(*arguments, **keywords):
        result = method(*arguments, **keywords)
        if next(calls) == number:
            act()
        return result

    monkeypatch.setattr(owner, name, wrapped)


def assert_usable(engine, model):
    assert_no_leak(engine)
    assert engine.warm(STORED) == 0
    assert_as_stock(model, PROMPT, engine.generate(PROMPT, 4, "prefix_cache"))


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [(Slots, "take", 0), (Slots, "share", 0), (Index, "insert", 0), (Slots, "release", 0)]
    + [(Twins, "attend", number) for number in range(0, 24, 3)],
)
def test_ctrl_c_anywhere(serve, model, monkeypatch, owner, name, number):
    engine, handler = serve(max_step_tokens=16), signal.getsignal(signal.SIGINT)
    engine.warm(STORED)
    at_call(monkeypatch, owner, name, number, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPT, 8, ignore_eos=True)
    assert signal.getsignal(signal.SIGINT) is handler
    assert_usable(engine, model)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(("name", "number"), [("move", 0), ("attend", 1), ("attend", 22)])
def test_a_failure_inside_the_model(serve, model, monkeypatch, error, name, number):
    def fail():
        raise error

    engine = serve(max_step_tokens=16)
    engine.warm(STORED)
    at_call(monkeypatch, Twins, name, number, fail)
    with pytest.raises(error):
        engine.generate_batch([PROMPT, text(5, 30)], 8, ignore_eos=True)
    assert_usable(engine, model)


def test_an_exception_in_on_token(serve, model):
    engine = serve()
    engine.warm(STORED)
    with pytest.raises(ZeroDivisionError):
        engine.generate(PROMPT, 50, on_token=lambda token: token / 0)
    assert_usable(engine, model)


def test_on_token_may_call_the_engine(serve, model):
    engine, inner = serve(), []
    outer = engine.generate(PROMPT, 3, on_token=lambda t: inner.append(engine.generate([t], 2)))
    assert_as_stock(model, PROMPT, outer)
    assert_as_stock(model, outer.token_ids[:1], inner[0])


def test_leaving_a_stream_stops_its_work_and_keeps_what_was_read(serve, steps):
    engine = serve()
    engine.stream(STORED)  # never started
    for _ in engine.stream(PROMPT, 500, ignore_eos=True):
        break
    steps.clear()
    assert engine.generate(PROMPT, 3, ignore_eos=True).cached_tokens == len(PROMPT) - 1
    assert steps == [[1]] * 3


def test_resetting_the_cache_does_not_harm_a_running_request(serve, model):
    engine = serve()
    engine.warm(STORED)
    stream = engine.stream(STORED, 30, ignore_eos=True)
    next(stream)
    engine.reset_cache()
    engine.warm(text(9, 300))
    list(stream)
    assert_as_stock(model, STORED, stream.result)


def test_threads_share_steps_and_get_their_own_answers(serve, model, steps):
    engine = serve(max_cache_bytes=400 * 768, chunk_size=16)
    prompts = [text(n % 3, 40) + text(n, n) for n in range(24)]

    def ask(prompt):
        engine.cache_stats()
        return engine.generate(prompt, 20, "prefix_cache", ignore_eos=True)

    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(ask, prompts))
    assert max(map(len, steps)) > 1
    for prompt, result in zip(prompts, results, strict=True):
        assert_as_stock(model, prompt, result)
