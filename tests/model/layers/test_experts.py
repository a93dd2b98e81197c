import copy

import pytest
import torch

from kvboost import KVBoost, ModelError
from kvboost.model.layers.experts import ExpertMatrices
from kvboost.model.layers.replacements import linears_of
from kvboost.model.loaders.assemble import assemble
from kvboost.model.loaders.awq import AwqLinear
from tests.awq_files import awq_tensors
from tests.families import check_family, stock
from tests.models import text, tiny_model

FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},  # interleaved, transposed, with biases
}


def quantized(matrix):
    """Round a matrix in place, and return it as a quantized module."""
    return AwqLinear(tuple(matrix.shape), **awq_tensors(matrix, 32))


def with_quantized_experts(family):
    """Return the oracle, and the model. Its gates are 16-bit, and so is one down projection."""
    changes = {"intermediate_size": 64, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    oracle = tiny_model(family, **changes | FAMILIES[family])
    weights = oracle.state_dict()

    def read(name):
        x = weights[name]
        if x.ndim < 3 or name.endswith("1.mlp.experts.down_proj"):
            return x.clone()
        x = x.mT if family == "gpt_oss" else x
        if name.endswith("down_proj"):
            return ExpertMatrices([quantized(each) for each in x])
        gates, ups = (x[:, ::2], x[:, 1::2]) if family == "gpt_oss" else x.chunk(2, 1)
        return ExpertMatrices([*gates.clone()], [quantized(each) for each in ups])

    return oracle, assemble(copy.deepcopy(oracle.config), read, "the model")


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_in_mixed_formats_match_their_dequantized_weights(family, tokenizer):
    oracle, model = with_quantized_experts(family)
    prompt = text(0, 20)
    torch.testing.assert_close(stock(model, prompt), stock(oracle, prompt), atol=1e-3, rtol=0)
    check_family(oracle, KVBoost(model, tokenizer, dtype="float32"))


def test_quantized_experts_stay_packed_and_their_originals_are_freed(tokenizer):
    model = with_quantized_experts("mixtral")[1]
    engine = KVBoost(model, tokenizer, consume=True)
    experts = engine._client.runner._model.model.layers[0].mlp.experts
    assert sum(x.matrix.weight.nbytes < 64 * 64 for x in linears_of(experts)) == 8
    assert not any(x.numel() for x in model.model.layers[0].mlp.experts.parameters())


@pytest.mark.parametrize(("family", "is_one_call"), [("mixtral", True), ("gpt_oss", False)])
def test_experts_run_as_one_native_call_unless_their_gate_is_special(family, is_one_call, serve):
    engine = serve(model := tiny_model(family, **FAMILIES[family]), dtype=None)
    check_family(model, engine)
    experts = engine._client.runner._model.model.layers[0].mlp.experts.forward
    assert bool(experts._native_call) == is_one_call


def test_too_few_experts_are_refused():
    model = tiny_model("mixtral", num_local_experts=4)
    weights = model.state_dict()

    def read(name):
        return ExpertMatrices([*weights[name][:3]]) if "down_proj" in name else weights[name]

    with pytest.raises(ModelError, match=r"down_proj of x is \(3, 64, 88\), not \(4, 64, 88\)"):
        assemble(model.config, read, "x")
