import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs a copy, so that no `.env` of the checkout counts."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".env"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
        runpy.run_path(str(tmp_path / "run.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_listed_and_reuses_text_as_it_says(example, folder, monkeypatch):
    monkeypatch.setenv("KVBOOST_RECOMPUTE_STRATEGY", "none")  # in bytes, all looks like records
    names = [line.split()[0] for line in example("--list").splitlines()]
    parts = dict(zip(names, example("--model", folder).split("\n== ")[1:], strict=True))
    assert names == ["chatbot", "rag", "fewshot", "multiturn", "code"]
    for name, said in parts.items():
        reused = re.findall(r"without; (\d+) of \d+ tokens reused", said)
        assert max(map(int, reused)) > 100
        assert name == "multiturn" or ("reused, approximately" in said) == (name in ("rag", "code"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_come_from_the_env_file(example, folder, tmp_path, encoding, capsys):
    written = (tmp_path / ".env.example").read_text() + f'KVBOOST_MODEL="{folder}"\n'
    (tmp_path / ".env").write_text(
        written + "KVBOOST_MAX_CACHE_BYTES=1KB\n", encoding, newline="\r\n"
    )
    with pytest.raises(SystemExit, match="2"):
        example("--example", "chatbot")
    assert "the cache holds 2;" in capsys.readouterr().err


def test_retrieval_finds_the_passage(example):
    from example_rag import retrieve

    passages = ["the tide is high", "the lamp is lit at dusk", "the keeper is asleep"]
    assert retrieve("When is the lamp lit?", passages, 1) == [passages[1]]
