"""Replays recorded conversations under each family's chat template, and prints the exact share.

    python -m scripts.replay_chats FILE

FILE is gzipped JSON Lines of OpenAI chats. No model runs: each assistant message is written as the
family's models write it, parsed as the server parses it, and sent back in the next request. The
script fails if a template raises an error, or if a part of a conversation is missing from a prompt.
"""

import copy
import gzip
import json
import sys
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from kvboost.arrays import common_prefix
from kvboost.chat.calls import earlier_call
from kvboost.chat.prompts import PromptEncoder
from kvboost.chat.protocols.openai import OpenAIChat
from kvboost.chat.replies.parser import ReplyParser
from kvboost.chat.replies.spec import Phase, ReplySpec
from tests.chat.families import REPLIES, THOUGHT, with_template
from tests.models import real_tokenizer

Json = dict[str, Any]
# As in these families' own tokenizers, and unlike in SmolLM2's, a run of newlines stays together.
WORDS = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+")


def functions_of(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def tools_of(chats: list[list[Json]]) -> list[Json]:
    """Infer the tools from the calls, as recordings seldom have their definitions."""
    kinds = {str: "string", int: "number", float: "number", list: "array", dict: "object"}
    tools: dict[str, Json] = {}
    for call in (x for chat in chats for message in chat for x in functions_of(message)):
        for key, value in json.loads(call["arguments"]).items():
            kind = kinds.get(type(value), "boolean")
            tools.setdefault(call["name"], {})[key] = {"type": kind, "description": key}
        tools.setdefault(call["name"], {})
    return [
        {"function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
        for name, properties in tools.items()
    ]


def written(family: str, message: Json, spec: ReplySpec) -> tuple[str, Json]:
    """Return a message as the model would write it, and as the client would then send it back."""
    form, content = spec.format, message.get("content") or ""
    calls = [earlier_call("aB3dE6gH9", **function) for function in functions_of(message)]
    before_call = REPLIES[family].partition(form.calls.start or form.calls.head[:3])[0]
    text = before_call if spec.phase is not Phase.ANSWERING else ""
    if not calls:
        text += form.answer_start + content
    else:  # a format with no marker before its calls has no place for content beside them
        said = content if form.calls.start else ""
        text += said + "\n" * bool(said and form.calls.start[-1] == "\n") + form.calls.write(calls)
    parser = ReplyParser(spec)
    parser.add(text, is_last=True)
    if [(x.name, x.arguments) for x in parser.calls] != [(x.name, x.arguments) for x in calls]:
        sys.exit(f"{family}: the calls were misread in {text!r}")
    sent = [
        {"id": x.id, "function": {"name": x.name, "arguments": x.arguments_json}}
        for x in parser.calls
    ]
    return text, message | {"reasoning_content": parser.reasoning, "tool_calls": sent}


def leaves(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return [text for item in items for text in leaves(item)]
    return [value] if isinstance(value, str) else []


def check_parts(family: str, history: list[Json], prompt: str) -> None:
    for message in history:
        calls = [[x["name"], json.loads(x["arguments"])] for x in functions_of(message)]
        for part in map(str.strip, leaves([message.get("content"), calls])):
            if part not in prompt and json.dumps(part, ensure_ascii=False)[1:-1] not in prompt:
                sys.exit(f"{family}: the prompt lacks {part!r}")


def replay(family: str, chats: list[list[Json]], tools: list[Json]) -> str:
    tokenizer = with_template(copy.deepcopy(real_tokenizer()), family)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(WORDS, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    encoder = PromptEncoder(tokenizer, len(tokenizer), 10**6)
    effort = "high" if THOUGHT in REPLIES[family] else None
    rows = []  # one for each request after a conversation's first
    for chat in chats:
        history: list[Json] = []
        cached, ids = None, []
        for message in [*chat, None]:
            if message and message["role"] != "assistant":
                history.append(message | ({"tool_call_id": ids.pop(0)} if ids else {}))
                continue
            if not message and history[-1]["role"] == "assistant":
                break
            body = OpenAIChat(messages=history, tools=tools, reasoning_effort=effort)
            prompt = encoder.prepare(body.chat())
            check_parts(family, history, tokenizer.decode(prompt.tokens.tolist()))
            if cached is not None:
                rows.append((len(prompt.tokens), common_prefix(cached, prompt.tokens), len(cached)))
            if message:
                text, message = written(family, message, prompt.reply)
                reply = tokenizer.encode(text, add_special_tokens=False)
                cached = np.append(prompt.tokens, reply).astype(np.int32)
                history.append(message)
                ids = [call["id"] for call in message["tool_calls"]]
    tokens, exact, seen = np.sum(rows, 0)
    shares = f"{exact / tokens:.1%} exact, of {seen / tokens:.1%} that came before"
    return f"{family}: {len(rows)} later requests, {shares}"


if __name__ == "__main__":
    with gzip.open(sys.argv[1]) as lines:
        recorded = [json.loads(line)["messages"] for line in lines if line.strip()]
    for name in sys.argv[2:] or REPLIES:
        print(replay(name, recorded, tools_of(recorded)), flush=True)
