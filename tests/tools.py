import os

import pytest

from kvboost.model.compat import has_transformers


def needs(name, found):
    """Skips a test that lacks an optional tool, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def needs_transformers(version, feature):
    """Skip a test of a feature that the installed `transformers` is too old for."""
    if not has_transformers(version):
        pytest.skip(f"{feature} needs transformers {version} or later")
