"""Starts the tensor-parallel worker processes, and makes remote calls to them."""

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

from kvboost.errors import ClosedError, OptionError

CAN_PASS_SOCKETS = sys.platform != "win32"  # to a child process, by their descriptors


class Channel:
    """One end of the socket between the engine's process and a worker that it started.

    Values are pickled here, because `Connection.send` would move tensors into shared memory.
    """

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)

    def send(self, value: object) -> None:
        with suppress(OSError):  # the next `receive` reports a closed socket
            self.connection.send_bytes(pickle.dumps(value))

    def receive(self) -> Any:
        """Return the next value, or None if the other process has exited."""
        try:
            return pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None


class WorkerGroup:
    """The worker processes, one for each rank. They are killed on `close` or when collected."""

    def __init__(self, world_size: int) -> None:
        if not CAN_PASS_SOCKETS:
            raise OptionError("tensor_parallel does not run on Windows; leave it out, or use WSL")
        self._channels: list[Channel] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._failure = threading.Lock(), ""
        self.close = weakref.finalize(self, _kill, self._processes)
        loopback = "lo" if sys.platform == "linux" else "lo0"
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | os.environ
        command = sys.executable, "-P", "-m", "kvboost.model.parallel.worker"
        for rank in range(world_size):
            engine_end, worker_end = socket.socketpair()
            with worker_end:
                descriptor = worker_end.fileno()
                process = subprocess.Popen(
                    [*command, str(descriptor), str(rank)], pass_fds=[descriptor], env=environment
                )
                self._processes.append(process)
            self._channels.append(Channel(engine_end.detach()))

    def __len__(self) -> int:
        return len(self._channels)

    @property
    def is_alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    def broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every `Worker` with the same arguments, and return results by rank."""
        return self.scatter(method, [arguments] * len(self))

    def scatter(self, method: str, arguments_by_rank: Sequence[Sequence[Any]]) -> list[Any]:
        """Call a method of every `Worker` with its own arguments, and return results by rank.

        Any failure kills all the workers, because their collective operations no longer line up.
        """
        with self._lock:
            if self._failure:
                raise ClosedError(self._failure)
            try:
                for channel, arguments in zip(self._channels, arguments_by_rank, strict=True):
                    channel.send((method, arguments))
                return self._gather()
            except BaseException as error:
                cause = str(error) or type(error).__name__
                self._failure = f"the tensor-parallel workers have stopped ({cause})"
                self.close()
                raise

    def _gather(self) -> list[Any]:
        """Wait for every worker's result, and raise the first error that arrives."""
        pending: dict[Any, int] = {x.connection: rank for rank, x in enumerate(self._channels)}
        results: list[Any] = [None] * len(self)
        while pending:
            for rank in map(pending.pop, wait(list(pending))):
                if not (response := self._channels[rank].receive()):
                    raise ClosedError(f"rank {rank} has died; create a new engine")
                results[rank], error = response
                if error:
                    raise error
        return results


def _kill(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()
