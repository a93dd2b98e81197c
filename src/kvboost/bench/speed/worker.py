"""A peer engine in a worker process, which may run under another Python interpreter."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

import psutil

from kvboost.bench.speed.engines import PeerError, Run
from kvboost.bench.speed.workloads import Workload

SCRIPTS = Path(__file__).with_name("workers")
EXIT_SECONDS = 5  # that a worker which stopped replying gets to write its error


@dataclass(frozen=True)
class WorkerSpec:
    """One setting of a peer engine, and how to start it."""

    family: str
    setting: str
    python: Path
    script: Path  # defines the `Engine` that `workers/serve.py` describes
    settings: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.family}, {self.setting}"


def peer_environment(additions: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of another interpreter, which must not see this one's packages."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    return inherited | dict(additions)


def last_line(log: bytes) -> str:
    """Return the last line of a failed process's output, which usually holds the error."""
    return log.decode(errors="replace").strip().rpartition("\n")[2]


class WorkerPeer:
    """An engine with its own prefix cache, in a process that is stopped whenever it is not used.

    Not every engine can empty its cache, and filling it again would take most of the benchmark's
    time. So the cache is kept. Where it holds more of a prompt than the workload allows, the first
    token that must be computed is replaced with another, which makes the rest a miss.
    """

    caches = True

    def __init__(self, spec: WorkerSpec, tokenizer: Any) -> None:
        self.name, self.family, self._tokenizer = spec.name, spec.family, tokenizer
        self._vocab_size = len(tokenizer)
        self._sent: list[list[int]] = []  # every prompt that the cache may hold
        self._cached = 0
        self._shift = 0  # what is added to each prompt's first uncached token
        self._log = TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [spec.python, SCRIPTS / "serve.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=peer_environment(spec.environment),
                process_group=0,  # so that a signal reaches the engine's own children too
            )
        except OSError as error:
            self._log.close()
            raise PeerError(f"cannot run {spec.python}: {error.strerror}") from None
        try:
            self.version = self._ask(script=str(spec.script), settings=spec.settings)["version"]
        except BaseException:
            self.close()
            raise
        self._signal("suspend")

    def supports(self, workload: Workload) -> bool:
        return True

    def prepare(self, workload: Workload) -> None:
        self._signal("resume")
        self._cached, seen = workload.tokens_to_cache(self._tokenizer)
        if seen:
            self._generate([seen], 1)
        end = self._cached + 1
        held = {tuple(sent[:end]) for sent in self._sent}
        for shift in range(self._vocab_size):
            self._shift = shift
            if not any(tuple(prompt[:end]) in held for prompt in self._prompts(workload)):
                break

    def run(self, workload: Workload) -> Run:
        prompts = self._prompts(workload)
        reply = self._generate(prompts, workload.new_tokens)
        self._signal("suspend")
        self._tokenizer.decode(reply["tokens"][-1:])
        first_at = time.perf_counter() - reply["decoding_seconds"]
        return Run(first_at, None, self._cached / len(prompts[0]))

    def complete(self, prompt: list[int], count: int) -> list[int]:
        """Return the `count` tokens that the engine decodes greedily after `prompt`."""
        self._signal("resume")
        tokens: list[int] = self._generate([prompt], count)["tokens"]
        self._signal("suspend")
        return tokens

    def close(self) -> None:
        if not self._log.closed:
            self._signal("kill")
            with suppress(OSError), self._process, self._log:
                pass

    def _prompts(self, workload: Workload) -> list[list[int]]:
        prompts: list[list[int]] = self._tokenizer(list(workload.prompts)).input_ids
        for prompt in prompts:
            prompt[self._cached] = (prompt[self._cached] + self._shift) % self._vocab_size
        return prompts

    def _generate(self, prompts: list[list[int]], count: int) -> dict[str, Any]:
        self._sent += prompts
        reply = self._ask(prompts=prompts, count=count)
        if len(reply["tokens"]) != count:
            self.close()
            raise PeerError(f"it gave {len(reply['tokens'])} tokens when asked for {count}")
        return reply

    def _ask(self, **request: Any) -> dict[str, Any]:
        """Send a request and return the reply. A worker that fails is closed."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError):  # a broken pipe, which Windows reports as an invalid argument
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        try:
            reply: dict[str, Any] = json.loads(self._process.stdout.readline())
        except ValueError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
            self._log.seek(0)
            output = last_line(self._log.read())
            self.close()
            reply = {"error": f"its process ended with status {self._process.returncode}: {output}"}
        if "error" in reply:
            self.close()
            raise PeerError(reply["error"])
        return reply

    def _signal(self, action: Literal["suspend", "resume", "kill"]) -> None:
        """Act on the worker and on the processes that it has started."""
        if sys.platform == "win32":
            if self._process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    worker = psutil.Process(self._process.pid)
                    for process in worker, *worker.children(recursive=True):
                        with suppress(psutil.NoSuchProcess):
                            getattr(process, action)()
        else:
            numbers = {"suspend": signal.SIGSTOP, "resume": signal.SIGCONT, "kill": signal.SIGKILL}
            # macOS gives a PermissionError for a zombie.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, numbers[action])
