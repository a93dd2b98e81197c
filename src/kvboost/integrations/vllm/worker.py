"""The worker's side of the connector: a KVBoost engine core, stepped inside vLLM's steps.

The core admits each prompt as it would any request. It finds the exact prefix, loads from the
tiers, and repairs moved text. The prompt then waits while its KV is copied into vLLM's blocks. vLLM
computes the rest, whose KV is copied back, and the core caches the whole.

Nothing here may fail a request. After an error, vLLM computes the prompt itself.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.engine.core import EngineCore
from kvboost.engine.input_processor import InputProcessor, namespace_of
from kvboost.engine.request import Request, Task
from kvboost.engine.sequence import Sequence
from kvboost.errors import BudgetError
from kvboost.integrations.vllm.messages import Chunk, Commands, Offer, Prompt, Replies
from kvboost.integrations.vllm.runner import HostModel
from kvboost.kernels.devices import compute_stream, indices, wait_for
from kvboost.model import Adapter
from kvboost.options import Generation, GenerationMode
from kvboost.results import TokenKind

UNSEEN_KV = (
    "KVBoost did not see the KV of a prefill, so that prompt is not cached. If prefills run as "
    "whole CUDA graphs, set vLLM's cudagraph_mode to FULL_AND_PIECEWISE"
)

log = logging.getLogger("kvboost")


class CacheWorker:
    """A step of vLLM calls `before_forward`, `capture` for each layer, and `after_forward`."""

    def __init__(self, inputs: InputProcessor, core: EngineCore, model: HostModel) -> None:
        self._inputs, self.core, self._model = inputs, core, model
        self._sequences: dict[int, Sequence] = {}  # by ticket
        self._unanswered: set[int] = set()
        self._chunks: dict[int, Chunk] = {}  # that are being captured in this step
        self._copy_plan: tuple[Tensor, Tensor] | None = None  # their rows of the batch, and slots
        self._captured: set[int] = set()  # layers
        self._replies, self._failed_blocks = Replies(), set[int]()

    def before_forward(self, commands: Commands) -> None:
        """Load what was offered to the requests that start in this step."""
        self._chunks, self._copy_plan, self._captured = {}, None, set()
        for ticket, chunk in commands.chunks.items():
            sequence = self._sequences.get(ticket)
            is_held = sequence and sequence.awaits_kv and sequence.num_computed == chunk.start
            if sequence and is_held and (not chunk.is_first or self._load(sequence, chunk)):
                self._chunks[ticket] = chunk
                continue
            self._release(ticket)
            if chunk.is_first and chunk.start:
                self._replies.failed_loads.append(ticket)
                self._failed_blocks.update(chunk.blocks)

    def capture(self, layer: int, key: Tensor, value: Tensor, host_slots: Tensor) -> None:
        """Copy this step's prompt rows into the pool, as vLLM writes a layer's KV to its blocks.

        `key` and `value` are [rows, kv heads, head_dim], and `host_slots` is [rows].
        """
        if not self._chunks:
            return
        with _logged("storing KV"):
            rows, slots = self._copy_plan = self._copy_plan or self._plan_copy(host_slots)
            for plane, x in zip(self.core.pool.layers[layer], (key, value), strict=True):
                plane.index_copy_(1, slots, x.index_select(0, rows).transpose(0, 1))
            self._captured.add(layer)

    def after_forward(self, commands: Commands) -> None:
        """Cache what was captured, take in new prompts, and work on those that are not ready."""
        if self._chunks:
            wait_for(self._model.device)  # the core and the tiers use other streams than vLLM
        with _logged("the cache's bookkeeping"), compute_stream(self._model.device):
            self._supply_captured()
        for ticket in commands.released:
            self._release(ticket)
        for ticket, prompt in commands.prompts.items():
            if ticket not in commands.released:
                self._start(ticket, prompt)
        with _logged("preparing a prompt"):
            if commands.resets:
                self._reset()
            self._step()
        self._answer()

    def take_replies(self) -> Replies:
        replies, self._replies = self._replies, Replies()
        return replies

    def take_failed_blocks(self) -> set[int]:
        blocks, self._failed_blocks = self._failed_blocks, set()
        return blocks

    def _start(self, ticket: int, prompt: Prompt) -> None:
        runner, mode = self.core.runner, prompt.mode
        # Repair runs on the base weights, so a request with an adapter moves no text.
        if mode is GenerationMode.CHUNK_KV_REUSE and (prompt.adapter or runner.cannot_move_reason):
            mode = GenerationMode.PREFIX_CACHE
        request = Request(
            np.array(prompt.tokens, np.int32),
            Task.EXTERNALLY_COMPUTED,
            Generation(mode=mode, prompt_logprobs=None if prompt.reads_cache else 0),
            mode,
            tenant=namespace_of(prompt.salt),
            max_tokens=1,
            adapter=Adapter(prompt.adapter, None, runner.kernels, {}) if prompt.adapter else None,
        )
        self._unanswered.add(ticket)
        with _logged("taking in a prompt", BudgetError):
            if request.uses_cache:
                self._sequences[ticket] = sequence = self._inputs.for_request(request)
                self.core.scheduler.add([sequence])

    def _step(self) -> None:
        """Step the core through at most one forward pass, so that vLLM's decoding goes on too."""
        scheduler = self.core.scheduler
        scheduler.process_inputs()
        has_run = False
        while self._unanswered and not (plan := self.core.step(waits=False)).is_empty:
            has_run = True
            if plan.batch and any(x.num_ready_rows for x in scheduler.running.values()):
                break
        if has_run or self._unanswered:
            with compute_stream(self._model.device):
                wait_for(self._model.device)

    def _answer(self) -> None:
        for ticket in sorted(self._unanswered):
            sequence = self._sequences.get(ticket)
            if sequence and sequence.awaits_kv:
                self._replies.offers[ticket] = _offer_of(sequence)
            elif not sequence or sequence.is_done:
                self._replies.offers[ticket] = Offer()
                if sequence and (error := sequence.output.error):
                    log.warning("vLLM prefills a prompt in full, after this error: %a", error)
        self._unanswered -= self._replies.offers.keys()

    def _load(self, sequence: Sequence, chunk: Chunk) -> bool:
        """Write a sequence's KV into its blocks, and return whether that worked."""
        if not chunk.start:
            return True
        with _logged("loading KV"):
            device = self._model.device
            slots = indices(sequence.slots[: chunk.start], device)
            host_slots = indices(self._host_slots(chunk, 0, chunk.start), device)
            for number, layer in enumerate(self.core.pool.layers):
                key, value = layer.transpose(1, 2).index_select(1, slots)
                self._model.write_kv(number, key, value, host_slots)
            return True
        return False

    def _plan_copy(self, host_slots: Tensor) -> tuple[Tensor, Tensor]:
        """Find the chunks' rows in the batch, by the slots of vLLM's cache that they write."""
        chunks = self._chunks.items()
        wanted = np.concatenate([self._host_slots(x, x.start, x.end) for _, x in chunks])
        slots = np.concatenate([self._sequences[t].slots[x.start : x.end] for t, x in chunks])
        written = host_slots.cpu().numpy()
        order = written.argsort(kind="stable")
        rows = order[written[order].searchsorted(wanted).clip(max=len(written) - 1)]
        if (written[rows] != wanted).any():
            raise ValueError("vLLM wrote a prompt's KV to other slots than its blocks have")
        return indices(rows, self._model.device), indices(slots, self._model.device)

    def _host_slots(self, chunk: Chunk, start: int, end: int) -> Ints:
        block, offset = np.divmod(np.arange(start, end), self._model.block_size)
        return np.array(chunk.blocks)[block] * self._model.block_size + offset  # type: ignore[no-any-return]

    def _supply_captured(self) -> None:
        """A pass that vLLM replays as a whole CUDA graph runs no Python, and so is not captured."""
        chunks, self._chunks = self._chunks, {}
        is_captured = len(self._captured) == len(self.core.pool.layers)
        if not is_captured and any(x.end - x.start > 1 for x in chunks.values()):
            warnings.warn(UNSEEN_KV, stacklevel=1)
        for ticket, chunk in chunks.items():
            if is_captured:
                self.core.scheduler.supply_kv(self._sequences[ticket], chunk.end - chunk.start)
            if not is_captured or self._sequences[ticket].is_done:
                self._release(ticket)

    def _release(self, ticket: int) -> None:
        self._unanswered.discard(ticket)
        if sequence := self._sequences.pop(ticket, None):
            self.core.scheduler.abort(sequence)

    def _reset(self) -> None:
        """Empty the cache. KV that a waiting prompt holds goes too, as the weights may be new."""
        for sequence in self._sequences.values():
            self.core.scheduler.abort(sequence)
        self.core.scheduler.process_inputs()
        self.core.scheduler.reset()


def _offer_of(sequence: Sequence) -> Offer:
    tokens: Counter[TokenKind] = Counter()
    for span in sequence.spans():
        tokens[span.kind] += span.end - span.start
    output, moved = sequence.output, tokens[TokenKind.MOVED]
    return Offer(
        sequence.num_computed,
        tokens[TokenKind.EXACT],
        moved,
        tokens[TokenKind.REPAIRED],
        not moved and not output.used_quantized_kv,
        output.miss_reason,
    )


@contextmanager
def _logged(action: str, *expected: type[Exception]) -> Iterator[None]:
    """Log an error instead of raising it. An `expected` one takes a single line."""
    try:
        with torch.inference_mode():
            yield
    except expected as error:
        log.warning("%s failed, so it is not cached: %s", action, error)
    except Exception:
        log.exception("%s failed, so vLLM goes on without the cache", action)
