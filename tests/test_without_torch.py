import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys, pytest
sys.modules["torch"] = sys.modules["transformers"] = None  # so that importing them fails
plugins = "--disable-plugin-autoload", "-p", "hypothesispytest"  # the others take seconds to import

class OneCaseEach:  # the suite itself runs every case
    def pytest_collection_modifyitems(self, items):
        items[:] = {(x.path, x.originalname): x for x in items}.values()

flags = "-q", *plugins, "--noconftest", "--hypothesis-seed=0"
sys.exit(pytest.main([*flags, "tests/scheduler"], [OneCaseEach()]))
"""


def test_the_schedulers_tests_pass_where_torch_cannot_be_imported():
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
