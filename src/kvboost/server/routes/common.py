"""The request fields for caching, sampling and structured output, which the protocols share."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import Depends, Request
from pydantic import Field, StrictInt, model_validator

from kvboost.chat.hints import log_ignored
from kvboost.chat.protocols.fields import Body, unsupported
from kvboost.checks import shown
from kvboost.options import GenerationMode
from kvboost.server.access import Caller
from kvboost.server.service import Service
from kvboost.server.wire import APIError, Json


async def _caller(request: Request) -> Any:
    return request.state.caller


async def _service(request: Request) -> Any:
    return request.app.state.service


# FastAPI dependencies that inject the authenticated caller and the service into a route.
CallerDep = Annotated[Caller, Depends(_caller)]
ServiceDep = Annotated[Service, Depends(_service)]

# In a union, a long list of another type would give an error for each of its items.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class CacheBody(Body):
    """The fields that select a request's model or adapter, cache namespace and cache mode."""

    model: str | None = None  # an adapter's name; any other name selects the base model
    cache_salt: str | None = None
    cache_mode: GenerationMode | None = None
    priority: Any = 0  # among this key's requests. Any value but an integer is a hint

    def caching(self) -> Json:
        if type(priority := self.priority) is not int:
            log_ignored("a priority that is not an integer")
            priority = 0
        selected = {"cache_salt": self.cache_salt, "mode": self.cache_mode, "model": self.model}
        return selected | {"priority": priority}


class Schema(Body):
    name: str = ""
    strict: bool = True  # a schema is always enforced
    body: Json | None = Field(default=None, alias="schema")


class Format(Schema):
    """A response format. Chat Completions nests its schema in `json_schema`, unlike the others."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def output_schema(self) -> Json | None:
        """Return the JSON schema that the output must match, or None for free text."""
        if self.type != "json_schema":  # llama.cpp's clients give "json_object" a schema
            return (self.body or {"type": "object"}) if self.type == "json_object" else None
        if (schema := (self.json_schema or self).body) is None:
            raise APIError('the format "json_schema" needs its "schema"')
        return schema


class StructuredOutputs(Body):
    """vLLM's constraints on the output."""

    UNSUPPORTED: ClassVar = {"structural_tag": ()}

    body: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_constraint(cls, data: Any) -> Any:
        """An unknown field is a hint only if a known constraint stands beside it."""
        given = [name for name in data if data[name]] if isinstance(data, dict) else []
        if given and not {"json", "json_object", "regex", "choice", "grammar"} & {*given}:
            raise unsupported(f"structured_outputs with only {shown(given[0])}")
        return data


class SamplingBody(CacheBody):
    """The shared sampling fields. Requests sample unless the temperature is 0, as OpenAI's do."""

    UNSUPPORTED: ClassVar = {
        "allowed_token_ids": (),
        "bad_words": (),
        "include_stop_str_in_output": (False,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "structural_tag": (),
    }

    stream: bool = False
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    response_format: Format = Format()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None  # these four are vLLM's older names
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    json_schema: Json | None = None  # and these two are llama.cpp's
    grammar: str | None = None

    def sampling(self) -> Json:
        """Return the sampling, cache and constraint fields as keywords for `Job.generation`."""
        names = "temperature", "top_p", "min_p", "repetition_penalty", "seed", "ignore_eos"
        options = {name: getattr(self, name) for name in names} | self.caching()
        options |= dict(self._constraint().values())
        return options | {"do_sample": True, "top_k": 0 if self.top_k == -1 else self.top_k}

    def field_names(self, **names: str) -> dict[str, str]:
        """Return `Job.field_names`: `names`, and the field that constrains the output."""
        return names | {keyword: field for field, (keyword, _) in self._constraint().items()}

    def formats(self) -> list[Format]:
        """Return the response formats, to which a protocol adds its own."""
        return [self.response_format]

    def _constraint(self) -> dict[str, tuple[str, Any]]:
        """Return the field that constrains the output, if any, with its keyword and its value."""
        outputs, any_object = self.structured_outputs, {"type": "object"}
        schemas = [self.json_schema, *(each.output_schema() for each in self.formats())]
        fields = [
            *(("json_schema", "json_schema", schema) for schema in schemas),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("grammar", "grammar", self.grammar or None),
            ("structured_outputs.json", "json_schema", outputs.body),
            (
                "structured_outputs.json_object",
                "json_schema",
                any_object if outputs.json_object else None,
            ),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
        ]
        given = [each for each in fields if each[2] is not None]
        if other := next((each for each in given if each[1:] != given[0][1:]), None):
            raise APIError(f"{given[0][0]} and {other[0]} both constrain the output; give one")
        return {field: (keyword, value) for field, keyword, value in given[:1]}


def token_text(data: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
