import os

import pytest


def needs(name, found):
    """Skips a test that lacks an optional tool, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
