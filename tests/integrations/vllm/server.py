"""A real `vllm serve` on loopback, from the environment that `make test-vllm` builds."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import httpx
import openai
import psutil

ROOT = Path(__file__).parents[3]
ENVIRONMENT = ROOT / ".venv" / "vllm"
HOST, START_SECONDS = "127.0.0.1", 900
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or vLLM keeps a core for its scheduler
}


def with_connector(transfer=None, **options):
    """Return the flags that turn the connector on. `transfer` changes vLLM's own settings."""
    config = {
        "kv_connector": "KVBoostConnector",
        "kv_connector_module_path": "kvboost.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": options,
    }
    return (
        "--no-enable-prefix-caching",
        "--kv-transfer-config",
        json.dumps(config | (transfer or {})),
    )


def environment_with(**variables):
    variables = os.environ | SETTINGS | {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"} | variables
    return {name: value for name, value in variables.items() if name != "TRITON_INTERPRET"}


class Vllm:
    def __init__(self, model, *flags, **environment):
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        self.model, self.url = model, f"http://{HOST}:{port}"
        self._command = (
            ENVIRONMENT / "bin" / "vllm",
            "serve",
            model,
            "--host",
            HOST,
            "--port",
            port,
            *flags,
        )
        self._environment = environment_with(**environment)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=300
        )

    def __enter__(self):
        self._log = TemporaryFile("a+")
        output = {"stdout": self._log, "stderr": subprocess.STDOUT, "start_new_session": True}
        self._process = subprocess.Popen(
            [*map(str, self._command)], env=self._environment, **output
        )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health").is_success:
                    return self
            time.sleep(0.5)
        log = self.log
        self.__exit__()
        raise RuntimeError(f"vLLM did not start:\n{log[-20_000:]}")

    def __exit__(self, *_):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    @contextmanager
    def paused(self):
        """Stop its processes, so that they take no time from another server."""
        root = psutil.Process(self._process.pid)
        for process in (processes := [root, *root.children(recursive=True)]):
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.resume()

    def complete(self, prompt, max_tokens=1, *, mode=None, salt=None, model=None, **fields):
        extra = {"cache_salt": salt, "return_tokens_as_token_ids": True, "ignore_eos": True}
        extra["kv_transfer_params"] = mode and {"kvboost": {"mode": mode}}
        return self.client.completions.create(
            model=model or self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=0,
            extra_body=extra,
            **fields,
        )

    def metric(self, name, label=""):
        lines = re.findall(
            rf"^vllm:{name}\{{(.*)\}} (\S+)$", httpx.get(f"{self.url}/metrics").text, re.M
        )
        assert lines, f"vLLM has no metric {name}"
        return sum(float(value) for labels, value in lines if label in labels)
