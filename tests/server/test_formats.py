"""Every family's reasoning and calls through each official SDK, and the turn that follows them."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import product

import pytest
from openai.types.responses import ResponseErrorEvent

from tests.chat.families import ARGUMENTS, FUNCTION, PARAMETERS, REPLIES, THOUGHT, TOOL
from tests.server.clients import anthropic_client, final_message, openai_client
from tests.server.hosts import HELLO, post, streamed

CHAT = "/v1/chat/completions"
ANTHROPIC_TOOL = {"name": "weather", "description": "The forecast.", "input_schema": PARAMETERS}


@dataclass
class Round:
    """What the client saw of a reply with one call, and of the request that carried its result."""

    reasoning: str
    call: tuple
    tokens: int  # of the first prompt and its reply
    cached: int  # of the second prompt


def by_chat(url, stream, extra):
    completions = openai_client(url).chat.completions
    asked = {"model": "any", "tools": [TOOL], "extra_body": extra}
    if stream:
        options = {"stream_options": {"include_usage": True}}
        with completions.stream(**asked, messages=HELLO, **options) as events:
            first = events.get_final_completion()
    else:
        first = completions.create(**asked, messages=HELLO)
    assert first.choices[0].finish_reason == "tool_calls"
    (call,) = (said := first.choices[0].message).tool_calls
    assert not said.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    second = completions.create(**asked, messages=[*HELLO, said, result])
    return Round(
        getattr(said, "reasoning_content", ""),
        (call.function.name, json.loads(call.function.arguments)),
        first.usage.total_tokens,
        second.usage.prompt_tokens_details.cached_tokens,
    )


def by_responses(url, stream, extra, stored=False):
    responses = openai_client(url).responses
    asked = {"model": "any", "tools": [FUNCTION], "store": stored, "extra_body": extra}
    if stream:
        with responses.stream(**asked, input=HELLO) as events:
            first = events.get_final_response()
    else:
        first = responses.create(**asked, input=HELLO)
    *thoughts, call = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    if stored:
        second = responses.create(**asked, previous_response_id=first.id, input=[result])
    else:
        second = responses.create(**asked, input=[*HELLO, *first.output, result])
    return Round(
        "".join(item.content[0].text for item in thoughts),
        (call.name, json.loads(call.arguments)),
        first.usage.total_tokens,
        second.usage.input_tokens_details.cached_tokens,
    )


def by_messages(url, stream, extra):
    client = anthropic_client(url)
    send = partial(final_message, client) if stream else client.messages.create
    asked = {"model": "any", "max_tokens": 999, "tools": [ANTHROPIC_TOOL], "extra_body": extra}
    first = send(**asked, messages=HELLO)
    *thoughts, use = first.content
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = send(**asked, messages=[*HELLO, *turns])
    return Round(
        "".join(block.thinking for block in thoughts),
        (use.name, use.input),
        first.usage.input_tokens + first.usage.output_tokens,
        second.usage.cache_read_input_tokens,
    )


@pytest.mark.parametrize("family", REPLIES)
def test_a_call_comes_apart_from_its_reasoning_and_the_next_turn_is_exact(host_family, family):
    engine, url = host_family(family)
    protocols = by_chat, by_responses, partial(by_responses, stored=True), by_messages
    for number, (protocol, stream) in enumerate(product(protocols, [False, True])):
        engine.replies[:] = [REPLIES[family]]
        extra = {"cache_salt": str(number), "cache_mode": "prefix_cache", "temperature": 0}
        extra |= {"reasoning_effort": "high"} if THOUGHT in REPLIES[family] else {}
        found = protocol(url, stream, extra)
        assert found.reasoning.strip() == THOUGHT * (THOUGHT in REPLIES[family])
        assert found.call == ("weather", ARGUMENTS)
        assert found.cached == found.tokens - 1, engine.prompts[-2:]  # the end token has no KV
        assert "rain" in engine.prompts[-1].replace(THOUGHT, "")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_6", "smollm3", "glm4_7"])
def test_the_next_turn_is_exact_with_thinking_off_too(host_family, family):
    engine, url = host_family(family)
    engine.replies += [REPLIES[family].partition("</think>")[2].lstrip()]
    found = by_chat(url, False, {"reasoning_effort": "none", "cache_mode": "prefix_cache"})
    assert found.cached == found.tokens - 1


def test_the_spacing_of_arguments_survives_a_client_that_parses_them(host_family):
    engine, url = host_family("qwen2_5")
    for number, spacing in enumerate([{"separators": (",", ":")}, {"indent": 2}]):
        arguments = json.dumps(dict(reversed(ARGUMENTS.items())), ensure_ascii=False, **spacing)
        engine.replies += [
            f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'
        ]
        found = by_messages(url, True, {"cache_salt": str(number), "cache_mode": "prefix_cache"})
        assert found.cached == found.tokens - 1


def test_gpt_oss_answers_with_its_final_channel(host_family):
    engine, url = host_family("gptoss")
    engine.replies += [
        "<|channel|>analysis<|message|>A product.<|end|><|start|>assistant"
        "<|channel|>final<|message|>42"
    ]
    found = post(url, CHAT, messages=HELLO).json()
    said = found["choices"][0]["message"]
    assert (said["content"], said["reasoning_content"]) == ("42", "A product.")
    assert found["usage"]["completion_tokens_details"]["reasoning_tokens"] > len("A product.")


def test_parallel_calls_stream_their_arguments_under_their_own_indexes(host_family):
    engine, url = host_family("qwen3_coder")
    engine.replies += ["On it.\n\n" + "\n".join([REPLIES["qwen3_coder"]] * 2)]
    chunks = streamed(post(url, CHAT, messages=HELLO, tools=[TOOL], stream=True))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert "".join(delta.get("content", "") for delta in deltas) == "On it."
    assert len({call["id"] for call in calls if "id" in call}) == 2
    for index in (0, 1):
        pieces = [call["function"]["arguments"] for call in calls if call["index"] == index]
        assert (json.loads("".join(pieces)), len(pieces) > 5) == (ARGUMENTS, True)


def test_a_call_that_the_token_limit_cuts_is_not_reported_as_made(host_family):
    engine, url = host_family("qwen2_5")
    engine.replies += [REPLIES["qwen2_5"]] * 3
    asked = {"messages": HELLO, "max_tokens": 50}
    whole = post(url, CHAT, **asked, tools=[TOOL]).json()["choices"][0]
    assert (whole["finish_reason"], "tool_calls" in whole["message"]) == ("length", False)
    events = streamed(post(url, "/v1/messages", **asked, tools=[ANTHROPIC_TOOL], stream=True))
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    asked = {"input": HELLO, "max_output_tokens": 50, "tools": [FUNCTION], "stream": True}
    response = streamed(post(url, "/v1/responses", **asked))[-1]["response"]
    assert {response["status"], *(item["status"] for item in response["output"])} == {"incomplete"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (CHAT, {"reasoning_effort": "none"}),
        ("/v1/responses", {"reasoning": {"effort": "none"}}),
        ("/v1/messages", {"thinking": {"type": "disabled"}}),
    ],
)
def test_thinking_can_be_turned_off_in_each_protocol(host_family, path, fields):
    engine, url = host_family("qwen3")
    for given in ({}, fields):
        assert post(url, path, messages=HELLO, input=HELLO, **given).ok
    assert [prompt.endswith("</think>\n\n") for prompt in engine.prompts] == [False, True]


@pytest.mark.parametrize(
    "arguments", ['{"city": "Oslo", "days": two}}', '{"days": 2, "city": "Os', '{"days": 2}']
)
def test_a_broken_call_reaches_a_stream_as_text_and_never_as_whole_arguments(
    host_family, arguments
):
    engine, url = host_family("qwen2_5")
    text = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}\n</tool_call>'
    engine.replies += [text] * 3
    chunks = streamed(post(url, CHAT, messages=HELLO, tools=[TOOL], stream=True))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    with pytest.raises(json.JSONDecodeError):
        json.loads(
            "".join(x["function"]["arguments"] for d in deltas for x in d.get("tool_calls", ()))
        )

    asked = {"model": "any", "max_tokens": 999, "tools": [ANTHROPIC_TOOL], "messages": HELLO}
    message = final_message(anthropic_client(url), **asked)
    assert (message.content[-1].text, message.stop_reason) == (text, "end_turn")

    asked = {"input": HELLO, "tools": [FUNCTION]}
    response = streamed(post(url, "/v1/responses", **asked, stream=True))[-1]["response"]
    call, said = response["output"]
    assert (call["status"], said["content"][0]["text"]) == ("incomplete", text)
    post(url, "/v1/responses", **asked, previous_response_id=response["id"])
    assert engine.prompts[-1].count(engine.prompts[-2] + text + "<|im_end|>") == 1


def test_gpt_oss_may_speak_before_a_call_and_the_next_turn_is_still_exact(host_family):
    engine, url = host_family("gptoss")
    preamble = "<|channel|>commentary<|message|>A moment.<|end|><|start|>assistant"
    engine.replies += [REPLIES["gptoss"].replace(" to=", preamble + " to=")]
    first = post(url, CHAT, messages=HELLO, tools=[TOOL]).json()
    history = [*HELLO, first["choices"][0]["message"], {"role": "tool", "content": "rain"}]
    usage = post(url, CHAT, messages=history, tools=[TOOL]).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == first["usage"]["total_tokens"] - 1
    post(url, CHAT, messages=[*history, {"role": "assistant", "content": "Wet."}, *HELLO])
    assert history[1]["content"] == "A moment."
    assert "A moment." in engine.prompts[-1]


def test_a_failure_in_a_responses_stream_is_also_a_failed_response(host, monkeypatch):
    url = host()[1]
    monkeypatch.setattr("kvboost.model.ModelRunner.run", lambda *_: 1 / 0)
    *_, failed, error = streamed(post(url, "/v1/responses", input="Hi", stream=True))
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"]["error"]["message"] == error["error"]["message"]
    event = ResponseErrorEvent.model_validate(error)
    assert event.message == error["error"]["message"]
    assert event.sequence_number == failed["sequence_number"] + 1
