"""The tools of a chat, and the order in which they are written into the prompt."""

import json
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

from cachetools import LRUCache

from kvboost.checks import Must, json_object, shown
from kvboost.errors import PromptError

Json = dict[str, Any]
MAX_REMEMBERED_CHARACTERS = 16 << 20  # of tool definitions, over all namespaces


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    definition: Json  # as chat templates expect it
    strict: bool = False  # the arguments of a call must match the schema

    @classmethod
    def of(cls, value: Any) -> Self:
        """Validate a tool that is given as a JSON schema, as `transformers` takes it."""
        if isinstance(value, cls):
            return value
        try:
            definition = json.loads(json_object(value))
        except Must:
            definition = {}
        function = definition.get("function", definition)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise PromptError(
                f'a tool is a function, or a JSON schema with a "name", not {shown(value)}'
            )
        return cls(definition, function.get("strict") is True)

    @classmethod
    def named(cls, name: str, description: str, parameters: Json, strict: bool = False) -> Self:
        function = {"name": name, "description": description, "parameters": parameters}
        return cls({"type": "function", "function": function}, strict)

    @property
    def name(self) -> str:
        return str(self.definition.get("function", self.definition)["name"])

    @property
    def schema(self) -> Json:
        """The JSON schema of the arguments."""
        parameters = self.definition.get("function", self.definition).get("parameters")
        return {"type": "object"} | (parameters if isinstance(parameters, dict) else {})

    def has_parameter(self, name: str) -> bool:
        return _at(self.schema, ["properties", name]) is not None

    def types_of(self, parameter: str) -> set[str]:
        """Return the JSON types that a parameter may have, or none if the schema does not say."""
        root, types = self.schema, set()
        pending, references = [_at(root, ["properties", parameter])], set()
        while pending:
            if not isinstance(schema := pending.pop(), dict):
                continue
            types |= {name for name in _listed(schema.get("type")) if isinstance(name, str)}
            values = [*_listed(schema.get("enum")), schema.get("const")]
            types |= {"string" for value in values if isinstance(value, str)}
            pending += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(schema.get(key))]
            if isinstance(reference := schema.get("$ref"), str) and reference not in references:
                references.add(reference)
                pending.append(_at(root, reference.split("/")[1:]))
        return types


class ToolOrder:
    """Gives equal tools the order, and the key order, in which their namespace first sent them.

    Some clients keep tools and schemas in unordered maps, and a new order would miss the prefix
    cache. Sorting would also cure that, but would change the prompt of every other client.
    """

    def __init__(self) -> None:
        self._first: LRUCache[Hashable, str] = LRUCache(MAX_REMEMBERED_CHARACTERS, _size)
        self._lock = threading.Lock()

    def as_first_seen(self, tools: Sequence[Tool], namespace: Hashable) -> list[Json]:
        """Return the definitions to render."""
        spelled = {}
        for tool in tools:
            digest = sha256(json.dumps(tool.definition, sort_keys=True).encode()).hexdigest()
            spelled[digest] = self._remember((namespace, digest), json.dumps(tool.definition))
        together = sha256("".join(sorted(spelled)).encode()).digest()
        order = self._remember((namespace, together), " ".join(spelled)).split()
        return [json.loads(spelled[digest]) for digest in order]

    def _remember(self, key: Hashable, text: str) -> str:
        if _size(text) > MAX_REMEMBERED_CHARACTERS:
            return text
        with self._lock:
            return self._first.setdefault(key, text)


def _size(text: str) -> int:
    return len(text) + 300  # for the key and the cache's own entry


def _at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
