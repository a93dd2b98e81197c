import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants
from transformers.utils import hub as transformers_hub

from kvboost import KVBoost, ModelError
from kvboost.model import gguf_path
from kvboost.options import Options
from tests.gguf_files import write_gguf
from tests.models import byte_tokenizer, tiny_model

FILES = [
    *("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.iq4_xs.gguf"),
    *("m-BF16.gguf", "mmproj-F16.gguf", "Q6_K/m.gguf", "m_q5_0.gguf", "README.md", "config.json"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"),
    *("m-Q2_K.gguf", "m.i1-Q2_K.gguf"),
]
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k_s", "m-Q4_K_S.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "m.iq4_xs.gguf"),
        ("Q5_0", "m_q5_0.gguf"),
        ("Q6_K", "Q6_K/m.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("Q4_0", "m-q4_0.gguf"),
        ("i1-Q2_K", "m.i1-Q2_K.gguf"),
    ],
)
def test_a_type_picks_its_file(folder, tag, file):
    assert gguf_path(f"{folder}:{tag}", Options()) == folder / file


@pytest.mark.parametrize("tag", ["Q4_K", "F16", "Q4_XS", "K_M"])
def test_a_type_that_is_not_there_gets_a_list_of_those_that_are(folder, tag):
    types = "BF16, IQ4_XS, Q2_K, Q4_0, Q4_K_M, Q4_K_S, Q5_0, Q6_K, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"
    with pytest.raises(ModelError, match=f"no GGUF file of type {tag}; it has {types}$"):
        gguf_path(f"{folder}:{tag}", Options())


def test_an_ambiguous_name_is_refused(folder):
    with pytest.raises(ModelError, match=r"with gguf_file: m-Q2_K\.gguf, m\.i1-Q2_K\.gguf"):
        gguf_path(f"{folder}:Q2_K", Options())
    with pytest.raises(ModelError, match="not both"):
        gguf_path(f"{folder}:Q4_0", Options(gguf_file="m-BF16.gguf"))


def test_a_folder_with_a_colon_in_its_name_is_a_folder(tmp_path):
    (folder := tmp_path / "run:Q4_0").mkdir()
    assert gguf_path(folder, Options()) is None


@pytest.mark.parametrize("has_config", [False, True])
def test_a_folder_of_only_gguf_files_says_how_to_name_one(folder, has_config):
    (folder / "config.json").unlink()
    if has_config:
        tiny_model().config.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    with pytest.raises(
        ModelError, match=r"only GGUF files; name one, as in .*:Q4_K_M\. It has BF16"
    ):
        KVBoost.from_pretrained(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on a loopback port, whose repository a/b has a split Q8_0 model and a Q4_0 one."""
    model, words = tiny_model(intermediate_size=96), byte_tokenizer([("t", "h")])
    (root := tmp_path / "repository" / "Q8_0").mkdir(parents=True)
    write_gguf(model, words, root / "m-Q8_0.gguf", tensors_per_part=20)
    write_gguf(model, words, root.parent / "m-Q4_0.gguf", "Q4_0")
    files = {x.relative_to(root.parent).as_posix(): x for x in root.parent.rglob("*.gguf")}
    listing = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
    state = SimpleNamespace(requests=[], is_up=True)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(self.path)
            file = files.get(self.path.split("/", 5)[-1]) if "/a/b/resolve/" in self.path else None
            is_listing = self.path.startswith("/api/models/a/b")
            body = file.read_bytes() if file else json.dumps(listing).encode() * is_listing
            self.send_response(403 if not state.is_up else 200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            if state.is_up:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", sha256(body).hexdigest())
            if not body:
                self.send_header(
                    "X-Error-Code", "EntryNotFound" if "a/b" in self.path else "RepoNotFound"
                )
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # These two clients are shared, and keep the endpoint that they were made with.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr(transformers_hub, "hf_api", HfApi, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


def test_only_the_parts_of_the_named_type_are_downloaded(hub, tmp_path):
    assert KVBoost.from_pretrained("a/b:q8_0").generate("the", 1).token_ids
    downloaded = sorted(x.name for x in (tmp_path / "cache").rglob("snapshots/**/*.gguf"))
    assert downloaded == [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]


def test_gguf_file_may_name_any_part(hub):
    path = gguf_path("a/b", Options(gguf_file="Q8_0/m-Q8_0-00002-of-00002.gguf"))
    assert len(list(path.parent.iterdir())) == 2


def test_the_cache_serves_when_the_hub_fails_or_is_offline(hub, monkeypatch):
    path = gguf_path("a/b:Q8_0", Options())
    hub.is_up = False
    assert gguf_path("a/b:Q8_0", Options()) == path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert KVBoost.from_pretrained("a/b:Q8_0").generate("the", 1).token_ids
    with pytest.raises(ModelError, match="no GGUF file of type Q4_0; it has Q8_0 in the cache"):
        gguf_path("a/b:Q4_0", Options())
    assert not hub.requests


def test_a_repository_that_is_named_wrongly_gets_advice(hub):
    with pytest.raises(ModelError, match=r"as in a/b:Q4_0\. It has Q4_0, Q8_0$"):
        KVBoost.from_pretrained("a/b")
    with pytest.raises(ModelError, match="a/c is neither a folder nor a repository"):
        KVBoost.from_pretrained("a/c:Q4_0")
