"""The official SDK, with its checks of every response's types turned on, and LangChain."""

import json
from typing import Literal

import openai
import pytest
import torch
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.bounds import assert_within_rounding, in_bfloat16
from tests.models import stock_logits, text
from tests.server.clients import openai_client
from tests.server.hosts import HELLO


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


class Weather(BaseModel):
    """Looks up the weather."""

    place: Place
    today: bool


TOOL = openai.pydantic_function_tool(Weather)
GREEDY = {"model": "any", "temperature": 0}


@pytest.fixture
def client(process):
    return openai_client(process)


def test_a_chat_matches_the_library_streamed_or_not_and_usage_shows_reuse(client, serve):
    expected = serve(dtype=None).generate(HELLO, 12)
    asked = GREEDY | {"messages": HELLO, "max_completion_tokens": 12}
    asked["extra_body"] = {"cache_salt": "fresh"}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        *chunks, last = [event.chunk for event in stream if event.type == "chunk"]
    assert whole.choices[0].message.content == expected.output_text
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected.output_text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert whole.usage.prompt_tokens == last.usage.prompt_tokens == expected.prompt_tokens
    assert whole.usage.completion_tokens == last.usage.completion_tokens == 12
    details = [each.usage.prompt_tokens_details for each in (whole, last)]
    assert [each.cached_tokens for each in details] == [0, expected.prompt_tokens - 1]


def test_moved_text_is_reported_and_a_request_may_refuse_it(client):
    client.completions.create(**GREEDY, prompt=text(70, 300))
    for first, mode, moved in ((1, None, True), (2, "prefix_cache", False)):
        asked = {"prompt": [first, *text(70, 300)], "extra_body": {"cache_mode": mode}}
        details = client.completions.create(**GREEDY, **asked).usage.prompt_tokens_details
        assert (details.moved_tokens > 200, details.exact) == (moved, not moved)


def test_n_outputs_differ_and_a_seed_repeats_them(client):
    def replies(seed):
        asked = {"model": "any", "messages": HELLO, "n": 3, "seed": seed, "max_tokens": 10}
        found = client.chat.completions.create(**asked)
        assert [choice.index for choice in found.choices] == [0, 1, 2]
        assert found.usage.prompt_tokens < 70
        return [choice.message.content for choice in found.choices]

    assert replies(-5) == replies(-5) != replies(9)
    assert len(set(replies(1))) == 3


def test_echo_gives_the_hugging_face_logprobs_even_for_a_cached_prompt(client, model):
    prompts = [text(71, 200), text(72, 9)]
    for _ in range(2):
        asked = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 1}
        # The SDK's types have no room for the null that stands for the first token.
        found = json.loads(client.completions.with_raw_response.create(**GREEDY, **asked).text)
        for prompt, choice in zip(prompts, found["choices"], strict=True):
            stock, rounded = (
                stock_logits(x, prompt, 0).log_softmax(-1) for x in (model, in_bfloat16(model))
            )
            first, *rest = choice["logprobs"]["token_logprobs"]
            chosen = range(len(prompt)), [*prompt[1:], stock[-1].argmax()]
            assert first is None
            assert_within_rounding(torch.tensor(rest), stock[chosen], rounded[chosen])
            tops = [max(each.values()) for each in choice["logprobs"]["top_logprobs"][1:]]
            assert_within_rounding(torch.tensor(tops), stock.amax(-1), rounded.amax(-1))


def test_echo_with_no_new_tokens_gives_the_prompt_alone(client):
    found = client.completions.create(**GREEDY, prompt="né", echo=True, max_tokens=0)
    assert (found.choices[0].text, found.usage.completion_tokens) == ("né", 0)
    raw = client.completions.with_raw_response.create(
        **GREEDY, prompt="né!", echo=True, max_tokens=0, logprobs=0
    )
    assert json.loads(raw.text)["choices"][0]["logprobs"]["text_offset"] == [0, 0, 1, 2, 2]


def test_chat_logprobs_spell_out_the_output(client):
    asked = GREEDY | {"messages": HELLO, "max_tokens": 9, "logprobs": True, "top_logprobs": 3}
    (choice,) = client.chat.completions.create(**asked).choices
    chunks = client.chat.completions.create(**asked, stream=True)
    parts = [each.choices[0].logprobs for each in chunks]
    assert [token for part in parts if part for token in part.content] == choice.logprobs.content
    data = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert data.decode(errors="replace") == choice.message.content
    assert all(each.top_logprobs[0].logprob == each.logprob for each in choice.logprobs.content)


def test_the_sdk_adds_up_the_logprobs_of_every_streamed_choice(client):
    asked = GREEDY | {"messages": HELLO, "max_tokens": 3, "logprobs": True, "n": 2}
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    whole = client.chat.completions.create(**asked).choices
    assert [x.logprobs.content for x in streamed] == [x.logprobs.content for x in whole]


@pytest.mark.parametrize("stream", [False, True])
def test_a_forced_call_fits_its_schema_and_its_result_goes_back(client, stream):
    asked = GREEDY | {"messages": HELLO, "tools": [TOOL], "max_tokens": 200}
    if stream:
        with client.chat.completions.stream(**asked, tool_choice="required") as events:
            first = events.get_final_completion()
    else:
        choice = {"type": "function", "function": {"name": "Weather"}}
        first = client.chat.completions.parse(**asked, tool_choice=choice)
    (call,) = (said := first.choices[0].message).tool_calls
    assert (first.choices[0].finish_reason, said.content or None) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    first_prompt = client.chat.completions.create(**asked | {"max_tokens": 1}).usage.prompt_tokens
    asked |= {"messages": [*HELLO, said, result], "max_tokens": 3}
    usage = client.chat.completions.create(**asked).usage
    assert usage.prompt_tokens > first_prompt + len(call.function.arguments)
    assert usage.prompt_tokens_details.cached_tokens >= first_prompt


def test_a_schema_is_followed(client):
    asked = {"model": "any", "messages": HELLO, "response_format": Weather}
    assert isinstance(client.chat.completions.parse(**asked).choices[0].message.parsed, Weather)


@pytest.mark.parametrize("parallel", [True, False])
def test_calls_that_the_model_writes_are_parsed_and_a_strict_one_must_fit(host, script, parallel):
    def said_after(*arguments):
        calls = (json.dumps({"name": "Weather", "arguments": each}) for each in arguments)
        script("One moment. " + "\n".join(f"<tool_call>{each}</tool_call>" for each in calls))
        asked = GREEDY | {"messages": HELLO, "tools": [TOOL], "parallel_tool_calls": parallel}
        return client.chat.completions.create(**asked).choices[0].message

    client = openai_client(host()[1])
    both = [{"today": True, "place": {"city": city}} for city in ("Oslo", "Lima")]
    said = said_after(*both)
    assert said.content == "One moment."
    assert [json.loads(each.function.arguments) for each in said.tool_calls] == both[: 1 + parallel]
    unfit = said_after({"today": True, "place": {"city": "Rome"}})
    assert (unfit.tool_calls, "Rome" in unfit.content) == (None, True)


def test_responses_streamed_or_not(client, serve):
    expected = serve(dtype=None).generate([{"role": "system", "content": "Be brief."}, *HELLO], 12)
    asked = GREEDY | {
        "instructions": "Be brief.",
        "input": HELLO[0]["content"],
        "max_output_tokens": 12,
    }
    whole, events = (
        client.responses.create(**asked),
        list(client.responses.create(**asked, stream=True)),
    )
    deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
    assert (
        whole.output_text
        == "".join(deltas)
        == events[-1].response.output_text
        == expected.output_text
    )
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (
        events[-1].response.usage.input_tokens_details.cached_tokens == expected.prompt_tokens - 1
    )
    assert [each.sequence_number for each in events] == list(range(len(events)))


def test_responses_with_a_schema_and_a_tool_round_trip(client):
    with client.responses.stream(**GREEDY, input="Where?", text_format=Place) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)
    tools = [{"type": "function", **TOOL["function"]}]
    with client.responses.stream(
        **GREEDY, input=HELLO, tools=tools, tool_choice="required"
    ) as stream:
        (call,) = (first := stream.get_final_response()).output
    Weather.model_validate_json(call.arguments)
    items = [
        *HELLO,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "rain"},
    ]
    second = client.responses.create(**GREEDY, input=items, tools=tools, max_output_tokens=2)
    assert second.usage.input_tokens > first.usage.input_tokens + len(call.arguments)


def test_models_and_errors(client, process):
    assert client.models.retrieve(client.models.list().data[0].id).owned_by == "kvboost"
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="any", prompt="a" * 5000)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="c").models.list()


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(process, responses):
    given = {"base_url": f"{process}/v1", "api_key": "a", "use_responses_api": responses}
    chat = ChatOpenAI(**GREEDY, **given, max_tokens=100)
    assert chat.invoke("Hello").text == "".join(each.text for each in chat.stream("Hello")) != ""
    assert isinstance(chat.with_structured_output(Place).invoke("Where?"), Place)
    called = chat.bind_tools([Weather], tool_choice="any", strict=True).invoke("Rain?")
    (call,) = called.tool_calls
    Weather.model_validate(call["args"])
    history = [HumanMessage("Rain?"), called, ToolMessage("yes", tool_call_id=call["id"])]
    usage = chat.bind_tools([Weather], strict=True).invoke(history).usage_metadata
    assert usage["input_token_details"]["cache_read"] > 400
