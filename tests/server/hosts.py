"""Servers on loopback: a real process, or a thread around an engine that a test can reach into."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import requests
import uvicorn

from kvboost.server.app import create_app
from kvboost.server.settings import Settings

HELLO = [{"role": "user", "content": "Hello, which way is the harbour from here?"}]


@contextmanager
def launched(model, log, *flags):
    command = [sys.executable, "-m", "kvboost", "serve", f"--model={model}", "--port=0"]
    with log.open("w") as file:
        process = subprocess.Popen([*command, *map(str, flags)], stderr=file, stdout=file)
    try:
        yield process, announced_url(log, lambda: process.poll() is None)
    finally:
        for each in [
            *(
                psutil.Process(process.pid).children(recursive=True)
                if process.poll() is None
                else ()
            ),
            process,
        ]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def announced_url(log, is_running):
    until(lambda: "Serving" in log.read_text() or not is_running())
    assert is_running(), log.read_text()
    return log.read_text().split(" at ")[-1].split()[0]


def hosted(engine, **settings):
    return served(create_app(engine, Settings("tiny", **settings)))


class _Server(uvicorn.Server):
    """Stops at once. uvicorn polls for its exit, and then sleeps."""

    def __init__(self, app):
        super().__init__(uvicorn.Config(app, lifespan="off", log_config=None, ws="none"))
        self.ready, self.stopped = threading.Event(), Future()

    async def main_loop(self):
        self.ready.set()
        await asyncio.wrap_future(self.stopped)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextmanager
def served(app):
    server = _Server(app)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert server.ready.wait(120)
            yield url
        finally:
            server.stopped.set_result(None)
            thread.join()


def until(holds):
    """Poll until the condition holds. The timeout only keeps a broken test from hanging."""
    limit = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < limit
        time.sleep(0.01)


def post(url, path="/v1/completions", key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return requests.post(url + path, json=body, headers=headers, timeout=120)


def streamed(response):
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def sent(url, path="/v1/completions", key="", **body):
    """Open a connection and request a completion. The test may drop it at any time."""
    data, place = json.dumps(body).encode(), urlsplit(url)
    connection = socket.create_connection((place.hostname, place.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    head += f"x-api-key: {key}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection
