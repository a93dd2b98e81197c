from contextlib import ExitStack

import pytest

from kvboost.sampling.sampler import Sampler
from tests.models import EOS, tiny_model
from tests.server.hosts import hosted, launched


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def process(folder, tmp_path_factory):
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
def script(monkeypatch, tokenizer):
    """Makes the model say a text, once."""
    tokens, choose = [], Sampler.choose
    monkeypatch.setattr(
        Sampler, "choose", lambda *given: tokens.pop(0) if tokens else choose(*given)
    )
    return lambda text: tokens.extend([*tokenizer.encode(text, add_special_tokens=False), EOS])
