"""Gives a quantized checkpoint's weights the names and forms that the `transformers` model has."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from kvboost.errors import ModelError
from kvboost.model.layers.experts import ExpertMatrices
from kvboost.model.loaders.assemble import Weight

STACKS_EXPERTS = ["MergeModulelist"], ["MergeModulelist", "Concatenate"]


def renamed(model: Any, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Apply the rules by which `transformers` reads the checkpoints of this model."""
    rules, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    result: dict[str, Weight] = {}
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(weights, key=dot_natural_key):
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, expected
        )
        if name not in expected:
            result[key if key in expected else name] = weights[key]
        elif pattern is None:
            result[name] = weights[key]
        else:
            sources[name][pattern].append(key)
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for name, keys in sources.items():
        result |= _converted(model, name, rule_of[next(iter(keys))], keys, weights)
    return result


def _converted(
    model: Any, name: str, rule: Any, keys: Mapping[str, list[str]], weights: Mapping[str, Any]
) -> dict[str, Weight]:
    """Return what a rule makes of the weights that match each of its patterns."""
    parts = [[weights[key] for key in keys.get(pattern, ())] for pattern in rule.source_patterns]
    if all(isinstance(x, Tensor) for part in parts for x in part):
        rule = copy.deepcopy(rule)
        for pattern, matches in keys.items():
            for key in matches:
                rule.add_tensor(name, key, pattern, weights[key])
        made = rule.convert(name, model=model, config=model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in made.items()}
    if [type(operation).__name__ for operation in rule.operations] not in STACKS_EXPERTS:
        raise ModelError(
            f"a {model.config.model_type} model rearranges the weights of {name}, so they cannot "
            "stay quantized; use a 16-bit checkpoint"
        )
    if len({len(part) for part in parts}) > 1:
        raise ModelError(f"some experts lack their weights for {name}; download them again")
    return {name: ExpertMatrices(*parts)}
