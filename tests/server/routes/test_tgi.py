import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.server.clients import SCHEMA
from tests.server.hosts import HELLO, post, streamed


@pytest.fixture
def client(process):
    return InferenceClient(process, api_key="a")


def test_text_generation_streamed_or_not(client, process, serve):
    expected = serve(dtype=None).generate("Once upon", 12)
    asked = {"prompt": "Once upon", "max_new_tokens": 12}
    assert (
        client.text_generation(**asked, return_full_text=True) == f"Once upon{expected.output_text}"
    )
    *_, last = events = list(client.text_generation(**asked, stream=True, details=True))
    assert (
        "".join(each.token.text for each in events) == last.generated_text == expected.output_text
    )
    assert (last.details.finish_reason, last.details.generated_tokens) == ("length", 12)
    details = client.text_generation(
        **asked, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert (
        [each.id for each in details.tokens]
        == [each.token.id for each in events]
        == expected.token_ids
    )
    assert "".join(each.text for each in details.prefill) == "<s>Once upon"

    body = {"inputs": "And so: Once upon", "parameters": {"max_new_tokens": 1, "truncate": 9}}
    (event,) = streamed(post(process, "/generate_stream", "a", **body))
    assert event["details"]["input_length"] == 9
    assert post(process, "/generate", "a", **body).json() == {
        "generated_text": event["generated_text"]
    }


def test_a_grammar_a_chat_and_the_info(client, process):
    said = client.text_generation("Where?", grammar={"type": "json", "value": SCHEMA})
    assert json.loads(said)["city"] in ("Oslo", "Lima")
    assert client.chat_completion(HELLO, max_tokens=2, temperature=0).usage.completion_tokens == 2
    assert (
        InferenceClient(process, provider="hf-inference", api_key="a").get_endpoint_info()[
            "max_total_tokens"
        ]
        == 4096
    )


def test_a_refusal_has_tgis_shape(client):
    with pytest.raises(ValidationError, match="watermark is not supported"):
        client.text_generation("Hello", watermark=True)
