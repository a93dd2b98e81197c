"""Editors and type checkers know every option and keyword."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

from kvboost.api.keywords import EngineKeywords, GenerateKeywords, LoaderKeywords
from kvboost.api.loader_arguments import IGNORED, RENAMED
from kvboost.chat.prompts import CHAT_OPTIONS
from kvboost.options import Generation, Options

PROGRAM = """import kvboost
engine = kvboost.KVBoost.from_pretrained("m", max_cache_bytes="1GB", torch_dtype="auto")
engine.generate("a", 5, top_p=0.5, stop=["x"], json_schema={}, priority=1).miss_reason
kvboost.KVBoost.from_pretrained("m", max_cache_byte="1GB")
engine.stream("a", top_pp=0.5)
engine.generate_batch(["a"], seed="1")
kvboost.patch(object(), heel=True)
kvboost.KVBost
"""


def test_the_typed_keywords_are_the_options():
    options = {each.name for each in fields(Options)}
    assert EngineKeywords.__optional_keys__ == options
    assert LoaderKeywords.__optional_keys__ == {*options, *RENAMED, *IGNORED}
    named = {"max_new_tokens", "mode", "temperature", "do_sample"}
    expected = {each.name for each in fields(Generation)} - named
    assert GenerateKeywords.__optional_keys__ == {*expected, *CHAT_OPTIONS}


def test_mypy_catches_a_misspelled_keyword(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", program]
    said = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    errors = [line.split(":")[1] for line in said.stdout.splitlines() if ": error:" in line]
    assert errors == ["4", "5", "6", "7", "8"], said.stdout
