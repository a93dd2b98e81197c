"""Renders a chat with the model's chat template, and says what its reply may contain."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from uuid import uuid4

from kvboost.chat.adapt import adapt
from kvboost.chat.calls import is_ours
from kvboost.chat.control_tokens import Escaper, control_tokens
from kvboost.chat.conversation import EFFORTS, Chat, Message
from kvboost.chat.formats import format_of
from kvboost.chat.hints import log_ignored
from kvboost.chat.probe import Probe
from kvboost.chat.replies.spec import Phase, ReplySpec
from kvboost.chat.template_spec import PLAIN_TEXT, TemplateSpec, ToolsIn
from kvboost.chat.tools import Json
from kvboost.checks import shown
from kvboost.errors import OptionError, PromptError
from kvboost.results import ToolCall

_USUAL_ROLES = "system", "user", "assistant", "tool"
_PLACEHOLDER = "p" + uuid4().hex


class ChatTemplate:
    """One chat template of a tokenizer, probed when it is built."""

    def __init__(self, tokenizer: Any, source: str, *, escapes: bool) -> None:
        self._source, self.format = source, format_of(source)
        self._apply = partial(tokenizer.apply_chat_template, chat_template=source, tokenize=False)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations", "self"} - {"documents"}
        probe = Probe(self._apply)
        self.spec = probe.run(source)
        self._knows_role = lru_cache(16)(
            lambda role: probe.keeps("ssu", role=role) and probe.keeps("uasu", role=role)
        )

        has_marker = self.format.has_marker
        tokens = (
            control_tokens(tokenizer, lambda x: x in source or has_marker(x)) if escapes else ()
        )
        self._escape = Escaper(tokens)
        added = tokenizer.added_tokens_decoder.items()
        self._special = {n: x.content for n, x in added if x.special and has_marker(x.content)}
        # The application writes the message that the model continues, and may open a thought in it.
        self._escape_continued = Escaper(token for token in tokens if not has_marker(token))
        # A client may send back `output_text` as content, with the markers that are not special.
        special = {*self._special.values()}
        self._escape_reply = Escaper(x for x in tokens if x in special or not has_marker(x))
        self._escape_mention = Escaper([self.format.thought_end.strip()] if escapes else ())

    def render(self, chat: Chat, tools: Sequence[Json], for_generation: bool) -> str:
        """Return the prompt's text, with escapes. `tools` are the definitions of the chat's."""
        variables = self._variables(chat) | {
            "add_generation_prompt": for_generation and not chat.continues,
            "continue_final_message": chat.continues,
        }
        continued = chat.messages[-1] if chat.continues else None
        messages = [self._with_known_role(self._escaped(x, x is continued)) for x in chat.messages]
        is_off = any(variables.get(name) is False for name in self.spec.thinking_switches)
        if is_off and self.spec.needs_blank_reasoning:
            messages = [
                replace(x, reasoning=x.reasoning or "\n") if any(map(is_ours, x.calls)) else x
                for x in messages
            ]
        tools, failure = self._escape(list(tools)), None
        # No probe covers every chat and every schema, so simpler forms are tried after an error.
        for spec in (self.spec, replace(self.spec, tools=ToolsIn.NOWHERE), PLAIN_TEXT):
            try:
                text = self._render(messages, tools, spec, variables)
            except Exception as error:  # a template is the model's own program
                failure = failure or error
            else:
                return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
        reason = str(failure).partition("\n")[0][:500]
        raise PromptError(f"the model's chat template rejected the messages: {reason}") from failure

    def reply_spec(self, chat: Chat, prompt: str) -> ReplySpec:
        """Describe the reply to a chat that was rendered as `prompt`."""
        choice = chat.tool_choice
        return ReplySpec(
            self.format,
            self._phase(chat, prompt),
            chat.callable,
            must_call=choice.mode == "required",
            one_call=choice.one_call,
            special_markers=self._special,
        )

    def _phase(self, chat: Chat, prompt: str) -> Phase:
        start, end = self.format.thought_start.strip(), self.format.thought_end.strip()
        if chat.continues:
            begun = chat.messages[-1].content
            return Phase.THINKING if begun.rfind(start) > begun.rfind(end) else Phase.CONTINUING
        if prompt.rstrip().endswith(start):
            return Phase.THINKING
        is_closed = prompt.rstrip().endswith(end) and not self.format.answer_start
        thinks = start in self._source or end in self._source
        return Phase.MAY_THINK if thinks and not is_closed else Phase.ANSWERING

    def _render(
        self, messages: list[Message], tools: Sequence[Json], spec: TemplateSpec, variables: Json
    ) -> str:
        adapted = adapt(messages, tools, spec, self.format)
        spellings: list[str] = []

        def spelled(call: ToolCall) -> ToolCall:
            """Put a placeholder for arguments that the template would spell in another way."""
            if call.arguments_json == json.dumps(call.arguments, ensure_ascii=False):
                return call
            spellings.append(call.arguments_json)
            return replace(call, arguments={_PLACEHOLDER: len(spellings) - 1})

        if spec.writes_json_arguments:
            adapted = [replace(x, calls=tuple(map(spelled, x.calls))) for x in adapted]
        passed = list(tools) if tools and spec.tools is ToolsIn.VARIABLE else None
        text = str(self._apply(spec.to_dicts(adapted), tools=passed, **variables))
        return re.sub(rf'\{{"{_PLACEHOLDER}": (\d+)\}}', lambda x: spellings[int(x[1])], text)

    def _variables(self, chat: Chat) -> Json:
        """Return the chat's template variables, and its hints as this template names them."""
        if reserved := self._reserved.intersection(chat.template_kwargs):
            raise OptionError(f"chat_template_kwargs cannot set {shown(min(reserved))}")
        effort = "none" if chat.thinking is False else chat.effort
        variables: Json = {}
        if chat.thinking or effort:
            variables = dict.fromkeys(self.spec.thinking_switches, effort != "none")
        if known := self._nearest_effort(effort or ("high" if self._needs_effort(chat) else "")):
            variables["reasoning_effort"] = known
        if (chat.thinking or effort) and not variables:
            log_ignored("thinking and reasoning effort, which the chat template has no setting for")
        return variables | chat.template_kwargs

    def _needs_effort(self, chat: Chat) -> bool:
        """Return whether thinking is wanted from a template whose only switch is the effort."""
        spec = self.spec
        return bool(chat.thinking) and "none" in spec.efforts and not spec.thinking_switches

    def _nearest_effort(self, effort: str) -> str | None:
        if effort not in EFFORTS or (effort == "none" and self.spec.thinking_switches):
            return None
        known = [name for name in self.spec.efforts if name != "none" or effort == "none"]
        wanted = EFFORTS.index(effort)
        return min(known, key=lambda name: abs(EFFORTS.index(name) - wanted), default=None)

    def _with_known_role(self, message: Message) -> Message:
        if message.role in _USUAL_ROLES or self._knows_role(message.role):
            return message
        if message.role == "developer":
            return replace(message, role="system")
        return replace(message, role="user", content=f"{message.role}: {message.content}")

    def _escaped(self, message: Message, is_continued: bool) -> Message:
        """Escape the control tokens in all but system messages, which the application wrote."""
        if message.role in ("system", "developer"):
            return message
        escape = self._escape
        if message.role != "assistant":
            content = escape(message.content)
        elif is_continued:
            content = self._escape_continued(message.content)
        else:
            content = self._escaped_reply(message)
        return Message(
            escape(message.role),
            content,
            escape(message.reasoning),
            tuple(ToolCall(*map(escape, vars(call).values())) for call in message.calls),
            escape(message.call_id),
            escape(message.extra),
        )

    def _escaped_reply(self, reply: Message) -> str:
        """Escape an earlier reply's content.

        Templates drop whatever stands before the marker that ends a thought. So that marker is kept
        only where it can end one: the first time that it appears, and not within a sentence.
        """
        before, end, after = reply.content.partition(self.format.thought_end.strip())
        is_quoted = before.endswith((" ", "`", '"', "'"))
        if reply.reasoning or is_quoted:
            before, end, after = "", "", reply.content
        return str(self._escape_reply(before + end + self._escape_mention(after)))
