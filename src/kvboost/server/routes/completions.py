"""The OpenAI Completions API."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import Response
from pydantic import Field

from kvboost.api import TokenDelta
from kvboost.chat.infill import Infill
from kvboost.chat.protocols.fields import unsupported
from kvboost.results import Logprob
from kvboost.server.bodies import new_router
from kvboost.server.job import Job
from kvboost.server.routes import openai
from kvboost.server.routes.common import CallerDep, ServiceDep, TokenIds, token_text
from kvboost.server.run import Choice, Step
from kvboost.server.service import Service
from kvboost.server.wire import Json, events

router, PATH = new_router(), "/v1/completions"


class CompletionRequest(openai.Completion):
    UNSUPPORTED: ClassVar = {"best_of": (1,)}

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    suffix: str = ""  # the text after the completion, for fill-in-the-middle
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """The request's prompts as a list, whether it gave one or a batch."""
        prompt = self.prompt
        return (
            [prompt]
            if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
            else prompt
        )

    def job(self) -> Job:
        options = {
            "max_new_tokens": self.max_tokens,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        prompts = self.prompts
        if self.suffix:
            if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise unsupported("suffix with echo or with token ids")
            prompts = [Infill(prompt, self.suffix) for prompt in prompts]
        return Job(
            prompts,
            self.sampling() | options,
            self.n,
            prefill_only=self.echo and not self.max_tokens,
            stop_tokens=self.stop_token_ids,
            field_names=self.field_names(max_new_tokens="max_tokens"),
        )


@router.post(PATH)
async def complete(body: CompletionRequest, caller: CallerDep, service: ServiceDep) -> Response:
    run = await service.start(body.job, caller)
    head = openai.response_header(run, "cmpl-", "text_completion")
    writer = ChoiceWriter(body, service)
    if body.stream:
        in_thread = partial(service.workers.run, caller) if body.echo else None
        return events(openai.chunks(run, head, body.stream_options, writer.updates, in_thread))
    await run.finish()
    choices = ({"index": choice.index} | writer.full(choice) for choice in run.choices)
    return await openai.whole_response(head, choices, run, caller, service)


class ChoiceWriter:
    """Formats the choices of one completion, whole or streamed, with echo and logprobs."""

    def __init__(self, body: CompletionRequest, service: Service) -> None:
        self._body, self._service = body, service
        self._offsets: dict[int, int] = {}  # the next `text_offset` of each choice

    def full(self, choice: Choice) -> Json:
        part = self._part(choice, choice.deltas, choice.text, echo=self._body.echo)
        return part | {"finish_reason": choice.result.finish_reason}

    def updates(self, step: Step) -> list[Json]:
        choice, delta = step
        text = delta.text if delta else ""
        is_first = len(choice.deltas) == bool(delta)
        part = self._part(choice, [delta] if delta else [], text, echo=self._body.echo and is_first)
        reason = None if delta else choice.result.finish_reason
        return [part | {"finish_reason": reason}] if reason or any(part.values()) else []

    def _part(self, choice: Choice, deltas: Sequence[TokenDelta], text: str, *, echo: bool) -> Json:
        scored: list[tuple[int, Logprob | None]] = [(item.token, item.logprob) for item in deltas]
        if echo:
            prompt = self._body.prompts[choice.index // self._body.n]
            decode = self._service.engine.tokenizer.decode
            text = (prompt if isinstance(prompt, str) else str(decode(prompt))) + text
            scored[:0] = zip(choice.prompt, [None, *choice.prompt_logprobs], strict=False)
        wants_logprobs = self._body.logprobs is not None and scored
        return {
            "text": text,
            "logprobs": self._logprobs(choice, scored, text) if wants_logprobs else None,
        }

    def _logprobs(
        self, choice: Choice, scored: list[tuple[int, Logprob | None]], text: str
    ) -> Json:
        def name(token: int) -> str:
            return token_text(self._service.token_bytes(token))

        offsets = []
        for token, _ in scored:
            offsets.append(offset := self._offsets.get(choice.index, 0))
            # Every byte except a UTF-8 continuation byte starts a character.
            characters = sum(byte & 0xC0 != 0x80 for byte in self._service.token_bytes(token))
            is_skipped = token in self._service.special and name(token) not in text
            self._offsets[choice.index] = offset + (0 if is_skipped else characters)
        return {
            "tokens": [name(token) for token, _ in scored],
            "token_logprobs": [entry and entry.logprob for _, entry in scored],
            "top_logprobs": [
                entry
                and {name(other): item for other, item in (*entry.top, (token, entry.logprob))}
                for token, entry in scored
            ],
            "text_offset": offsets,
        }
