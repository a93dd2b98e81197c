"""The ranks' processes, and the lines to them."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from kvboost.errors import ClosedError

GRACE = 5.0  # seconds for the others to answer once one rank has failed


class Line:
    """Between a process and its own child. Plain pickling, as PyTorch's would share memory."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def send(self, value: object) -> None:
        with suppress(OSError):  # the next `receive` finds that out
            self.connection.send_bytes(pickle.dumps(value))

    def receive(self) -> Any:
        """None if the other side is gone."""
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None


class Group:
    def __init__(self, count: int) -> None:
        self._lines: list[Line] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._death = threading.Lock(), ""
        self.close = weakref.finalize(self, _end, self._processes)
        loopback = "lo" if sys.platform == "linux" else "lo0"
        settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | os.environ
        for number in range(count):
            ours, theirs = socket.socketpair()
            with theirs:
                command = "-P", "-m", "kvboost.model.ranks.rank", str(theirs.fileno()), str(number)
                self._processes.append(
                    subprocess.Popen(
                        [sys.executable, *command], pass_fds=[theirs.fileno()], env=settings
                    )
                )
            self._lines.append(Line(ours.detach()))

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def is_alive(self) -> bool:
        return all(each.poll() is None for each in self._processes)

    def all(self, name: str, *arguments: Any) -> list[Any]:
        return self.each(name, [arguments] * len(self))

    def each(self, name: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Calls a method of every `Rank`. If they do not all succeed or all fail, all are ended."""
        with self._lock:
            if self._death:
                raise ClosedError(self._death)
            self._death = "a call to the ranks was interrupted; make a new engine"
            for line, own in zip(self._lines, arguments, strict=True):
                line.send((name, own))
            answers = self._answers()
            errors = [answer[1] for answer in answers.values() if answer and answer[1]]
            dead = [number for number, answer in answers.items() if not answer]
            if dead or len(answers) < len(self):
                cause = f"rank {dead[0]} has died" if dead else str(errors[0])
                self._death = f"{cause}; make a new engine"
                self.close()
                raise ClosedError(self._death) if dead else errors[0]
            self._death = ""
        if errors:
            raise errors[0]
        return [answers[number][0] for number in range(len(self))]

    def _answers(self) -> dict[int, Any]:
        waiting = {line.connection: (number, line) for number, line in enumerate(self._lines)}
        answers: dict[int, Any] = {}
        while waiting and all(answers.values()):
            failed = any(error for _, error in answers.values())
            ready: Any = wait(list(waiting), GRACE if failed else None)
            if not ready:
                break
            answers |= {number: line.receive() for number, line in map(waiting.pop, ready)}
        return answers


def _end(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()
