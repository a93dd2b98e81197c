import sys
import tomllib
from pathlib import Path

import pytest

from kvboost.extras import MODULES, has_extra


def test_every_extra_is_known_by_its_own_name():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert {*MODULES, "dev"} == set(project["optional-dependencies"])
    assert all(has_extra(name) for name in MODULES if name != "llama")  # `dev` has the others


@pytest.mark.parametrize(
    ("extra", "command"),
    [
        ("server", "serve"),
        ("cluster", "serve --replicas 2"),
        ("plot", "simulate --traffic zipf --plot hits.png"),
        ("valkey", "cache info --remote-cache valkey://127.0.0.1:1"),
        ("s3", "cache info --remote-cache s3://bucket?endpoint=http://127.0.0.1:1"),
        ("gguf", "generate Hi --model {folder}/config.json"),
        ("lora", "generate Hi --model {folder} --adapter {folder}"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(kvboost, folder, monkeypatch, extra, command):
    monkeypatch.setitem(sys.modules, MODULES[extra][0], None)
    code, _, err = kvboost(*(word.format(folder=folder) for word in command.split()))
    assert (code, f"needs `pip install '.[{extra}]'`" in err) == (2, True)
