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
                command = (
                    "-P",
                    "-m",
                    "kvboost.model.parallel.worker",
                    str(theirs.fileno()),
                    str(number),
                )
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
        """Calls a method of every `Rank`. Any failure ends them all, as they are out of step."""
        with self._lock:
            if self._death:
                raise ClosedError(self._death)
            try:
                for line, own in zip(self._lines, arguments, strict=True):
                    line.send((name, own))
                return self._answers()
            except BaseException as error:
                self._death = f"the ranks have ended ({str(error) or type(error).__name__})"
                self.close()
                raise

    def _answers(self) -> list[Any]:
        waiting: dict[Any, int] = {line.connection: n for n, line in enumerate(self._lines)}
        answers: list[Any] = [None] * len(self)
        while waiting:
            for number in map(waiting.pop, wait(list(waiting))):
                if not (answer := self._lines[number].receive()):
                    raise ClosedError(f"rank {number} has died; make a new engine")
                answers[number], error = answer
                if error:
                    raise error
        return answers


def _end(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()
