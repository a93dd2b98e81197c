"""What an operator uses: the log, counts, flags, TLS, tokenizing and the deployment files."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import requests
import typer

import kvboost as package
from kvboost.cli import app
from tests.server.hosts import HELLO, post, until

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_each_request_has_one_log_line_with_its_id_and_none_of_its_text(host, caplog):
    caplog.set_level("INFO", "kvboost")
    _, url = host(api_keys=("hunter2", "hunter3"), admin_keys=("admin",))
    responses = [
        post(url, key="hunter3", prompt="confidential", max_tokens=2, ignore_eos=True),
        post(url, key="hunter2", prompt="a", cache_mode="confidential"),
        post(url, prompt="confidential"),
        post(url, "/confidential", "hunter2"),
        requests.get(f"{url}/v1/models", headers={"x-request-id": "mine-1", "x-api-key": "admin"}),
        requests.get(f"{url}/v1/models/confidential", headers={"x-request-id": "a b"}),
    ]
    requests.get(f"{url}/health")
    until(lambda: len(caplog.messages) == len(responses))
    lines = dict(re.sub(r"\d+ ms", "T", line).split(" ", 1) for line in caplog.messages)
    assert [lines[response.headers["x-request-id"]] for response in responses] == [
        "POST /v1/completions 200, T, key 2, 13 prompt tokens (0 cached, 0 moved), "
        "miss: never_seen, TTFT T, 2 generated",
        "POST /v1/completions 400, T, key 1, invalid_request_error",
        "POST /v1/completions 401, T, invalid_api_key",
        "POST other 404, T, key 1, not_found_error",
        "GET /v1/models 200, T, admin key 1",
        "GET other 401, T, invalid_api_key",
    ]
    assert "mine-1" in lines
    metrics = requests.get(f"{url}/metrics", headers={"x-api-key": "admin"}).text
    assert 'kvboost_requests_total{route="/v1/completions",status="400"} 1.0' in metrics
    assert 'kvboost_misses_total{reason="never_seen"} 1.0' in metrics


def test_tokenize_counts_what_a_request_would_and_detokenize_undoes_it(process, tokenizer):
    chat = post(process, "/tokenize", "a", messages=HELLO).json()
    usage = post(process, "/v1/chat/completions", "a", messages=HELLO, max_tokens=1).json()["usage"]
    assert (chat["count"], chat["max_model_len"]) == (usage["prompt_tokens"], 4096)
    bare = post(process, "/tokenize", "a", messages=HELLO, add_generation_prompt=False).json()
    assert bare["count"] == chat["count"] - len("[assistant]")
    assert post(process, "/tokenize", "a", prompt="é").json()["tokens"] == tokenizer.encode("é")
    body = {"prompt": "世 a", "add_special_tokens": False, "return_token_strs": True}
    found = post(process, "/tokenize", "a", **body).json()
    assert found["token_strs"] == tokenizer.tokenize("世 a")
    assert post(process, "/detokenize", "a", tokens=found["tokens"]).json() == {"prompt": "世 a"}
    assert post(process, "/detokenize", "a", tokens=[258]).status_code == 400


def test_a_server_from_a_config_file_speaks_tls(launched, folder, tmp_path, monkeypatch):
    key, certificate, config = (tmp_path / name for name in ("key.pem", "cert.pem", "serve.yaml"))
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    config.write_text(
        f"ssl-certfile: {certificate}\nssl_keyfile: {key}\napi-key: [0123, b]\nheal: false\n"
        "served-model-name: of-the-file\nmax-model-len: 50\nlog-level: warning\n",
        "utf-16",
    )
    monkeypatch.setenv("KVBOOST_MAX_MODEL_LEN", "40")
    monkeypatch.setenv("KVBOOST_API_KEY", "which nothing reads")
    flags = f"--config={config}", "--served-model-name=ours"
    with (
        launched(folder, log := tmp_path / "log", *flags) as (_, url),
        requests.Session() as client,
    ):
        client.trust_env, client.verify, client.headers["x-api-key"] = False, certificate, "0123"
        (model,) = client.get(f"{url}/v1/models").json()["data"]
        assert client.get(f"{url}/v1/models", headers={"x-api-key": "123"}).status_code == 401
        answers = [
            client.post(
                f"{url}/v1/completions",
                json={"prompt": [1] * n, "max_tokens": 99, "ignore_eos": True},
            )
            for n in (30, 41)
        ]
    assert (url[:6], model["id"], model["max_model_len"]) == ("https:", "ours", 40)
    assert (answers[0].json()["usage"]["completion_tokens"], answers[1].status_code) == (11, 400)
    assert "/v1/completions" not in log.read_text()


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        ("prot: 1", [], "'prot', which is not a flag"),
        ("api-key: hunter2: [", [], "line 1, is not valid YAML"),
        ("- port", [], "must map flags"),
        ("port: [1, 2]", [], "port takes one value"),
        ("port: many", [], "Invalid value for '--port'"),
        ("", ["--log-level=loud"], "--log-level must be one of"),
        ("", ["--ssl-keyfile=k"], "need --ssl-certfile"),
        ("", ["--ssl-certfile=none"], "cannot be used"),
    ],
)
def test_a_bad_setting_is_refused_before_a_model_loads(kvboost, tmp_path, config, flags, said):
    (file := tmp_path / "serve.yaml").write_text(config)
    code, _, err = kvboost("serve", "--model=none", f"--config={file}", *flags)
    assert (code, said in err, "hunter2" in err) == (2, True, False)


def test_max_model_len_cannot_pass_the_models(serve):
    with pytest.raises(package.OptionError, match="at most the model's context of 1,024"):
        serve(max_model_len=1025)


def test_the_version(kvboost):
    assert kvboost("--version")[:2] == (0, f"kvboost {package.__version__}\n")
    assert f'version = "{package.__version__}"' in (DEPLOY.parent / "pyproject.toml").read_text()


def test_the_deployment_files_use_flags_that_exist():
    unit = re.search(r"ExecStart=\S+kvboost serve(.*)", (DEPLOY / "kvboost.service").read_text())
    image = re.search(r"ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text())
    config = str(DEPLOY / "kvboost.yaml")
    words = shlex.split(unit[1].replace("/etc/kvboost/kvboost.yaml", shlex.quote(config)))
    command = typer.main.get_command(app).commands["serve"]
    for flags in words, json.loads(image[1])[2:]:
        assert command.make_context("kvboost", flags).params["disk_cache_dir"]


def test_the_grafana_dashboard_asks_only_for_metrics_that_exist(host, tmp_path):
    _, url = host({"disk_cache_dir": tmp_path})
    post(url, prompt="a", ignore_eos=True)
    exposed = set(re.findall(r"(?m)^kvboost_\w+", requests.get(f"{url}/metrics").text))
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set() < set(re.findall(r"kvboost_\w+", queries)) <= exposed
