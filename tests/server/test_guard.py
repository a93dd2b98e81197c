"""Authentication, and the rejection of invalid requests."""

import json

import pytest
import requests

from tests.models import text
from tests.server.hosts import HELLO, post

CHAT = "/v1/chat/completions"


def cached(url, key, **more):
    usage = post(url, key=key, prompt=text(80, 50), max_tokens=1, **more).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_each_key_and_each_salt_within_it_is_a_namespace(process):
    asked = [("a", None), ("b", None), ("admin", None), ("a", ""), ("a", "s"), ("b", "s")]
    assert [cached(process, key, cache_salt=salt) for key, salt in asked * 2] == [0] * 6 + [49] * 6
    post(process, "/v1/warm", "a", prompt=text(81, 50))
    found = [post(process, "/v1/explain", key, prompt=text(81, 51)).json() for key in "ab"]
    assert [each["cached_tokens"] for each in found] == [50, 0]


def test_every_route_needs_its_key(process):
    paths = requests.get(f"{process}/openapi.json").json()["paths"]
    admins = {"/metrics", "/v1/stats", "/v1/cache", "/v1/adapters/{name}"}
    for path, method in [(each, method) for each in paths for method in paths[each]]:
        codes = [
            requests.request(method, process + path, headers={"x-api-key": key}).status_code
            for key in ("", "é", "a", "admin")
        ]
        refused = [code if code in (401, 403) else None for code in codes]
        expected = [401, 401, 403 if path in admins else None, None]
        assert refused == ([None] * 4 if path == "/health" else expected), path
    assert post(process, "/v1/warm", "a", prompt="text", pin=True).status_code == 403


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Host": "localhost:1"}, 200),
        ({}, {"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({}, {"Host": "rebound.example"}, 403),
        ({}, {"Host": "[", "Origin": "null"}, 403),
        ({}, {"Origin": "http://localhost:1"}, 403),
        ({"allowed_hosts": ("Box.example",)}, {"Host": "box.example:80"}, 200),
        ({"cors_origins": ("http://app.example",)}, {"Origin": "http://app.example"}, 200),
        ({"cors_origins": ("http://app.example",)}, {"Origin": "http://other.example"}, 403),
        ({"admin_keys": ("k",)}, {}, 403),
        ({"host": "0.0.0.0", "allow_anonymous": True}, {}, 403),
    ],
)
def test_a_keyless_server_rejects_other_hosts_and_origins(host, settings, headers, status):
    response = requests.get(f"{host(**settings)[1]}/v1/stats", headers=headers)
    assert response.status_code == status
    is_shared = status == 200 and "cors_origins" in settings
    assert ("access-control-allow-origin" in response.headers) == is_shared


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key"),
        (["--host", ""], "give --api-key"),
        (["--api-key", ""], "a key must be"),
        (["--max-body-bytes", "lots"], "--max-body-bytes must be"),
    ],
)
def test_an_unsafe_server_is_refused_before_a_model_loads(kvboost, flags, message):
    code, _, err = kvboost("serve", "--model", "none", *flags)
    assert (code, message in err) == (2, True)


def test_unknown_fields_nulls_and_parts_are_served(process):
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Hi", "new": 1}], "name": None}
    ]
    body = {
        "messages": parts,
        "max_tokens": 1,
        "stop": None,
        "n": None,
        "tools": [],
        "of_next_month": {},
    }
    as_curl_does = {"x-api-key": "a", "content-type": "application/x-www-form-urlencoded"}
    found = requests.post(process + CHAT, json.dumps(body), headers=as_curl_does).json()
    assert found["usage"]["prompt_tokens"] == 1 + len("[system]Hi\n[assistant]")


def schema(given):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": given}}}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"messages": []}, "the prompt is empty"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "'image_url' is not",
        ),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "nicode"),
        ({"messages": [{"role": "king"}]}, "messages.0.role: Input should be"),
        ({"audio": {"voice": "x"}}, "audio is not supported"),
        ({"tools": [{"type": "custom"}]}, "'custom'"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"functions": [{"name": "old"}]}, "functions is not supported"),
        ({"n": 129}, "from 1 to 128"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"max_tokens": 0}, "at least 1"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"logit_bias": {"258": 1}}, "outside the model's vocabulary"),
        (schema({"$ref": "file:///nowhere.json"}), "json_schema cannot be followed"),
        (schema({"type": "nothing"}), "json_schema cannot be followed"),
        (schema({"enum": ["a" * 300_000]}), "longer than"),
        ({"metadata": json.loads("[" * 65 + "]" * 65)}, "nests more than 64"),
    ],
)
def test_a_bad_chat_is_a_400_that_says_why(process, body, said):
    response = post(process, CHAT, "a", **{"messages": HELLO} | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert said in error["message"]


def test_a_body_must_be_small_json(host):
    _, url = host(max_body_bytes=1000)
    deep = ("[" * 200 + "]" * 200).encode("utf-16")
    bodies = [b"a" * 1001, iter([b"a" * 600] * 2), b"{", b"\xff", b"[]", b"", deep]
    assert [requests.post(url + CHAT, each).status_code for each in bodies] == [413] * 2 + [400] * 5
    assert post(url, prompt='\\"[' * 99, max_tokens=1).status_code == 200
