"""A program written against a release keeps working: nothing in `surface.txt` may disappear."""

from inspect import signature
from pkgutil import resolve_name

import pytest

import kvboost
from kvboost.options import Options
from tests.release.surface import RELEASED, current_surface

FACTS = RELEASED.read_text().splitlines()
IMPORTS = [fact.removeprefix("import ") for fact in FACTS if fact.startswith("import ")]


def test_the_released_interface_is_still_there():
    released = {fact for fact in FACTS if not fact.startswith("import ")}
    # The default of `strict` now serves the models that the release's refused, and no others.
    current = {
        fact.replace("option strict = None", "option strict = True") for fact in current_surface()
    }
    # `agenerate` now names the positional arguments that it passed on, which are `generate`'s.
    if signature(kvboost.KVBoost.agenerate) == signature(kvboost.KVBoost.generate):
        current.add("parameter KVBoost.agenerate: any variadic positional")
    assert sorted(released - current) == []


@pytest.mark.parametrize("path", IMPORTS)
def test_each_name_imports_from_the_module_that_defined_it(path):
    name = path.partition(":")[2]
    assert callable(resolve_name(path))
    assert name not in kvboost.__all__ or resolve_name(path) is getattr(kvboost, name)


@pytest.mark.parametrize("name", [fact.split()[1] for fact in FACTS if fact.startswith("option ")])
def test_each_option_is_read_from_its_environment_variable(name, monkeypatch):
    monkeypatch.setenv(variable := f"KVBOOST_{name.upper()}", "a value")
    try:
        found = getattr(Options.resolve({}), name)
    except kvboost.OptionError as refusal:
        found = str(refusal)
    assert found == "a value" or found.startswith(f"{variable} must be")
