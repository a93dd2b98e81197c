import os
import subprocess
import sys
from pathlib import Path


def test_schemathesis_finds_no_server_error(host, tmp_path):
    _, url = host({"max_cache_bytes": 384 * 150})  # a small cache keeps outputs short
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    command += [
        "--checks=not_a_server_error",
        "--phases=fuzzing",
        "--seed=0",
        "--request-timeout=120",
    ]
    command += [f"--max-examples={os.environ.get('FUZZ_EXAMPLES', '15')}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
