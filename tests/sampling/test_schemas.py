"""A schema means the same after it has been embedded in another."""

import json

import pytest

from kvboost.options import Generation
from kvboost.sampling.grammar import GrammarCompiler
from kvboost.sampling.schemas import answer_or_call
from tests.models import VOCABULARY

NUMBER = {"$defs": {"number": {"$anchor": "number", "type": "integer"}}}
LIKE_A_SCHEMA = {"$id": "a", "$ref": "#/b"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (NUMBER | {"$ref": "#/$defs/number"}, 1, "a"),
        (NUMBER | {"$ref": "#number"}, 1, "a"),
        (
            NUMBER | {"properties": {"const": {"$ref": "#/$defs/number"}}},
            {"const": 1},
            {"const": []},
        ),
        ({"type": "array", "items": {"$ref": "#"}}, [[]], [1]),
        ({"const": LIKE_A_SCHEMA}, LIKE_A_SCHEMA, {}),
        ({"enum": [LIKE_A_SCHEMA]}, LIKE_A_SCHEMA, {}),
    ],
)
def test_references_are_rebased_and_data_is_not(tokenizer, schema, valid, invalid):
    generation = Generation(json_schema=answer_or_call(schema, []))
    grammar = GrammarCompiler(tokenizer, VOCABULARY).for_output(generation, None, frozenset())
    outputs = (tokenizer.encode(json.dumps(x), add_special_tokens=False) for x in (valid, invalid))
    assert [*map(grammar.accepts, outputs)] == [True, False]
