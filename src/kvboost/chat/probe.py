"""Finds out what a chat template can render, by rendering small chats full of marker words.

No template is known by name. A feature counts as supported if the template raises no error and
the markers come out in the order in which they went in.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import count, product
from typing import Any

from kvboost.chat.calls import earlier_call
from kvboost.chat.conversation import EFFORTS, REASONING_KEYS, Message
from kvboost.chat.template_spec import TemplateSpec, ToolsIn
from kvboost.chat.tools import Tool

Render = Callable[..., str]  # takes message dictionaries, and template variables as keywords

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [Tool.named("probed_tool", "A tool.", _PARAMETERS | {"required": ["key"]}).definition]
_SWITCHES = "enable_thinking", "thinking"


class Probe:
    """Renders chats that are spelled as one letter for each message.

    s, u and a are system, user and assistant messages, and e is an empty user message. c has a
    call, p has two, and b has both content and a call. r is the result of the oldest unanswered
    call. An upper-case letter adds reasoning.
    """

    def __init__(self, render: Render) -> None:
        self._render, self.spec = render, TemplateSpec()

    def run(self, source: str) -> TemplateSpec:
        self._learn(needs_content_parts=not self.keeps("u"))
        if not self.keeps("u"):  # nothing can be learned, so let the template report its own error
            return TemplateSpec()
        self._probe_calls(source)
        has_calls, keeps, tools = self.spec.calls, self.keeps, self._tools_in()
        self._learn(
            system=keeps("su"),
            several_systems=keeps("ssu"),
            later_system=keeps("usau") and keeps("suasu") and (not has_calls or keeps("ucrs")),
            any_first_role=keeps("au") and keeps("sau"),
            any_first_role_with_tools=(not has_calls or keeps("cru"))
            and (tools is not ToolsIn.VARIABLE or self._shows_tools("sa")),
            chat_without_user=keeps("s"),
            any_order=keeps("uu") and keeps("uaau") and (not has_calls or keeps("ucru")),
            empty_content=keeps("eau"),
            system_before_any_ending=keeps("sucr" if has_calls else "sua"),
            tools=tools,
        )
        self._probe_reasoning()
        self._learn(needs_blank_reasoning=not self._extends("") and self._extends("\n"))
        return self.spec

    def keeps(self, letters: str, *, role: str = "system") -> bool:
        """Return whether a chat reaches the prompt whole and in order. `role` is that of s."""
        messages, markers = self._chat(letters, role)
        variables = {"tools": _TOOLS} if self.spec.calls and "c" in letters.lower() else {}
        text = self._text(self.spec.to_dicts(messages), **variables)
        return re.findall(r"marker\d+", text) == markers

    def _probe_calls(self, source: str) -> None:
        for strings, null, short in product([False, True], repeat=3):
            self._learn(
                calls=True,
                needs_string_arguments=strings,
                needs_null_content=null,
                needs_short_ids=short,
            )
            text = self._text(self.spec.to_dicts(self._chat("ucr")[0]), tools=_TOOLS)
            if self.keeps("ucr") and "{'key'" not in text:
                self._learn(
                    writes_json_arguments='{"key": "marker1"}' in text,
                    content_with_calls=self.keeps("ubr") and self.keeps("ubrbraubr"),
                    parallel_calls=self.keeps("uprr"),
                    unanswered_calls=self.keeps("ucu") and self.keeps("ucau"),
                    results_without_calls=self.keeps("ur") and self.keeps("uar"),
                )
                return
        self.spec = TemplateSpec(calls=False, needs_content_parts=self.spec.needs_content_parts)
        # A template that prints any role would show "tool" to a model that has never seen it.
        knows_role = re.search(r"""['"]tool['"]""", source)
        self._learn(results=bool(knows_role) and self.keeps("uar") and self.keeps("uarrau"))

    def _shows_tools(self, letters: str) -> bool:
        return "probed_tool" in self._text(self.spec.to_dicts(self._chat(letters)[0]), tools=_TOOLS)

    def _tools_in(self) -> ToolsIn:
        if self._shows_tools("u"):
            return ToolsIn.VARIABLE
        user = {"role": "user", "content": "Hi"}
        system = {"role": "system", "content": "Hi", "tools": json.dumps(_TOOLS)}
        has_key = "probed_tool" in self._text([system, user])
        return ToolsIn.SYSTEM_MESSAGE_KEY if has_key else ToolsIn.NOWHERE

    def _probe_reasoning(self) -> None:
        def prompt(**variables: Any) -> str:
            return self._text([{"role": "user", "content": "Hi"}], **variables)

        for key in (*REASONING_KEYS, None):
            self._learn(reasoning_key=key)
            if self.keeps("uCr" if self.spec.calls else "uA"):
                break
        efforts = [effort for effort in EFFORTS if prompt(reasoning_effort=effort)]
        if prompt(reasoning_effort="low") == prompt(reasoning_effort="high"):
            efforts = []
        elif "any_word" in prompt(reasoning_effort="any_word"):  # as gpt-oss, which knows three
            efforts = ["low", "medium", "high"]
        self._learn(
            reasoning_without_calls=self.keeps("uAcr"),
            thinking_switches=tuple(
                name for name in _SWITCHES if prompt(**{name: True}) != prompt(**{name: False})
            ),
            efforts=tuple(efforts),
        )

    def _extends(self, reasoning: str) -> bool:
        """Return whether, with thinking off, the prompt after a call starts with the one before."""
        user, call, result = self._chat("ucr")[0]
        chats = [user], [user, replace(call, reasoning=reasoning), result]
        off = dict.fromkeys(self.spec.thinking_switches, False)
        first, second = (self._text(self.spec.to_dicts(x), tools=_TOOLS, **off) for x in chats)
        return second.startswith(first)

    def _learn(self, **findings: Any) -> None:
        self.spec = replace(self.spec, **findings)

    def _text(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._render(messages, add_generation_prompt=True, **variables)
        except Exception:  # a template is the model's own program, and may raise anything
            return ""

    def _chat(self, letters: str, system_role: str = "system") -> tuple[list[Message], list[str]]:
        """Build the chat that `letters` spell, and list its markers in order."""
        markers: list[str] = []

        def marker() -> str:
            markers.append(f"marker{len(markers)}")
            return markers[-1]

        roles = {"s": system_role, "u": "user", "e": "user", "r": "tool"}
        prefix = "call" if self.spec.needs_short_ids else "call_of_another_provider_"
        call_ids, result_ids = ((f"{prefix}{n:05}" for n in count()) for _ in range(2))
        messages = []
        for letter in letters:
            reasoning, kind = marker() if letter.isupper() else "", letter.lower()
            content = "" if kind in "cpe" else marker()
            calls = tuple(
                earlier_call(next(call_ids), "function", {"key": marker()})
                for _ in range({"c": 1, "b": 1, "p": 2}.get(kind, 0))
            )
            answers = next(result_ids) if kind == "r" else ""
            messages.append(
                Message(roles.get(kind, "assistant"), content, reasoning, calls, answers)
            )
        return messages, markers
