"""KVBoost runs without the Unix calls that Windows lacks. `sitecustomize.py` takes them away."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.hosts import launched, post

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation needs /proc")


@pytest.fixture(autouse=True)
def _windows(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "*")


def test_the_library_works():
    """Run `inside.py`, whose tests need the imitation from the start of their process."""
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
    command.append(Path(__file__).with_name("inside.py"))
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_server_answers_and_stores_its_kv(folder, tmp_path):
    with launched(folder, tmp_path / "log", "--disk-cache-dir", tmp_path / "kv") as (process, url):
        response = post(url, prompt="The tide came in. " * 20, max_tokens=2)
        assert response.json()["usage"]["completion_tokens"] == 2
        process.terminate()
        process.wait()
    assert "C kernels are not built" in (tmp_path / "log").read_text()
    assert [*tmp_path.rglob("*.kv")]
