"""Prepares JSON schemas for llguidance: their spacing, and their embedding in other schemas."""

import json
from collections.abc import Iterable
from typing import Any

from kvboost.chat.tools import Json, Tool

# If whitespace were free, a small model could fill its whole output with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANNOTATIONS = {
    "type",
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$defs",
    "definitions",
}
_LITERALS = {"const", "enum"}  # keywords whose values are data, not schemas
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}  # from names to schemas


def spaced(schema: Json) -> Json:
    """Return the schema with the spacing of `json.dumps`, unless it sets its own."""
    return {"x-guidance": _SPACING} | schema


def compact_or_spaced(schema: Json) -> Json:
    """Like `spaced`, but with optional spaces, as some families write arguments without them."""
    return {"x-guidance": _SPACING | {"item_separator": ", ?", "key_separator": ": ?"}} | schema


def has_only_keywords(schema: Any, *keywords: str) -> bool:
    """Return whether a schema demands nothing but its type and `keywords`."""
    return isinstance(schema, dict) and schema.keys() <= {*_ANNOTATIONS, *keywords}


def property_schema(root: Json, key: str) -> Json:
    """Return the schema of one property as a schema of its own, with what it refers to."""
    schema: Json = root["properties"][key]
    if "$ref" not in json.dumps(schema):
        return schema
    return {**_rebased(schema, "#/$defs/root"), "$defs": {"root": _rebased(root, "#/$defs/root")}}


def answer_or_call(answer: Json, tools: Iterable[Tool]) -> Json:
    """Return the schema of either an answer or a call that is a bare JSON object, as Llama's."""
    parts = {"answer": _rebased(answer, "#/$defs/answer")}
    for number, tool in enumerate(tools):
        parameters = _rebased(tool.schema, f"#/$defs/tool{number}/properties/parameters")
        parts[f"tool{number}"] = {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "parameters": parameters},
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
    return {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in parts], "$defs": parts}


def in_schema_order(value: Json, schema: Json) -> Json:
    """Order an object's keys as the schema declares them, which a grammar insists on."""
    declared = schema.get("properties") or ()
    return {name: value[name] for name in declared if name in value} | value


def _rebased(schema: Any, pointer: str) -> Any:
    """Rewrite a schema's local `$ref`s so that they hold once it is embedded at `pointer`."""
    if isinstance(schema, list):
        return [_rebased(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            rebased[keyword] = {name: _rebased(each, pointer) for name, each in value.items()}
        elif keyword not in _LITERALS:
            rebased[keyword] = _rebased(value, pointer)
    if isinstance(schema.get("$id"), str):  # an `$id` would change the base of the references
        del rebased["$id"]
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.partition("/")[0] == "#":  # not an `$anchor`
        rebased["$ref"] = pointer + reference[1:]
    return rebased
