"""Request body models and helpers that all protocols share."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Depends, Request
from pydantic import BaseModel, model_validator

from kvboost.checks import nests_too_deeply, shown
from kvboost.options import GenerationMode
from kvboost.server.access import Caller
from kvboost.server.service import Service
from kvboost.server.wire import APIError, Json, unsupported

TEXT_TYPES = ("text", "input_text", "output_text")


async def _caller(request: Request) -> Any:
    return request.state.caller


async def _service(request: Request) -> Any:
    return request.app.state.service


# FastAPI dependencies that inject the authenticated caller and the service into a route.
CallerDep = Annotated[Caller, Depends(_caller)]
ServiceDep = Annotated[Service, Depends(_service)]


class Body(BaseModel):
    """Base of all request models. Null fields count as absent, and unknown fields are ignored."""

    # Unimplemented fields that would change the output, each with its harmless values.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_reject_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, harmless in cls.UNSUPPORTED.items():
            if data.get(name) not in (None, [], *harmless):
                raise unsupported(name)
        return {name: value for name, value in data.items() if value is not None}


class CacheBody(Body):
    """The fields that select a request's model or adapter, cache namespace and cache mode."""

    model: str | None = None  # an adapter's name; any other name selects the base model
    cache_salt: str | None = None
    cache_mode: GenerationMode | None = None

    def caching(self) -> Json:
        return {"cache_salt": self.cache_salt, "mode": self.cache_mode, "model": self.model}


class SamplingBody(CacheBody):
    """The shared sampling fields. Requests sample unless the temperature is 0, as OpenAI's do."""

    stream: bool = False
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    def sampling(self) -> Json:
        """Return the sampling and cache fields as keywords for `Job.generation`."""
        names = "temperature", "top_p", "min_p", "repetition_penalty", "seed", "ignore_eos"
        options = {name: getattr(self, name) for name in names} | self.caching()
        return options | {"do_sample": True, "top_k": 0 if self.top_k == -1 else self.top_k}


class Part(Body):
    """One part of a message's content. Only text is supported."""

    type: str = "text"
    text: str | None = None


Content = str | list[Part]


def text_of(content: str | Sequence[Part]) -> str:
    """Join a message's text parts with newlines, rejecting any other type of content."""
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in TEXT_TYPES:
            raise unsupported(f"content of type {shown(part.type)}")
        if part.text is None:
            raise APIError('a part of type "text" needs its "text"')
    return "\n".join(str(part.text) for part in content)


def message(role: str, content: Content) -> Json:
    """Return a chat template message. The "developer" role becomes "system"."""
    return {"role": "system" if role == "developer" else role, "content": text_of(content)}


def tool_call_entry(call_id: str, name: str, arguments: str | Json) -> Json:
    """Return an earlier tool call in the format that chat templates expect."""
    if isinstance(arguments, str):
        try:
            if nests_too_deeply(arguments.encode()):
                raise ValueError
            arguments = json.loads(arguments or "{}")
        except ValueError:
            raise APIError(f"the arguments of the call {shown(call_id)} are not JSON") from None
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def token_text(data: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
