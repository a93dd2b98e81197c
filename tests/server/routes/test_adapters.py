import openai
import pytest
import requests

from tests.adapters import save_adapter
from tests.bounds import FACTOR, in_bfloat16
from tests.models import stock_logits, text, tiny_model
from tests.server.hosts import HELLO, post


def first_token(url, name):
    asked = {"prompt": text(0, 30), "max_tokens": 1, "temperature": 0, "logprobs": 0}
    answer = post(url, key="a", model=name, **asked).json()
    return answer["model"], answer["choices"][0]["logprobs"]["token_logprobs"][0]


def best(model):
    """Return the top logprob after the prompt, to within 16-bit rounding."""
    stock, rounded = (
        stock_logits(x, text(0, 30), 0).log_softmax(-1).amax(-1)
        for x in (model, in_bfloat16(model))
    )
    # The error of a single value can be near zero by chance, so every position counts.
    return pytest.approx(float(stock[-1]), abs=FACTOR * float((rounded - stock).abs().max()))


def test_an_operator_loads_replaces_and_unloads_while_serving(host, tmp_path):
    model, admin = tiny_model(), {"Authorization": "Bearer root"}
    (tmp_path / "in").mkdir()
    _, url = host(api_keys=("a",), admin_keys=("root",), adapter_dir=tmp_path / "in")
    client, route = openai.OpenAI(base_url=url + "/v1", api_key="a"), url + "/v1/adapters/"
    for seed in (0, 1):
        oracle = save_adapter(model, tmp_path / "in" / "sql", seed)
        assert requests.put(route + "sql", headers={"Authorization": "Bearer a"}).status_code == 403
        assert requests.put(route + "sql", headers=admin).json() == {"adapters": ["sql"]}
        assert first_token(url, "sql") == ("sql", best(oracle))
    assert [each.id for each in client.models.list()] == ["tiny", "sql"]
    assert (
        post(url, "/v1/messages", "a", model="sql", messages=HELLO, max_tokens=1).json()["model"]
        == "sql"
    )
    for name, status in (("sql", 200), ("other", 400)):
        parameters = {"adapter_id": name, "max_new_tokens": 1}
        assert post(url, "/generate", "a", inputs="Hi", parameters=parameters).status_code == status

    save_adapter(model, tmp_path / "out")
    for name in (str(tmp_path / "out"), "../out", "%2e%2e%2fout", "out"):
        assert requests.put(route + name, headers=admin).status_code == 404
        assert first_token(url, name) == ("tiny", best(model))

    (tmp_path / "in" / "sql" / "adapter_model.safetensors").write_bytes(b"")
    refused = requests.put(route + "sql", headers=admin)
    assert (refused.status_code, str(tmp_path) in refused.text) == (400, False)
    assert first_token(url, "sql") == ("sql", best(oracle))
    assert requests.delete(route + "sql", headers=admin).json() == {"adapters": []}
    with pytest.raises(openai.NotFoundError, match="not loaded"):
        client.chat.completions.create(model="sql", messages=HELLO)
