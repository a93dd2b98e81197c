import json

import pytest

from tests.cli.texts import BODY


@pytest.fixture
def prompts(tmp_path):
    """A file of prompts that differ only in their first tokens."""
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(json.dumps(f"At {n}{n}: {BODY}") for n in range(6)), "utf-16")
    return path
