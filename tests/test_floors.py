"""`make test-floors` installs the oldest torch and transformers that the package allows."""

import shutil
import subprocess
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.tools import needs

ROOT = Path(__file__).parents[1]


def test_the_floor_constraints_pin_the_lower_bounds_of_pyproject(tmp_path):
    needs("make", shutil.which("make"))
    constraints = tmp_path / "constraints.txt"
    subprocess.run(["make", f"FLOORS={tmp_path}", constraints], cwd=ROOT, check=True)
    pins = [Requirement(line) for line in constraints.read_text().splitlines()]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {x.name: x.specifier for x in map(Requirement, project["dependencies"])}
    for name in ("torch", "transformers"):
        (floor,) = (bound.version for bound in ranges[name] if bound.operator == ">=")
        assert [str(pin.specifier) for pin in pins if pin.name == name] == [f"=={floor}"]
