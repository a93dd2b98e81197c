"""However a call ends, its slots return and the cache stays right."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from kvboost import ClosedError, KVBoost, KVBoostError, ModelError
from kvboost.cache.index import Index
from kvboost.cache.slots import SlotAllocator
from kvboost.engine.step_lock import StepLock
from kvboost.kernels import ReferenceKernels
from tests.models import assert_as_stock, assert_no_leak, text, tiny_model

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


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def assert_usable(engine, model):
    assert_no_leak(engine)
    assert engine.warm(STORED) == 0
    assert_as_stock(model, PROMPT, engine.generate(PROMPT, 4, "prefix_cache"))


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (SlotAllocator, "take", 0),
        (SlotAllocator, "share", 0),
        (Index, "insert", 0),
        (SlotAllocator, "release", 0),
    ]
    + [(ReferenceKernels, "attend", number) for number in range(0, 24, 3)],
)
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGALRM])
@pytest.mark.parametrize("strategy", ["auto", "cacheblend"])
def test_ctrl_c_or_a_timeout_anywhere(
    serve, model, monkeypatch, handle, strategy, sent, owner, name, number
):
    engine = serve(max_step_tokens=16, recompute_strategy=strategy)
    handle(sent, signal.default_int_handler)
    engine.warm(STORED)
    at_call(monkeypatch, owner, name, number, lambda: signal.raise_signal(sent))
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPT, 8, ignore_eos=True)
    assert signal.getsignal(sent) is signal.default_int_handler
    assert_usable(engine, model)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(("name", "number"), [("move", 0), ("attend", 1), ("attend", 22)])
def test_a_failure_inside_the_model(serve, model, monkeypatch, error, name, number):
    def fail():
        raise error

    engine = serve(max_step_tokens=16)
    engine.warm(STORED)
    at_call(monkeypatch, ReferenceKernels, name, number, fail)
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


def test_leaving_a_stream_stops_its_work_and_keeps_what_was_prefilled(serve, steps):
    engine = serve()
    engine.stream(STORED)  # never started
    stream = engine.stream(PROMPT, 500, ignore_eos=True)
    for _ in stream:
        break
    with pytest.raises(KVBoostError, match="not read to its end"):
        _ = stream.result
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


@pytest.mark.parametrize(
    ("owner", "name"), [(Index, "insert"), (SlotAllocator, "share"), (SlotAllocator, "take")]
)
def test_torn_bookkeeping_costs_the_cache_and_never_an_answer(
    serve, model, monkeypatch, owner, name
):
    engine = serve()
    engine.warm(STORED)
    at_call(monkeypatch, owner, name, 0, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.generate(PROMPT, 4)
    engine.warm(STORED)
    assert_usable(engine, model)


def test_logits_that_are_not_finite_fail_that_request_alone(serve):
    model = tiny_model("qwen2")
    model.model.embed_tokens.weight[7] = float("nan")
    engine = serve(model)
    healthy = engine.stream(STORED, 9, ignore_eos=True)
    next(healthy)
    with pytest.raises(ModelError, match="not finite"):
        engine.generate([1, 7])
    list(healthy)
    assert_as_stock(model, STORED, healthy.result)


def test_a_signal_handler_may_close_the_engine(model, tokenizer, monkeypatch, handle):
    engine = KVBoost(model, tokenizer, dtype="float32")
    handle(signal.SIGTERM, lambda *_: engine.close())
    at_call(monkeypatch, ReferenceKernels, "attend", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ClosedError):
        engine.generate(PROMPT, ignore_eos=True)


def test_a_call_from_inside_the_model_is_an_error_not_a_hang(serve, monkeypatch):
    engine = serve()
    at_call(monkeypatch, ReferenceKernels, "attend", 0, engine.cache_stats)
    with pytest.raises(KVBoostError, match="inside its own forward pass"):
        engine.generate(PROMPT)


def test_polling_threads_take_turns_with_the_steps():
    lock, order, done = StepLock(), [], threading.Event()

    def poll(name):
        while not done.is_set() and len(order) < 10_000:
            with lock.held():
                order.append(name)

    with ThreadPoolExecutor(3) as threads:
        with lock.held():
            for name in "ab":
                threads.submit(poll, name)
            threads.submit(lock.step_until, done.is_set, lambda: (order.append("step"), done.set()))
            while len(lock._queue) < 4:
                done.wait(0.001)
        assert done.wait(60)
    assert order.index("step") <= 2
