"""Messy histories reach the prompt whole under every real template, and tidy ones are unchanged."""

import random
import re

import pytest

from kvboost import OptionError
from kvboost.chat.conversation import Chat
from kvboost.chat.prompts import PromptEncoder
from kvboost.chat.template import ChatTemplate
from tests.chat.families import (
    ALL_OF_TRL,
    ARGUMENTS,
    DROPS_REASONING,
    REPLIES,
    TOOL,
    encoder_of,
    rendered,
    tokenizer_of,
)
from tests.models import byte_tokenizer

EVERY = sorted({*ALL_OF_TRL, *REPLIES})
HI = [{"role": "user", "content": "Hi"}]


def call(call_id, arguments=ARGUMENTS):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


def messy_history(chance):
    """Return messages in any order, in which each word<n>x must reach the prompt exactly once."""
    numbers, messages, open_ids = iter(range(999)), [], []

    def word():
        return f"word{next(numbers)}x"

    for _ in range(chance.randint(1, 9)):
        roles = ["system", "developer", "user", "user", "assistant", "calls", "calls", "tool"]
        role = "tool" if open_ids and chance.random() < 0.7 else chance.choice(roles)
        message = {"role": role, "content": chance.choice([word, word, word, str])()}
        if role == "calls":
            ids = [chance.choice([f"toolu_{n}_{len(messages)}", "same", ""]) for n in range(3)]
            open_ids = ids[: chance.randint(1, 3)]
            spellings = [lambda: {"city": word()}, lambda: f'{{"city":"{word()}"}}', word, str]
            calls = [call(each, chance.choice(spellings)()) for each in open_ids]
            message |= {"role": "assistant", "tool_calls": calls}
        elif role == "tool":
            message["tool_call_id"] = (
                open_ids.pop(chance.randrange(len(open_ids))) if open_ids else "x"
            )
        messages.append(message)
    return messages


@pytest.mark.parametrize("family", EVERY)
def test_every_part_of_a_messy_history_reaches_the_prompt(family):
    chance = random.Random(family)
    for _ in range(40):
        messages, tools = messy_history(chance), chance.choice([[TOOL], []])
        prompt = rendered(family, Chat.of(messages, tools))
        words = sorted(re.findall(r"word\d+x", str(messages)))
        assert sorted(re.findall(r"word\d+x", prompt)) == words, (messages, prompt)
        assert ("The forecast." in prompt) == bool(tools), (messages, prompt)


@pytest.mark.parametrize("family", REPLIES)
def test_an_ordinary_chat_gets_the_ids_of_apply_chat_template(family):
    chat = [
        {"role": "system", "content": "Be kind."},
        *HI,
        {"role": "assistant", "content": "Yes?"},
        *HI,
    ]
    stock = tokenizer_of(family).apply_chat_template(chat, add_generation_prompt=True)
    assert encoder_of(family).encode(chat).tolist() == stock["input_ids"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_6", "llama3_2", "gemma4", "gptoss", "glm4_7"])
def test_so_does_a_chat_with_tools_where_the_template_knows_them(family):
    called = {"role": "assistant", "content": "", "tool_calls": [call("call_1")]}
    chat = [*HI, called, {"role": "tool", "tool_call_id": "call_1", "content": "Rain."}]
    stock = tokenizer_of(family).apply_chat_template(chat, [TOOL], add_generation_prompt=True)
    assert encoder_of(family).encode(Chat.of(chat, [TOOL])).tolist() == stock["input_ids"]


def test_tools_go_through_a_template_that_knows_them_and_are_spelled_out_for_one_that_does_not():
    tokenizer, tools = byte_tokenizer(), [{"type": "function", "function": {"name": "look"}}]
    call = {"function": {"name": "look", "arguments": {}}}
    chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "seen"}]

    def rendered():
        return tokenizer.decode(PromptEncoder(tokenizer, 258, 999).encode(Chat.of(chat, tools)))

    assert '<tools>[{"type": "function", "function": {"name": "look"}}]' in rendered()
    assert '[assistant]<tool_call>[{"name": "look", "arguments": {}}]</tool_call>' in rendered()
    assert "[user]<tool_response>seen" in rendered()
    tokenizer.chat_template = (
        "{{ tools | length }} {{ messages[0].tool_calls | length }} {{ messages[1].role }}"
    )
    assert rendered() == "1 1 tool"


def test_phi_gets_its_tools_from_the_system_message():
    assert '<|tool|>[{"type": "function"' in rendered("phi4_mini", Chat.of(HI, [TOOL]))


def test_a_schema_that_breaks_the_template_is_described_in_text():
    odd = {"name": "odd", "parameters": {"properties": {"a": True}}}  # with no description
    assert '"properties": {"a": true}' in rendered("gptoss", Chat.of(HI, [{"function": odd}]))


def test_results_follow_their_own_calls_when_parallel_calls_are_split():
    calls = [call("a", {"city": "Oslo"}), call("b", {"city": "Lima"})]
    results = [
        {"role": "tool", "tool_call_id": x, "content": y} for x, y in (("b", "sun"), ("a", "snow"))
    ]
    prompt = rendered("llama3_2", [*HI, {"role": "assistant", "tool_calls": calls}, *results])
    assert re.findall("Oslo|Lima|sun|snow", prompt) == ["Oslo", "snow", "Lima", "sun"]


def test_long_ids_become_short_ones_that_still_pair_up():
    result = {"role": "tool", "tool_call_id": "toolu_01A09q90qw90lq917835lq9", "content": "Rain."}
    chat = [*HI, {"role": "assistant", "tool_calls": [call(result["tool_call_id"])]}, result]
    called, answered = re.findall(r'id": "(\w+)"', rendered("short_ids", chat))
    assert (called, len(called)) == (answered, 9)


@pytest.mark.parametrize("family", [name for name in REPLIES if name != DROPS_REASONING])
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_template(family, key):
    called = {"role": "assistant", key: "Let me look.", "tool_calls": [call("a")]}
    assert "Let me look." in rendered(
        family, Chat.of([*HI, called, {"role": "tool", "content": "Rain."}], [TOOL])
    )


@pytest.mark.parametrize("family", ["qwen3_6", "gptoss", "deepseekv3", "gemma3", "smollm3"])
def test_a_later_system_message_leaves_the_prompt_before_it_unchanged(family):
    chat = [
        {"role": "system", "content": "Be kind."},
        *HI,
        {"role": "assistant", "content": "Yes?"},
        *HI,
    ]
    before = rendered(family, chat).rpartition("Hi")[0]
    after = rendered(family, [*chat, {"role": "system", "content": "It is late."}])
    assert "It is late." in after.removeprefix(before)[:20]


@pytest.mark.parametrize(
    ("family", "hints", "variables"),
    [
        ("qwen3", {"thinking": False}, {"enable_thinking": False}),
        ("qwen3", {"effort": "none"}, {"enable_thinking": False}),
        ("gemma4", {"effort": "low"}, {"enable_thinking": True}),
        ("deepseekv3_v6", {"thinking": True}, {"thinking": True}),
        ("gptoss", {"effort": "none"}, {"reasoning_effort": "low"}),
        ("gptoss", {"effort": "xhigh"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"effort": "low"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"thinking": True}, {"reasoning_effort": "high"}),
    ],
)
def test_hints_reach_each_template_under_its_own_names(family, hints, variables):
    stock = tokenizer_of(family).apply_chat_template(
        HI, add_generation_prompt=True, tokenize=False, **variables
    )
    assert rendered(family, Chat.of(HI, **hints)) == stock != rendered(family, HI)
    assert rendered(family, Chat.of(HI, None, variables)) == stock


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "tools", "messages"])
def test_template_variables_cannot_replace_the_template_or_its_input(name):
    with pytest.raises(OptionError, match=f"cannot set '{name}'"):
        rendered("qwen3", Chat.of(HI, None, {name: "x"}))


def test_a_billing_header_is_dropped():
    header = "x-anthropic-billing-header: cc_version=2.1.358.a1b; cc_entrypoint=cli;"
    for content in (f"{header}\nBe kind.", [{"text": header}, {"text": "Be kind."}]):
        chats = ([{"role": "system", "content": x}, *HI] for x in (content, "Be kind."))
        assert len({rendered("qwen3", chat) for chat in chats}) == 1


def test_reordered_tools_and_keys_give_the_first_prompt_within_a_namespace_only():
    def reversed_keys(value):
        is_object = isinstance(value, dict)
        return {k: reversed_keys(x) for k, x in reversed(value.items())} if is_object else value

    def ids(tools, salt):
        return encoder.prepare(Chat.of(HI, tools), salt=salt).tokens.tolist()

    encoder = PromptEncoder(tokenizer_of("qwen3"), 999, 9999)
    tools = [TOOL, {"type": "function", "function": {"name": "clock", "description": "The time."}}]
    shuffled = [reversed_keys(tool) for tool in reversed(tools)]
    assert ids(tools, "a") == ids(shuffled, "a") != ids(shuffled, "b") == ids(tools, "b")
    assert ids(shuffled[1:], "a") == ids(tools[:1], "c")


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_6", "qwen-xml"), ("glm4moe", "glm-4.5"), ("glm5", "glm-4.7"), ("smollm3", "hermes")],
)
def test_the_format_is_found_from_the_template(family, name):
    tokenizer = tokenizer_of(family)
    assert ChatTemplate(tokenizer, tokenizer.chat_template, escapes=True).format.name == name
