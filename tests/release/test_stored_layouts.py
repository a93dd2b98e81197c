"""KV that KVBoost 0.1.0 stored keeps serving, also where its layout has changed since."""

import shutil

import pytest

from tests.models import text
from tests.release.stored_kv import PROMPT
from tests.release.stored_layouts import CASES, STORED, start
from tests.tools import needs_transformers


@pytest.mark.parametrize(("family", "bits"), CASES)
def test_the_kv_of_the_release_is_converted_as_it_loads(family, bits, tmp_path, monkeypatch):
    needs_transformers("5.27", "the config of these models")
    monkeypatch.setenv("KVBOOST_KERNELS", "pytorch")
    folder, longer = shutil.copytree(STORED, tmp_path / "kv"), PROMPT + text(0, 3)
    with start(family, bits, folder) as engine:
        served, full = engine.generate(longer, 1), engine.generate(longer, 1, "baseline")
        other = engine.generate(text(1, len(PROMPT)) + longer[-3:], 1)
    assert served.cached_tokens == len(PROMPT)
    errors = [(x.first_token_logits - full.first_token_logits).norm() for x in (served, other)]
    assert errors[0] < 0.03 * errors[1]
