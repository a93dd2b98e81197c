import threading
from contextlib import ExitStack

import pytest

from kvboost.model import ModelRunner
from kvboost.sampling.sampler import Sampler
from tests.models import EOS, tiny_model
from tests.server.forks import fork_server
from tests.server.hosts import hosted


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def launched():
    """Starts a real server process, as `hosts.launched` does, but without the time for imports."""
    with fork_server() as forked:
        yield forked


@pytest.fixture(scope="session")
def process(launched, folder, tmp_path_factory):
    """The URL of a real server process, which has the keys "a", "b" and "admin"."""
    flags = "--api-key=a", "--api-key=b", "--admin-key=admin", "--max-cache-bytes=20MB"
    with launched(folder, tmp_path_factory.mktemp("server") / "log", *flags) as (_, url):
        yield url


@pytest.fixture
def host(serve):
    """Gives an engine and its server's URL."""
    with ExitStack() as stack:

        def make(options=(), **settings):
            engine = serve(tiny_model(max_position_embeddings=4096), dtype=None, **dict(options))
            return engine, stack.enter_context(hosted(engine, **settings))

        yield make


@pytest.fixture
def host_family(serve_family):
    """Gives an engine of `serve_family` and its server's URL."""
    with ExitStack() as stack:

        def make(family, context=8192, **settings):
            engine = serve_family(family, context)
            return engine, stack.enter_context(hosted(engine, **settings))

        yield make


@pytest.fixture
def passes(monkeypatch):
    """Each forward pass waits for a permit, and is counted as it begins."""
    permits, run = threading.Semaphore(0), ModelRunner.run
    permits.begun = 0

    def held(*given):
        permits.begun += 1
        permits.acquire()
        return run(*given)

    monkeypatch.setattr(ModelRunner, "run", held)
    yield permits
    permits.release(10**4)


@pytest.fixture
def script(monkeypatch, tokenizer):
    """Makes the model say a text, once."""
    tokens, choose = [], Sampler.choose
    monkeypatch.setattr(
        Sampler, "choose", lambda *given: tokens.pop(0) if tokens else choose(*given)
    )
    return lambda text: tokens.extend([*tokenizer.encode(text, add_special_tokens=False), EOS])
