"""What coding agents use of the Responses API: stored responses, and custom and grouped tools."""

import json

import openai
import pytest

from kvboost.server import response_store
from tests.chat.families import FUNCTION, PARAMETERS, REPLIES, THOUGHT
from tests.server.clients import openai_client
from tests.server.hosts import post


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_chain_of_responses_is_one_conversation_without_the_old_instructions(host_family):
    engine, url = host_family("qwen2_5")
    responses, previous = openai_client(url).responses, None
    engine.replies += ["Reply 0.", "Reply 1.", "Reply 2."]
    for turn in range(3):
        asked = {"input": f"Turn {turn}.", "instructions": f"Rule {turn}."}
        previous = responses.create(model="any", previous_response_id=previous, **asked).id
    said = ["Rule 2.", "Turn 0.", "Reply 0.", "Turn 1.", "Reply 1.", "Turn 2."]
    roles = ["system", *["user", "assistant"] * 2, "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    assert engine.prompts[-1] == engine.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


def test_a_stored_response_is_its_keys_alone_and_can_be_deleted(process):
    own = openai_client(process).responses
    other = openai_client(process).with_options(api_key="b").responses
    asked = {"model": "any", "input": "Hi", "max_output_tokens": 3}
    stored, unstored = own.create(**asked), own.create(**asked, store=False)
    reference = asked | {"input": [{"type": "item_reference", "id": stored.output[0].id}]}
    assert own.retrieve(stored.id) == stored
    assert own.create(**reference).usage.input_tokens > len("[assistant][assistant]")

    def assert_not_found(responses, response_id):
        for attempt in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(response_id)
        with pytest.raises(openai.NotFoundError, match="no response with that id") as refused:
            responses.create(**asked, previous_response_id=response_id)
        assert refused.value.code == "previous_response_not_found"

    assert_not_found(other, stored.id)
    assert_not_found(own, unstored.id)
    with pytest.raises(openai.NotFoundError):
        other.create(**reference)
    own.delete(stored.id)
    assert_not_found(own, stored.id)


def test_a_key_that_fills_its_store_displaces_only_its_own_oldest(host, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 6000)
    _, url = host(api_keys=("a", "b"))

    def respond(key, **fields):
        return post(url, "/v1/responses", key, input="a" * 500, max_output_tokens=1, **fields)

    kept = respond("b").json()["id"]
    first, *_, last = [respond("a").json()["id"] for _ in range(8)]
    asked = ("a", first), ("a", last), ("b", kept)
    assert [respond(key, previous_response_id=x).status_code for key, x in asked] == [404, 200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_and_namespaced_tools_come_back_as_the_client_named_them(host_family, stream):
    engine, url = host_family("qwen2_5")
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [FUNCTION]},
        {"type": "web_search"},
    ]
    patch = '*** Begin Patch\n+"é"\n'
    engine.replies += [
        call_of("apply_patch", input=patch).replace("\\u00e9", "é")
        + "\n"
        + call_of("mcp__sky__weather", city="Oslo", days=1)
    ]
    responses, asked = openai_client(url).responses, {"model": "any", "tools": tools}
    first = responses.create(**asked, input="Go.", stream=stream)
    first = list(first)[-1].response if stream else first
    custom, grouped = first.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (grouped.namespace, grouped.name) == ("mcp__sky__", "weather")
    offered = "start: PATCH", "Sky.", json.dumps(PARAMETERS), "web_search"
    assert [text in engine.prompts[0] for text in offered] == [True, True, True, False]

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": f"result {number}"}
        for number, call in enumerate(first.output)
    ]
    history = [{"role": "user", "content": "Go."}, *first.output, *results]
    usage = responses.create(**asked, input=history).usage
    assert usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert engine.prompts[1].count("result ") == 2


def test_reasoning_returns_through_a_client_that_keeps_only_encrypted_content(host_family):
    engine, url = host_family("qwen3")
    engine.replies += [REPLIES["qwen3"]]
    asked = {"tools": [FUNCTION], "store": False, "include": ["reasoning.encrypted_content"]}
    thought, call = post(url, "/v1/responses", input="Go.", **asked).json()["output"]
    kept = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    foreign = kept | {"encrypted_content": "gAAAAAB-of-another-provider"}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
    for item in (kept, foreign):
        history = [{"role": "user", "content": "Go."}, item, call, result]
        assert post(url, "/v1/responses", input=history, **asked).ok
    assert [THOUGHT in prompt for prompt in engine.prompts] == [False, True, False]
