"""Requests in the shapes that the agents of `real_agents.py` send, with text of our own."""

import json

import pytest

from tests.chat.families import ARGUMENTS, FUNCTION, PARAMETERS, REPLIES
from tests.server.hosts import post, streamed

SCHEMA = PARAMETERS | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
KEEP = {"cache_control": {"type": "ephemeral"}}
TEXTS = "Rule one.", "Rule two.", "The folder is empty.", "Will it rain?", "Showers at noon."
RULE, OTHER_RULE, SETTING, QUESTION, RESULT = TEXTS


def claude_code(url):
    def send(*more):
        header = f"x-anthropic-billing-header: cc_version=2.1.{len(more)}; cc_entrypoint=sdk-cli;"
        body = {
            "system": [
                {"type": "text", "text": header},
                {"type": "text", "text": RULE} | KEEP,
                {"type": "text", "text": OTHER_RULE} | KEEP,
            ],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
                {"role": "system", "content": SETTING},
                *more,
            ],
            "tools": [
                {"name": "weather", "description": "The forecast.", "input_schema": SCHEMA},
                {"name": "Later", "input_schema": {"type": "object"}, "defer_loading": True},
            ],
            "metadata": {"user_id": "{}"},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        return streamed(post(url, "/v1/messages?beta=true", stream=True, **body))

    events = send()
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    thought, use = [event["content_block"] for event in events if "content_block" in event]
    thought["thinking"] = "".join(delta.get("thinking", "") for delta in deltas)
    use["input"] = json.loads("".join(delta.get("partial_json", "") for delta in deltas))
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": RESULT} | KEEP
    later = send(
        {"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result]}
    )
    return use["input"], later[-2]["usage"]["cache_read_input_tokens"]


def by_responses(url, items, **body):
    def send(*more):
        events = streamed(post(url, "/v1/responses", input=[*items, *more], stream=True, **body))
        return events[-1]["response"]

    *_, call = output = send()["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": RESULT}
    usage = send(*output, result)["usage"]
    return json.loads(call["arguments"]), usage["input_tokens_details"]["cached_tokens"]


def codex(url, tools_are_an_item=False):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        FUNCTION,
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "other", "description": "More.", "tools": [FUNCTION]},
        {"type": "web_search", "external_web_access": False},
    ]
    roles = "developer", "developer", "user", "user"
    items = [
        {"type": "message", "id": "m", "role": role, "content": [{"type": "input_text", "text": x}]}
        for role, x in zip(roles, TEXTS, strict=False)
    ]
    if tools_are_an_item:  # as Codex sends them if it believes the model to be one of OpenAI's
        items, tools = (
            [{"type": "additional_tools", "role": "developer", "tools": tools}, *items],
            [],
        )
    return by_responses(
        url,
        items,
        tools=tools,
        tool_choice="auto",
        parallel_tool_calls=True,
        reasoning={"effort": "high", "summary": "auto"},
        text={"verbosity": "low"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        client_metadata={"thread_id": "thread"},
    )


def codex_with_its_default_model(url):
    return codex(url, tools_are_an_item=True)


def agents_sdk(url):
    parameters = PARAMETERS | {"title": "weather_args", "additionalProperties": False}
    return by_responses(
        url,
        [{"role": "user", "content": f"{SETTING} {QUESTION}"}],
        instructions=f"{RULE} {OTHER_RULE}",
        tools=[FUNCTION | {"strict": True, "parameters": parameters}],
        include=[],
        reasoning={"effort": "high"},
        text={"verbosity": "low"},
    )


@pytest.mark.parametrize("family", ["qwen3_6", "gptoss", "gemma4", "mistral_medium_3_5"])
@pytest.mark.parametrize("agent", [claude_code, codex, codex_with_its_default_model, agents_sdk])
def test_a_tool_is_run_and_the_next_request_starts_with_what_was_generated(
    host_family, family, agent
):
    engine, url = host_family(family)
    engine.replies += [REPLIES[family]]
    arguments, cached = agent(url)
    first, second = engine.prompts
    assert arguments == ARGUMENTS
    assert [second.count(text) for text in TEXTS] == [1] * len(TEXTS)
    assert cached == len(engine.tokenizer.encode(first + REPLIES[family], add_special_tokens=False))
    assert engine.cache_stats()["approximate_hits"] == 0
