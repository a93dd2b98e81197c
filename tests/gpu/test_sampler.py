"""The device sampler against the host's. It is plain PyTorch, so it also runs on a CPU."""

import numpy as np
import pytest
import torch

from kvboost import ModelError
from kvboost.options import Generation
from kvboost.sampling import device_sampler
from kvboost.sampling.device_sampler import sample_on_device
from kvboost.sampling.grammar import GrammarCompiler
from kvboost.sampling.sampler import _candidates, sample_on_host
from kvboost.step import SamplingTask
from tests.models import EOS, VOCABULARY

HISTORY = np.array([97, 98, 98, 99], np.int32)


def task_of(grammar=None, sampler=None, history=HISTORY, drafts=(), **options):
    return SamplingTask(Generation(**options), grammar, sampler, history, drafts)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 4},
        {"temperature": 1e-300},
        {"temperature": 1e20, "top_k": 3},
        {"top_k": 10**30},
        {"top_p": 0.8},
        {"top_p": 0},
        {"min_p": 0.3},
        {"top_k": 6, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_seeded", [True, False])
def test_tokens_have_the_host_samplers_distribution(device, settings, is_seeded):
    logits, draws = 1.5 * torch.randn(1, 12), 2000
    seeds = range(draws) if is_seeded else [None] * draws
    tasks = [task_of(do_sample=True, seed=seed, **settings) for seed in seeds]
    outputs = sample_on_device([(task, logits.to(device)) for task in tasks])
    generation, expected = tasks[0].generation, np.zeros(12)
    tokens, weights, _ = _candidates(logits[0].numpy(), generation.temperature, generation)
    expected[tokens] = weights / weights.sum()
    shares = np.bincount([x.tokens[0].token for x in outputs], minlength=12) / draws
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.04)


def decode(sample, logits, drafts_after, others=(), **options):
    """Return the tokens for one row of logits each, verifying the drafts that are proposed."""
    tokens, sampler = [], None
    while len(tokens) < len(logits) - 3 and not (tokens and tokens[-1].completes_grammar):
        drafts = tuple(drafts_after(len(tokens)))
        history = np.append(HISTORY, [x.token for x in tokens]).astype(np.int32)
        task = task_of(sampler=sampler, history=history, drafts=drafts, **options)
        output = sample([*others, (task, logits[len(tokens) :][: 1 + len(drafts)])])[-1]
        assert output.error is None
        tokens, sampler = [*tokens, *output.tokens], output.sampler
    return tokens[: len(logits) - 3]


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("regex", [None, "[a-f]{9}"])
def test_drafts_and_other_sequences_change_no_token(device, tokenizer, regex, do_sample):
    logits, compiler = torch.randn(20, VOCABULARY), GrammarCompiler(tokenizer, VOCABULARY)
    logits[:, 64:70] += 3
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    options |= {"logit_bias": {65: 1.0}, "logprobs": 2, "do_sample": do_sample, "seed": 5}
    options["grammar"] = compiler.for_output(Generation(regex=regex), None, frozenset([EOS]))
    alone = decode(sample_on_device, logits.to(device), lambda _: (), **options)
    ids = [x.token for x in alone]

    def drafts_after(count):  # of which the third is wrong, and not in the grammar
        return [*ids[count : count + 2], 200][:3]

    other = task_of(do_sample=True, top_p=0.5, repetition_penalty=2), logits[:1].to(device)
    drafted = decode(sample_on_device, logits.to(device), drafts_after, [other], **options)
    assert [x.token for x in drafted] == ids
    assert len(ids) == (9 if regex else 17)
    if not do_sample:
        host = decode(lambda x: [sample_on_host(*x[0])], logits, lambda _: (), **options)
        assert [x.token for x in host] == ids
        for ours, theirs in zip(drafted, host, strict=True):
            np.testing.assert_allclose(ours.logprob.logprob, theirs.logprob.logprob, atol=1e-5)
            np.testing.assert_allclose(ours.logprob.top, theirs.logprob.top, atol=1e-5)


def test_prompt_logprobs_and_first_logits_are_the_hosts(device):
    logits, generation = torch.randn(4, 9), Generation(prompt_logprobs=1)
    task = SamplingTask(generation, None, None, HISTORY, (), np.array([1, 2, 3]), True, True)
    (ours,), theirs = sample_on_device([(task, logits.to(device))]), sample_on_host(task, logits)
    assert torch.equal(ours.logits, theirs.logits)
    for x, y in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True):
        np.testing.assert_allclose(
            (x.token, x.logprob, *x.top[0]), (y.token, y.logprob, *y.top[0]), atol=1e-5
        )


@pytest.mark.parametrize("do_sample", [False, True])
def test_logits_that_are_not_finite_fail_only_their_own_sequence(device, do_sample):
    logits = torch.tensor([[0, torch.nan], [0, 99]], device=device).split(1)
    bad, good = sample_on_device([(task_of(do_sample=do_sample), x) for x in logits])
    assert (type(bad.error), bad.tokens) == (ModelError, ())
    assert (good.error, good.tokens[0].token) == (None, 1)


def test_a_batch_that_runs_out_of_memory_is_sampled_one_sequence_at_a_time(device, monkeypatch):
    def choose(scores, rows, choose=device_sampler._choose):
        if len(rows) > 1:
            raise torch.OutOfMemoryError
        return choose(scores, rows)

    monkeypatch.setattr(device_sampler, "_choose", choose)
    outputs = sample_on_device([(task_of(), x) for x in torch.eye(3, device=device).split(1)])
    assert [x.tokens[0].token for x in outputs] == [0, 1, 2]
