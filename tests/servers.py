"""Real servers on loopback, which a test may stall, stop and start again."""

import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from tests.tools import needs

HOST, PASSWORD = "127.0.0.1", "dummy-secret"


def finish_fetching():
    for thread in threading.enumerate():
        if thread.name == "kvboost-fetch":
            thread.join()


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __enter__(self):
        self.port = free_port()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self.command(), **quiet)
        while self._process.poll() is None:
            with suppress(ConnectionError), socket.create_connection((HOST, self.port)):
                return self.empty()
            time.sleep(0.01)
        raise RuntimeError(f"{self.command()} ended at once")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def emptied(self):
        self.empty()
        return self

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Valkey(Server):
    def __init__(self, *flags):
        self._flags = flags

    @property
    def url(self):
        return f"valkey://:{PASSWORD}@{HOST}:{self.port}"

    def command(self):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        needs("valkey-server or redis-server", program)
        place = "--bind", HOST, "--port", str(self.port)
        return [program, *place, "--save", "", "--requirepass", PASSWORD, *self._flags]

    def client(self):
        import valkey  # here, so that tests without a server run without the package

        return valkey.Valkey.from_url(self.url)

    def empty(self):
        self.client().flushall()

    def records(self):
        return len([key for key in self.client().scan_iter() if not key.endswith(b":news")])


class S3(Server):
    @property
    def endpoint(self):
        return f"http://{HOST}:{self.port}"

    @property
    def url(self):
        return f"s3://bucket/in/here?endpoint={self.endpoint}&region=us-east-1"

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(self.port)]

    def empty(self):
        self.call("POST", "/moto-api/reset")
        self.call("PUT", "/bucket")

    def records(self):
        return self.call("GET", "/bucket?list-type=2").count(b".kv</Key>")

    def call(self, method, path):
        connection = HTTPConnection(HOST, self.port)
        connection.request(method, path)
        reply = connection.getresponse()
        assert reply.status == 200
        return reply.read()
