"""Checks that this checkout computes exactly what a released commit does.

    python -m scripts.compare_release [--commit 095a77f] [--model NAME]

Both versions run the seeded scenarios of `release_scenarios.py`, each in its own process. Logits
must be bit-identical, and tokens, spans and cache statistics equal. This checkout must also hit
in the disk caches that the release wrote. Without `--model`, tiny random models are used.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]


def build_release(commit, folder):
    """Unpack the commit into `folder`, and compile its kernels there."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, check=True)


def run_scenarios(checkout, work, model):
    """Return each scenario's records, as computed by the package in `checkout`."""
    command = [sys.executable, "-m", "scripts.release_scenarios", work, *filter(None, [model])]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    output = subprocess.check_output(command, cwd=ROOT, env=environment)
    report = json.loads(output)
    if not Path(report["package"]).is_relative_to(checkout):
        sys.exit(f"kvboost was imported from {report['package']}, not from {checkout}")
    return report["scenarios"]


def first_difference(expected, actual):
    """Describe the first field in which two lists of records differ, or return None."""
    for number, (released, current) in enumerate(zip(expected, actual, strict=True)):
        for key in released:
            if released[key] != current[key]:
                return f"record {number}, {key}: {released[key]} became {current[key]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--commit", default="095a77f")
    parser.add_argument("--model", help="a model's name or folder")
    arguments = parser.parse_args()
    with TemporaryDirectory() as release, TemporaryDirectory() as work:
        build_release(arguments.commit, release)
        expected = run_scenarios(Path(release), work, arguments.model)
        actual = run_scenarios(ROOT, work, arguments.model)
    differences = {name: first_difference(expected[name], actual[name]) for name in expected}
    for name, difference in differences.items():
        print(f"{name}: {difference or f'{len(expected[name])} records identical'}")
    sys.exit(any(differences.values()))


if __name__ == "__main__":
    main()
