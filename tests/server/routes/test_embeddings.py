"""`/v1/embeddings` through the OpenAI SDK, against `sentence-transformers` and manual pooling."""

import numpy as np
import pytest
import torch
from openai import OpenAI
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

from kvboost.model import ModelRunner
from kvboost.server.embedder import Embedder
from tests.server.hosts import post, sent, until

NAME, PATH = "sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings"
TEXTS = ["The tide came in. " * n for n in (30, 1, 45, 2)] + ["世界 [SEP] é"]


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer(NAME, device="cpu")


def test_vectors_are_the_models_own_in_order_and_in_both_encodings(host, oracle):
    client = OpenAI(base_url=f"{host(embedding_model=NAME)[1]}/v1", api_key="any")
    for encoding in {}, {"encoding_format": "float"}:  # the SDK asks for base64 by default
        found = client.embeddings.create(model="any", input=TEXTS, **encoding)
        assert np.allclose([x.embedding for x in found.data], oracle.encode(TEXTS), atol=1e-5)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    assert found.usage.prompt_tokens == sum(map(len, tokenizer(TEXTS).input_ids))
    with torch.no_grad():
        states = AutoModel.from_pretrained(NAME)(**tokenizer(TEXTS[1], return_tensors="pt"))[0]
    (one,) = client.embeddings.create(model="any", input=TEXTS[1]).data
    assert np.allclose(one.embedding, torch.nn.functional.normalize(states.mean(1))[0], atol=1e-5)
    assert [model.id for model in client.models.list()] == ["tiny", NAME]


def test_a_long_text_is_refused_unless_it_may_be_cut_and_bad_input_says_why(host, oracle):
    (_, url), long = host(embedding_model=NAME), " ".join(map(str, range(400)))
    for limit, kept in (-1, long), (7, "0 1 2 3 4"):
        found = post(url, PATH, input=long, truncate_prompt_tokens=limit).json()["data"]
        assert np.allclose(found[0]["embedding"], oracle.encode(kept), atol=1e-5)
    refusals = [
        ({"input": ["a", long]}, "input 1 is longer than the embedding model's 256"),
        ({"input": ""}, "input 0 is empty"),
        ({"input": []}, "at least 1"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": [[1, 2]]}, "token ids"),
        ({"input": "\ud800"}, "nicode"),
        ({"input": "a", "dimensions": 8}, "must be 384"),
    ]
    for body, said in refusals:
        response = post(url, PATH, **body)
        assert (response.status_code, said in response.text) == (400, True), said
    assert post(host()[1], PATH, input="a").status_code == 404


def test_batches_take_turns_with_the_steps_of_generation(host, monkeypatch):
    (_, url), order = host({"speculation": "off"}, embedding_model=NAME), []
    for owner, name, mark in (ModelRunner, "run", "s"), (Embedder, "embed", "e"):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, f=method, m=mark: order.append(m) or f(*x))
    with sent(url, prompt="a", max_tokens=2000, ignore_eos=True):
        until(lambda: order)
        assert post(url, PATH, input=[TEXTS[0]] * 5).ok
        until(lambda: order[-1] == "s")
    assert (order.count("e"), "ee" in "".join(order), order[-1]) == (5, False, "s")
