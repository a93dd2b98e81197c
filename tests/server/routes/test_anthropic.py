import anthropic
import pytest

from tests.chat.families import REPLIES, THOUGHT
from tests.server.clients import SCHEMA, anthropic_client, final_message
from tests.server.hosts import HELLO, post

TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
ASKED = {"model": "any", "max_tokens": 12, "messages": HELLO, "extra_body": {"temperature": 0}}


@pytest.fixture
def client(process):
    return anthropic_client(process)


def test_a_message_matches_the_library_streamed_or_not(client, serve):
    expected = serve(dtype=None).generate([{"role": "system", "content": "Be kind."}, *HELLO], 12)
    asked = ASKED | {"system": "Be kind."}
    whole, again = client.messages.create(**asked), final_message(client, **asked)
    assert whole.content[0].text == again.content[0].text == expected.output_text
    assert (again.stop_reason, again.usage.output_tokens) == ("max_tokens", 12)
    assert (again.usage.input_tokens, again.usage.cache_read_input_tokens) == (
        1,
        expected.prompt_tokens - 1,
    )
    counted = client.messages.count_tokens(model="any", system="Be kind.", messages=HELLO)
    assert counted.input_tokens == expected.prompt_tokens


def test_a_stop_sequence_is_named(host, script):
    script("one two three")
    found = final_message(anthropic_client(host()[1]), **ASKED, stop_sequences=["four", " tw"])
    assert (found.content[0].text, found.stop_reason, found.stop_sequence) == (
        "one",
        "stop_sequence",
        " tw",
    )


def test_a_last_assistant_message_is_continued(client, serve):
    exact = {"temperature": 0, "cache_mode": "prefix_cache"}
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = serve(dtype=None).generate(f"[user]{HELLO[0]['content']}\n[assistant]It is", 12)
    assert (
        client.messages.create(**ASKED | {"messages": begun, "extra_body": exact}).content[0].text
        == expected.output_text
    )


@pytest.mark.parametrize(
    "send", [final_message, lambda client, **asked: client.messages.create(**asked)]
)
def test_a_tool_round_trip_and_a_schema(client, send):
    asked = ASKED | {"max_tokens": 99, "tools": TOOLS}
    first = send(client, **asked, tool_choice={"type": "tool", "name": "weather"})
    (use,) = first.content
    assert (first.stop_reason, use.name, use.input["city"] in ("Oslo", "Lima")) == (
        "tool_use",
        "weather",
        True,
    )
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
    history = [
        *HELLO,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    assert send(client, **asked | {"messages": history}).usage.cache_read_input_tokens > 400
    shaped = {
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 99,
    }
    assert send(client, **ASKED | shaped).content[0].text in (
        '{"city": "Oslo"}',
        '{"city": "Lima"}',
    )


@pytest.mark.parametrize(("ttl", "seconds"), [("5m", 300), ("1h", 3600), (None, 300)])
def test_cache_control_keeps_the_marked_prefix_for_its_time(host, skip_ahead, ttl, seconds):
    _, url = host({"max_cache_bytes": 384 * 900, "eviction": "lru"})
    marked = bool(ttl)
    mark = {"cache_control": {"type": "ephemeral", "ttl": ttl}} if marked else {}
    system = [{"type": "text", "text": "All the rules. " * 20, **mark}]

    def usage_after_a_flood():
        for letter in "abc":
            post(url, prompt=letter * 400, max_tokens=1)
        return anthropic_client(url).messages.create(**ASKED, system=system).usage

    assert usage_after_a_flood().cache_creation_input_tokens // 300 == marked
    skip_ahead(seconds - 100)
    assert usage_after_a_flood().cache_read_input_tokens // 300 == marked
    skip_ahead(seconds + 1)
    assert usage_after_a_flood().cache_read_input_tokens < 10


def test_zero_max_tokens_only_prefills_and_any_length_is_counted(host):
    engine, url = host()
    refusing = "{% if messages[-1].role == 'system' %}{{ raise_exception('no user') }}{% endif %}"
    engine.tokenizer.chat_template = refusing + (template := engine.tokenizer.chat_template)
    try:
        system = [{"type": "text", "text": "a" * 100, "cache_control": {"type": "ephemeral"}}]
        found = anthropic_client(url).messages.create(**ASKED | {"max_tokens": 0}, system=system)
    finally:
        engine.tokenizer.chat_template = template
    assert (found.content, found.usage.output_tokens) == ([], 0)
    assert found.usage.cache_creation_input_tokens > 100
    long = [{"role": "user", "content": "a" * 9000}]
    assert (
        anthropic_client(url).messages.count_tokens(model="any", messages=long).input_tokens == 9019
    )


def test_an_image_is_refused_in_anthropics_shape(client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**ASKED | {"messages": [{"role": "user", "content": [image]}]})
    said = "content of type 'image' is not supported by this server"
    assert refused.value.body == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": said},
    }


@pytest.mark.parametrize("send", [final_message, lambda client, **x: client.messages.create(**x)])
def test_a_full_context_is_told_from_the_token_limit(client, send):
    asked = ASKED | {"messages": [{"role": "user", "content": "a" * 4070}]}
    asked["extra_body"] = {"ignore_eos": True}
    found = [send(client, **asked | {"max_tokens": limit}) for limit in (8, 9)]
    assert [(each.usage.output_tokens, each.stop_reason) for each in found] == [
        (8, "max_tokens"),
        (8, "model_context_window_exceeded"),
    ]


def test_thinking_tokens_are_counted_and_a_failed_result_is_marked_in_either_form(host_family):
    engine, url = host_family("qwen3")
    engine.replies += [REPLIES["qwen3"]]
    client, asked = anthropic_client(url), ASKED | {"max_tokens": 999, "tools": TOOLS}
    first = final_message(client, **asked)
    assert 0 <= first.usage.output_tokens_details.thinking_tokens - len(THOUGHT) < 5
    for mark in {"is_error": True}, {"status": "failed"}, {"status": "completed"}:
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "offline"}
        turns = [first.to_param(), {"role": "user", "content": [result | mark]}]
        client.messages.create(**asked | {"messages": [*HELLO, *turns]})
    assert ["Error: offline" in prompt for prompt in engine.prompts[1:]] == [True, True, False]
