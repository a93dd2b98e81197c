"""Forks `kvboost serve` processes from one that has already imported torch and `transformers`.

The fork server of `multiprocessing` would share one list of imports with all other tests.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.server.hosts import announced_url

ROOT = Path(__file__).parents[2]


@contextmanager
def fork_server():
    """Give a function that starts a server as `hosts.launched` does. It has no child processes."""

    @contextmanager
    def forked(model, log, *flags):
        log.write_text("")
        command = ["kvboost", "serve", f"--model={model}", "--port=0", *map(str, flags)]
        print(json.dumps([command, dict(os.environ), str(log)]), file=parent.stdin, flush=True)
        process = psutil.Process(int(parent.stdout.readline()))
        try:
            yield process, announced_url(log, process.is_running)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __spec__.name], cwd=ROOT, **pipes) as parent:
        yield forked


def fork_for_each_line():
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    from kvboost.cli import main

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    for line in sys.stdin:
        if child := os.fork():
            print(child, flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        sys.argv, environment, log = json.loads(line)
        os.environ.clear()
        os.environ.update(environment)
        file = os.open(log, os.O_WRONLY)
        for stream in sys.stdout, sys.stderr:
            os.dup2(file, stream.fileno())
        sys.exit(main())


if __name__ == "__main__":
    fork_for_each_line()
