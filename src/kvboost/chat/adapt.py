"""Rewrites a chat so that every part of it reaches the prompt through a given template.

A chat that the template can take as it is stays unchanged. Text is moved as little as possible,
and never into an earlier turn, so that the prompt of one turn remains a prefix of the next.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import count, groupby, takewhile

from kvboost.chat.calls import earlier_call
from kvboost.chat.conversation import Message
from kvboost.chat.formats import ReplyFormat
from kvboost.chat.template_spec import TemplateSpec, ToolsIn
from kvboost.chat.tools import Json

TOOL_INSTRUCTIONS = """You can call these tools:
<tools>{tools}</tools>
To call some, reply with only:
{example}
If no tool is needed, answer in plain text."""
_EXAMPLE = earlier_call("a1b2c3d4e", "the tool's name", {"a parameter": "its value"})
EMPTY, NO_RESULT = "(empty)", "(no result)"


def adapt(
    messages: Sequence[Message], tools: Sequence[Json], spec: TemplateSpec, form: ReplyFormat
) -> list[Message]:
    """Return the messages to render. They describe the tools if the template would not."""
    chat = _with_one_system(list(messages), spec)
    if tools and spec.tools is not ToolsIn.VARIABLE:
        chat = _with_tools(chat, tools, spec, form)
    if not spec.reasoning_key:
        chat = [_with_reasoning_as_text(message, form) for message in chat]
    if spec.calls:
        chat = list(_with_calls_adapted(_with_preambles(chat, form), spec))
    else:
        chat = [_with_calls_as_text(message, spec, form) for message in chat]
    if not spec.later_system:
        chat = _without_later_systems(chat)
    chat = _with_system_kept(chat, spec)
    lacks_user = not spec.chat_without_user and all(message.role != "user" for message in chat)
    if lacks_user or not spec.any_first_role or (tools and not spec.any_first_role_with_tools):
        chat = _starting_with_user(chat)
    if not spec.any_order:
        chat = _alternating(chat)
    if not spec.empty_content:
        chat = [x if x.content.strip() or x.calls else replace(x, content=EMPTY) for x in chat]
    return chat


def _merged(messages: Sequence[Message]) -> Message:
    """Join messages into one, which has the role of the first."""
    content = "\n\n".join(filter(None, (message.content for message in messages)))
    reasoning = "\n\n".join(filter(None, (message.reasoning for message in messages)))
    return replace(messages[0], content=content, reasoning=reasoning)


def _leading_systems(chat: Sequence[Message]) -> int:
    return len(list(takewhile(lambda message: message.role == "system", chat)))


def _with_one_system(chat: list[Message], spec: TemplateSpec) -> list[Message]:
    if spec.several_systems or (leading := _leading_systems(chat)) < 2:
        return chat
    return [_merged(chat[:leading]), *chat[leading:]]


def _with_tools(
    chat: list[Message], tools: Sequence[Json], spec: TemplateSpec, form: ReplyFormat
) -> list[Message]:
    system, *rest = chat if _leading_systems(chat) else [Message("system"), *chat]
    listed = json.dumps(tools, ensure_ascii=False)
    if spec.tools is ToolsIn.SYSTEM_MESSAGE_KEY:
        return [replace(system, extra=system.extra | {"tools": listed}), *rest]
    text = TOOL_INSTRUCTIONS.format(tools=listed, example=form.calls.write([_EXAMPLE]))
    return [_merged([system, Message("system", text)]), *rest]


def _with_reasoning_as_text(message: Message, form: ReplyFormat) -> Message:
    if not message.reasoning:
        return message
    thought = form.thought_start + message.reasoning + form.thought_end
    return replace(message, content=thought + message.content, reasoning="")


def _with_calls_as_text(message: Message, spec: TemplateSpec, form: ReplyFormat) -> Message:
    if message.role == "tool" and not spec.results:
        return _result_as_text(message)
    if not message.calls:
        return message
    is_on_own_line = form.calls.start.endswith("\n") and message.content[-1:].strip()
    text = message.content + "\n" * bool(is_on_own_line) + form.calls.write(message.calls)
    return replace(message, content=text, calls=())


def _result_as_text(result: Message) -> Message:
    return Message("user", f"<tool_response>{result.content}</tool_response>")


def _with_preambles(chat: list[Message], form: ReplyFormat) -> list[Message]:
    """Write the content before a call as gpt-oss does, in a message of its own after the thought.

    Its template has no place for that but the thought, which it drops once an answer follows.
    """
    chat = list(chat)
    for at in reversed(range(len(chat)) if form.preamble_start else ()):
        message = chat[at]
        if message.role == "assistant" and not message.calls:
            break
        if message.reasoning and message.content:
            both = message.reasoning + form.thought_end + form.preamble_start + message.content
            chat[at] = replace(message, reasoning=both, content="")
    return chat


def _with_calls_adapted(chat: list[Message], spec: TemplateSpec) -> Iterator[Message]:
    """Adapt each assistant message together with what follows it, up to the next one."""
    starts = [at for at, message in enumerate(chat) if at == 0 or message.role == "assistant"]
    numbers = count()
    for start, end in zip(starts, [*starts[1:], len(chat)], strict=False):
        turn = _with_ids(chat[start:end], spec, numbers)
        if turn[0].calls and turn[0].content and not spec.content_with_calls:
            thought = turn[0].reasoning
            first, second = (thought, "") if spec.reasoning_without_calls else ("", thought)
            yield replace(turn[0], reasoning=first, calls=())
            turn[0] = replace(turn[0], content="", reasoning=second)
        yield from _with_results_paired(turn, spec, is_last=end == len(chat))


def _with_ids(turn: list[Message], spec: TemplateSpec, numbers: Iterator[int]) -> list[Message]:
    """Give each call and result an id that the template accepts. Missing ones pair up in order."""

    def accepted(call_id: str) -> str:
        if not spec.needs_short_ids:
            return call_id
        if re.search(r"(\A|_kv[0-9a-z]{12})[0-9a-zA-Z]{9}\Z", call_id):
            return call_id[-9:]  # as the model wrote it
        return sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    calls = tuple(replace(x, id=accepted(x.id or f"call{next(numbers):05}")) for x in turn[0].calls)
    ids = {call.id for call in calls}
    results = [at for at, message in enumerate(turn) if message.role == "tool"]
    answered = {accepted(turn[at].call_id) for at in results if turn[at].call_id}
    unanswered = (call.id for call in calls if call.id not in answered)
    turn = [replace(turn[0], calls=calls), *turn[1:]]
    for at in results:
        given = accepted(turn[at].call_id) if turn[at].call_id else ""
        call_id = given if given in ids else next(unanswered, given or accepted("unknown"))
        turn[at] = replace(turn[at], call_id=call_id)
    return turn


def _with_results_paired(turn: list[Message], spec: TemplateSpec, is_last: bool) -> list[Message]:
    """Put each call's result after it, if the template cannot take the turn as it is."""
    calls = turn[0].calls
    splits = len(calls) > 1 and not spec.parallel_calls
    waiting: dict[str, list[int]] = {}  # positions of the calls with no result yet, by id
    for position, call in enumerate(calls):
        waiting.setdefault(call.id, []).insert(0, position)
    results: dict[int, Message] = {}
    rest = []
    for message in turn[bool(calls) :]:
        if message.role == "tool" and waiting.get(message.call_id):
            results[waiting[message.call_id].pop()] = message
        else:
            rest.append(message)
    is_tidy = [x.role for x in turn[1 : 1 + len(results)]] == ["tool"] * len(results)
    is_tidy &= all(message.role != "tool" for message in rest)
    lacks_results = len(results) < len(calls) and not spec.unanswered_calls
    lacks_results &= len(turn) > 1 or not is_last
    if not splits and not lacks_results and (is_tidy or spec.results_without_calls):
        return turn
    paired = [] if splits or not calls else [turn[0]]
    for position, call in enumerate(calls):
        if splits:
            paired.append(replace(Message("assistant") if position else turn[0], calls=(call,)))
        if position in results or lacks_results:
            paired.append(results.get(position, Message("tool", NO_RESULT, call_id=call.id)))
    return paired + [_result_as_text(x) if x.role == "tool" else x for x in rest]


def _without_later_systems(chat: list[Message]) -> list[Message]:
    """Append each later system message to the user message or tool result before it.

    A user message of its own would make many templates drop the reasoning of the current turn.
    """
    leading = _leading_systems(chat)
    groups = [[message] for message in chat[:leading]]
    for message in chat[leading:]:
        if message.role != "system":
            groups.append([message])
        elif groups[-1][0].role in ("user", "tool"):
            groups[-1].append(message)
        else:
            groups.append([replace(message, role="user")])
    return [_merged(group) for group in groups]


def _with_system_kept(chat: list[Message], spec: TemplateSpec) -> list[Message]:
    """Move the system message into a user message, if the template would drop it."""
    if not _leading_systems(chat):
        return chat
    system, rest = replace(chat[0], role="user"), chat[1:]
    users = [at for at, message in enumerate(rest) if message.role == "user"]
    if spec.system and (spec.system_before_any_ending or chat[-1].role == "user"):
        return chat
    if spec.system and users:
        at = users[-1]  # where such a template puts it
    elif users[:1] == [0]:
        at = 0
    else:
        return [system, *rest]
    return [*rest[:at], _merged([system, rest[at]]), *rest[at + 1 :]]


def _starting_with_user(chat: list[Message]) -> list[Message]:
    at = _leading_systems(chat)
    if at < len(chat) and chat[at].role == "user":
        return chat
    return [*chat[:at], Message("user"), *chat[at:]]


def _alternating(chat: list[Message]) -> list[Message]:
    """Make users and assistants alternate. Calls, results and system messages do not count."""
    result: list[Message] = []
    previous = None
    for role, group in groupby(chat, lambda message: "" if message.calls else message.role):
        if role not in ("user", "assistant"):
            result += group
            continue
        if role == previous:
            result.append(Message("assistant" if role == "user" else "user"))
        result.append(_merged(list(group)))
        previous = role
    return result
