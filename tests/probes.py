"""Probes each kind of model once, except in the tests that are about loading or alter a model.

The probe runs on dummy weights, so its result follows from the model's class and config.
"""

from copy import deepcopy

import pytest

from kvboost.model import factory
from kvboost.model.probe.probe import probe

PROBES_EVERY_TIME = "tests/model/", "tests/integrations/", "tests/release/"
_specs = {}


@pytest.fixture(autouse=True)
def probe_once(request, monkeypatch):
    def remembered(model, tiled=None):
        if tiled:
            return probe(model, tiled)
        key = type(model), model.dtype, model.config.to_json_string(use_diff=False)
        if key not in _specs:
            _specs[key] = probe(model)
        return deepcopy(_specs[key])  # since an engine fills its RoPE tables

    if not request.node.nodeid.startswith(PROBES_EVERY_TIME):
        monkeypatch.setattr(factory, "probe", remembered)
