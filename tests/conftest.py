import gc
import io
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import pytest

from kvboost import ClosedError, KVBoost
from kvboost.cache.memory import default_budget
from kvboost.cli import main
from kvboost.engine.speculation.costs import StepCost
from kvboost.model import ModelRunner
from tests.chat.families import tokenizer_of
from tests.models import assert_no_leak, byte_tokenizer, real_model, real_tokenizer, tiny_model
from tests.probes import probe_once  # noqa: F401
from tests.scripted import script_replies
from tests.servers import S3, Valkey

if find_spec("hypothesis"):  # `make test-gpu` needs no test tool but pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects of the imported libraries."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(autouse=True)
def _small_default_pool(monkeypatch):
    """A quarter of all memory is millions of a tiny model's slots, which are slow to set up."""
    monkeypatch.setattr(
        "kvboost.engine.budgets.default_budget", lambda x: min(default_budget(x), 256 << 20)
    )


@pytest.fixture(autouse=True)
def _no_outside_options(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("KVBOOST_", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KVBOOST_STARTUP_CACHE", "off")
    # With these, no client looks elsewhere for credentials.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A tiny model as saved on disk."""
    path = tmp_path_factory.mktemp("model")
    tiny_model(max_position_embeddings=4096).bfloat16().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def serve(model, tokenizer):
    """Makes engines, in float32 unless told otherwise, and then proves that none leaked a slot."""
    engines = []

    def make(model=model, tokenizer=tokenizer, **options):
        defaults = {"dtype": "float32", "max_cache_bytes": "200MB"}
        engines.append(KVBoost(model, tokenizer, **defaults | options))
        return engines[-1]

    yield make
    for engine in engines:
        with suppress(ClosedError):
            assert_no_leak(engine)
            engine.reset_cache()
            assert engine.cache_stats()["free_slots"] == engine.cache_stats()["total_slots"]


@pytest.fixture
def serve_real(serve):
    return lambda **options: serve(real_model(), real_tokenizer(), **options)


@pytest.fixture
def serve_family(serve, monkeypatch):
    """Makes a tiny engine with a family's chat template. It says what `engine.replies` lists."""

    def make(family, context=8192, **options):
        tokenizer = tokenizer_of(family)
        model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=context)
        engine = serve(model, tokenizer, dtype=None, **options)
        engine.replies, engine.prompts = [], []

        def reply_to(prompt):
            engine.prompts.append(prompt)
            return engine.replies.pop(0) if engine.replies else "Done."

        script_replies(monkeypatch, tokenizer, reply_to)
        return engine

    return make


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Fixes a pass's and a row's cost, so that drafting ignores the clock. Empty turns it off."""
    line = [10, 1]

    class Fixed(StepCost):
        def line(self):
            return tuple(line)

    monkeypatch.setattr("kvboost.engine.speculation.speculator.StepCost", Fixed)
    return line


@pytest.fixture
def steps(monkeypatch, costs):
    """For each forward pass, how many rows each sequence had in it. Nothing is drafted."""
    costs.clear()
    seen, run = [], ModelRunner.run

    def spy(self, batch, pool):
        seen.append([len(rows.tokens) for rows in batch])
        return run(self, batch, pool)

    monkeypatch.setattr(ModelRunner, "run", spy)
    return seen


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the time of day forward by so many seconds."""
    now, ahead = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: now() + sum(ahead))
    return ahead.append


@pytest.fixture(scope="session")
def valkey():
    with Valkey() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3() as server:
        yield server


@pytest.fixture(params=["valkey", "s3"])
def remote(request):
    """A real server, running and empty."""
    return request.getfixturevalue(request.param).emptied()


@pytest.fixture(params=["disk", "valkey", "s3"])
def lasting(request, tmp_path):
    """The options of an empty tier that outlives an engine."""
    if request.param == "disk":
        return {"disk_cache_dir": tmp_path / "cache"}
    return {"remote_cache": request.getfixturevalue(request.param).emptied().url}


@pytest.fixture
def kvboost(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["kvboost", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as left:
            main()
        return left.value.code, *capsys.readouterr()

    return run
