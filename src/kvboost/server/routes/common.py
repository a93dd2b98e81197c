"""What the protocols' bodies share."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Depends, Request
from pydantic import BaseModel, model_validator

from kvboost.checks import nests_too_deeply, shown
from kvboost.options import GenerationMode
from kvboost.server.access import Caller
from kvboost.server.service import Service
from kvboost.server.wire import Json, Refusal, unsupported

TEXT_TYPES = ("text", "input_text", "output_text")


async def _caller(request: Request) -> Any:
    return request.state.caller


async def _service(request: Request) -> Any:
    return request.app.state.service


Asker = Annotated[Caller, Depends(_caller)]
Served = Annotated[Service, Depends(_service)]


class Body(BaseModel):
    """A null is an absent field, and an unknown field is ignored."""

    # Known fields that would change the answer, and the values with which they do not.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tolerate(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.UNSUPPORTED.items():
            if given.get(name) not in (None, [], *harmless):
                raise unsupported(name)
        return {name: value for name, value in given.items() if value is not None}


class Cached(Body):
    model: str | None = None  # any name but an adapter's gets the model itself
    cache_salt: str | None = None
    cache_mode: GenerationMode | None = None

    def caching(self) -> Json:
        return {"cache_salt": self.cache_salt, "mode": self.cache_mode, "model": self.model}


class Sampled(Cached):
    """Samples unless the temperature is 0, as OpenAI and Anthropic do."""

    stream: bool = False
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    def sampling(self) -> Json:
        names = "temperature", "top_p", "min_p", "repetition_penalty", "seed", "ignore_eos"
        own = {name: getattr(self, name) for name in names} | self.caching()
        return own | {"do_sample": True, "top_k": 0 if self.top_k == -1 else self.top_k}


class Part(Body):
    type: str = "text"
    text: str | None = None


Content = str | list[Part]


def text_of(content: str | Sequence[Part]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in TEXT_TYPES:
            raise unsupported(f"content of type {shown(part.type)}")
        if part.text is None:
            raise Refusal('a part of type "text" needs its "text"')
    return "\n".join(str(part.text) for part in content)


def message(role: str, content: Content) -> Json:
    return {"role": "system" if role == "developer" else role, "content": text_of(content)}


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """As chat templates take it."""
    if isinstance(arguments, str):
        try:
            if nests_too_deeply(arguments.encode()):
                raise ValueError
            arguments = json.loads(arguments or "{}")
        except ValueError:
            raise Refusal(f"the arguments of the call {shown(call_id)} are not JSON") from None
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def spelled(data: bytes) -> str:
    """A token's text, or its bytes if it is part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
