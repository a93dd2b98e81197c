"""A small server that calls the connector's two sides as vLLM does, on a stock model.

It has a paged cache, chunked prefill, batches, preemption and the recomputation of failed loads.
Messages between its scheduler and its worker are pickled.
"""

import copy
import pickle
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.factory import Identity
from kvboost.engine.budgets import split_kv_budget
from kvboost.engine.factory import build_core
from kvboost.integrations.vllm.messages import Prompt, Replies
from kvboost.integrations.vllm.runner import RepairRunner
from kvboost.integrations.vllm.settings import read_settings
from kvboost.integrations.vllm.tracker import RequestTracker
from kvboost.integrations.vllm.worker import CacheWorker
from kvboost.kernels import AttentionParams

BLOCK_SIZE = 16


def _attention(module, query, key, value, *_, attend, **__):
    return attend(module.layer_idx, *(x[0].transpose(0, 1) for x in (query, key, value)))[
        None
    ], None


AttentionInterface.register("hosted", _attention)


class Model:
    block_size, device, cannot_run_reason = BLOCK_SIZE, torch.device("cpu"), None

    def __init__(self, model, blocks):
        self.model = copy.deepcopy(model)
        self.config = config = self.model.config
        config._attn_implementation, self.context_length = "hosted", config.max_position_embeddings
        layers, head_dim = (
            config.num_hidden_layers,
            config.hidden_size // config.num_attention_heads,
        )
        self.cache_spec = KVCacheSpec.uniform(
            layers, config.num_key_value_heads, head_dim, model.dtype
        )
        self.attention = [AttentionParams(head_dim**-0.5)] * layers
        shape = layers, 2, blocks * BLOCK_SIZE, config.num_key_value_heads, head_dim
        self.kv, self.rows_repaired = torch.full(shape, torch.nan, dtype=model.dtype), 0

    def forward(self, token_ids, positions, attend):
        self.rows_repaired += len(token_ids)
        self.logits(token_ids, positions, attend)

    def logits(self, token_ids, positions, attend):
        inputs = {"position_ids": positions[None], "use_cache": False, "attend": attend}
        return self.model(token_ids[None], **inputs).logits[0]

    def write_kv(self, layer, key, value, vllm_slots):
        self.kv[layer, :, vllm_slots] = torch.stack([key, value])


@dataclass(eq=False)
class Request:
    tokens: list
    max_tokens: int
    fields: dict
    blocks: list = field(default_factory=list)
    computed: int = 0
    is_loading: bool = False
    logits: list = field(default_factory=list)
    report: dict | None = None

    @property
    def id(self):
        return str(id(self))


class Host:
    def __init__(self, model, tokenizer, blocks=200, budget=100, lag=0, **extra_config):
        """With a `lag` of 1, replies arrive a step late, as under asynchronous scheduling."""
        options, self.mode = read_settings({"max_cache_bytes": "5MB"} | extra_config)
        self.model, self.tracker = Model(model, blocks), RequestTracker()
        self.runner = RepairRunner(self.model)
        (kv_budget,) = split_kv_budget([self.runner], options)
        engine = build_core(self.runner, tokenizer, options, kv_budget, (), Identity(b"host"))
        self.worker, self.budget = CacheWorker(*engine, self.model), budget
        self.free, self.waiting, self.running = (
            list(np.random.default_rng(0).permutation(blocks)),
            [],
            [],
        )
        self.replies = deque([Replies()] * lag)
        self.preemptions, self.rows_computed, self.shows_kv = 0, 0, True

    def add(self, prompt, max_tokens=1, **fields):
        self.waiting.append(request := Request([*prompt], max_tokens, {"mode": self.mode} | fields))
        return request

    def generate(self, *arguments, **fields):
        request = self.add(*arguments, **fields)
        self.drain()
        return request

    def drain(self):
        for _ in range(20_000):
            self.step()
            if not self.waiting and not self.running:
                return self.step()  # vLLM tells its worker of finished requests
        raise AssertionError("the requests hang")

    def finish(self, request):
        (self.running if request in self.running else self.waiting).remove(request)
        request.report = self.tracker.finish(request.id)
        self._free(request)

    @torch.inference_mode()
    def step(self):
        batch = self._schedule()
        commands = pickle.loads(pickle.dumps(self.tracker.take_commands()))
        self.worker.before_forward(commands)
        logits = self._forward(batch) if batch else ()
        self.replies.append(pickle.loads(pickle.dumps(self.worker.after_forward(commands))))
        replies = self.replies.popleft()
        for request in [x for x in self.waiting if x.id in replies.loads]:
            request.is_loading = False
            if not replies.loads[request.id]:
                self._free(request)
        for (request, rows), each in zip(batch.items(), logits, strict=True):
            request.computed += rows
            if request.computed == len(request.tokens):
                request.logits.append(each[-1].float())
                request.tokens.append(int(each[-1].argmax()))
                if len(request.logits) == request.max_tokens:
                    self.finish(request)
        self.tracker.receive(replies)

    def _schedule(self):
        batch, budget = {}, self.budget
        for request in [*self.running]:
            rows = min(len(request.tokens) - request.computed, budget)
            while request in self.running and not self._allocate(request, request.computed + rows):
                self._free(victim := self.running.pop())
                self.waiting.insert(0, victim)
                self.preemptions += 1
            if request in self.running and rows:
                batch[request], budget = rows, budget - rows
        for request in sorted(self.waiting, key=lambda x: not x.computed):
            if not budget or request.is_loading:
                continue
            prompt, offered = Prompt([*request.tokens], **request.fields), 0
            if not request.computed:
                offered = self.tracker.offered_tokens(request.id, lambda x=prompt: x)
                offered = offered if prompt.reads_cache else 0
            if offered is None:
                continue
            if not self._allocate(request, len(request.tokens)):
                break
            self.tracker.admit(request.id, offered, request.blocks)
            if offered:
                request.computed, request.is_loading = offered, True
                continue
            self.waiting.remove(request)
            self.running.append(request)
            batch[request] = min(len(request.tokens) - request.computed, budget)
            budget -= batch[request]
        for request, rows in batch.items():
            if self.tracker.is_prefilling(request.id):
                self.tracker.schedule(request.id, request.computed, rows, request.blocks)
        return batch

    def _allocate(self, request, tokens):
        if (needed := -(-tokens // BLOCK_SIZE) - len(request.blocks)) > len(self.free):
            return False
        request.blocks += [int(self.free.pop()) for _ in range(needed)]
        return True

    def _free(self, request):
        self.model.kv[:, :, self._slots(request, len(request.blocks) * BLOCK_SIZE)] = torch.nan
        self.free += request.blocks
        request.blocks, request.computed = [], 0

    def _slots(self, request, end):
        index = torch.arange(end)
        return (
            torch.tensor(request.blocks, dtype=torch.long)[index // BLOCK_SIZE] * BLOCK_SIZE
            + index % BLOCK_SIZE
        )

    def _forward(self, batch):
        """Run the batch in reverse, since vLLM too may reorder it."""
        parts = [
            (x, torch.arange(x.computed, x.computed + rows)) for x, rows in reversed(batch.items())
        ]
        tables, sizes = (
            [self._slots(x, at[-1] + 1) for x, at in parts],
            [len(at) for _, at in parts],
        )
        written = torch.cat([table[at] for table, (_, at) in zip(tables, parts, strict=True)])

        def attend(layer, query, key, value):
            if self.shows_kv:
                self.worker.capture(layer, key, value, written)
            Model.write_kv(self.model, layer, key, value, written)
            outputs = []
            for q, table, (_, at) in zip(query.split(sizes), tables, parts, strict=True):
                k, v = self.model.kv[layer, :, table].transpose(1, 2)
                mask = at[:, None] >= torch.arange(len(table))
                attention = functional.scaled_dot_product_attention
                outputs.append(
                    attention(q.transpose(0, 1), k, v, mask, enable_gqa=True).transpose(0, 1)
                )
            return torch.cat(outputs)

        self.rows_computed += sum(sizes)
        tokens = torch.cat([torch.tensor(x.tokens)[at] for x, at in parts])
        return self.model.logits(tokens, torch.cat([at for _, at in parts]), attend).split(sizes)[
            ::-1
        ]
