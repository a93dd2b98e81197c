"""The worker's side of the connector: a KVBoost engine core, stepped inside vLLM's steps.

The core admits each prompt as it would any request. It finds the exact prefix, loads from the
tiers, and repairs moved text. The prompt then waits while its KV is copied into vLLM's blocks. vLLM
computes the rest, whose KV is copied back, and the core caches the whole.

Nothing here may fail a request. After an error, vLLM computes the prompt itself.
"""

import logging
import time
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
from kvboost.integrations.vllm.messages import Capture, Commands, Offer, Prompt, Replies
from kvboost.integrations.vllm.runner import ServedModel
from kvboost.kernels.devices import compute_stream, indices, wait_for
from kvboost.model import Adapter
from kvboost.options import Generation, GenerationMode
from kvboost.results import TokenKind

MAX_WAIT_SECONDS = 10  # for room in the pool, for a tier, or for another prompt's shared prefix
UNSEEN_KV = "KVBoost did not see the KV of a prefill, so that prompt is not cached"

log = logging.getLogger("kvboost")


class CacheWorker:
    """A step of vLLM calls `before_forward`, `capture` for each layer, and `after_forward`."""

    def __init__(self, inputs: InputProcessor, core: EngineCore, model: ServedModel) -> None:
        self._inputs, self.core, self._model = inputs, core, model
        self._sequences: dict[int, Sequence] = {}  # by ticket
        self._unanswered: set[int] = set()
        self._captures: dict[int, Capture] = {}  # of this step
        self._copy_plan: tuple[Tensor, Tensor] | None = None  # rows of vLLM's batch; pool slots
        self._captured_layers: set[int] = set()

    def before_forward(self, commands: Commands) -> None:
        if commands.empties_cache:
            for ticket in [*self._sequences]:
                self._release(ticket)
            with _errors_logged("emptying the cache"):
                self.core.scheduler.process_inputs()
                self.core.scheduler.reset()
        self._captures, self._copy_plan, self._captured_layers = {}, None, set()
        for ticket, capture in commands.captures.items():
            sequence = self._sequences.get(ticket)
            if sequence and sequence.awaits_kv and sequence.num_computed == capture.start:
                self._captures[ticket] = capture
            else:
                self._release(ticket)

    @torch.inference_mode()
    def capture(self, layer: int, key: Tensor, value: Tensor, vllm_slots: Tensor) -> None:
        """Copy this step's prompt rows into the pool, as vLLM writes a layer's KV to its blocks.

        `key` and `value` are [rows, kv heads, head_dim], and `vllm_slots` is [rows].
        """
        if not self._captures:
            return
        with _errors_logged("storing KV"):
            rows, slots = self._copy_plan = self._copy_plan or self._plan_copy(vllm_slots)
            for plane, x in zip(self.core.pool.layers[layer], (key, value), strict=True):
                plane.index_copy_(1, slots, x.index_select(0, rows).transpose(0, 1))
            self._captured_layers.add(layer)

    @torch.inference_mode()
    def after_forward(self, commands: Commands) -> Replies:
        """Load, cache what was captured, take in new prompts, and work on those not yet ready."""
        if commands == Commands() and not self._unanswered:
            return Replies()
        loads = {x.request_id: self._load(ticket, x.blocks) for ticket, x in commands.loads.items()}
        # The core runs on another stream than vLLM, over the same pool and the model's workspaces.
        wait_for(self._model.device)
        for ticket in commands.released:
            self._release(ticket)
        for ticket, prompt in commands.prompts.items():
            self._add_prompt(ticket, prompt)
        has_stepped = False
        with _errors_logged("preparing a prompt"), compute_stream(self._model.device):
            self._supply_captured()
            self._step_core()
            wait_for(self._model.device)
            has_stepped = True
        for ticket in () if has_stepped else self._unanswered:
            self._abort(ticket)
        return Replies(self._take_offers(), loads)

    def _add_prompt(self, ticket: int, prompt: Prompt) -> None:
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
        with _errors_logged("taking in a prompt"):
            if request.uses_cache:
                self._sequences[ticket] = sequence = self._inputs.for_request(request)
                self.core.scheduler.add([sequence])

    def _step_core(self) -> None:
        """Step the core until it has run one forward pass, so that vLLM's decoding goes on too."""
        self.core.scheduler.process_inputs()
        while self._unanswered:
            plan = self.core.step(waits=False)
            if plan.batch or plan.is_empty:
                return

    def _take_offers(self) -> dict[int, Offer]:
        """Answer each prompt that is ready. One that failed or waited too long gets no KV."""
        offers, now = {}, time.perf_counter()
        for ticket in self._unanswered:
            sequence = self._sequences.get(ticket)
            if sequence and sequence.awaits_kv:
                offers[ticket] = _offer_of(sequence)
            elif not sequence or sequence.is_done:
                offers[ticket] = Offer()
                if sequence and (error := sequence.output.error):
                    log.warning("vLLM prefills a prompt in full, after this error: %a", error)
            elif sequence.is_waiting and now - sequence.request.arrival_time > MAX_WAIT_SECONDS:
                offers[ticket] = Offer()
                self._abort(ticket)
        self._unanswered -= offers.keys()
        return offers

    def _load(self, ticket: int, blocks: list[int]) -> bool:
        """Write the KV that was offered into vLLM's blocks, and return whether that worked."""
        if not (sequence := self._sequences.get(ticket)) or not sequence.awaits_kv:
            return False
        with _errors_logged("loading KV"):
            device, end = self._model.device, sequence.num_computed
            rows = self._pool_rows(sequence.slots[:end])
            vllm_slots = indices(self._vllm_slots(blocks, 0, end), device)
            for number, layer in enumerate(self.core.pool.layers):
                gathered = layer.flatten(0, 2).index_select(0, rows.flatten())
                key, value = gathered.unflatten(0, rows.shape)
                self._model.write_kv(number, key, value, vllm_slots)
            return True
        return False

    def _plan_copy(self, vllm_slots: Tensor) -> tuple[Tensor, Tensor]:
        """Find the rows to capture in the batch, by the slots of vLLM's cache that they write."""
        captures = self._captures.items()
        wanted = np.concatenate([self._vllm_slots(x.blocks, x.start, x.end) for _, x in captures])
        slots = np.concatenate([self._sequences[t].slots[x.start : x.end] for t, x in captures])
        written = vllm_slots.cpu().numpy()
        order = written.argsort(kind="stable")
        rows = order[written[order].searchsorted(wanted).clip(max=len(written) - 1)]
        if (written[rows] != wanted).any():
            raise ValueError("vLLM wrote a prompt's KV to other slots than its blocks have")
        return indices(rows, self._model.device), indices(slots, self._model.device)

    def _pool_rows(self, slots: Ints) -> Tensor:
        """Index some slots' KV in a layer of the pool that is flattened to [rows, head_dim].

        The result is [planes, tokens, kv heads]. On a CPU, gathering by it is many times faster
        than selecting slots from a transposed view.
        """
        planes, heads, num_slots, _ = self.core.pool.layers[0].shape
        first_rows = np.arange(planes * heads).reshape(planes, 1, heads) * num_slots
        return indices(first_rows + slots[:, None], self._model.device)

    def _vllm_slots(self, blocks: list[int], start: int, end: int) -> Ints:
        block, offset = np.divmod(np.arange(start, end), self._model.block_size)
        slots: Ints = np.array(blocks)[block] * self._model.block_size + offset
        return slots

    def _supply_captured(self) -> None:
        """Give the core the rows that were captured, or else let go of their prompts.

        A prompt's last row may run in a CUDA graph for decoding, which calls no Python.
        """
        captures, self._captures = self._captures, {}
        is_captured = len(self._captured_layers) == len(self.core.pool.layers)
        if not is_captured and any(x.end - x.start > 1 for x in captures.values()):
            warnings.warn(UNSEEN_KV, stacklevel=1)
        for ticket, capture in captures.items():
            if (sequence := self._sequences.get(ticket)) and is_captured:
                self.core.scheduler.supply_kv(sequence, capture.end - capture.start)
            if not is_captured or (sequence and sequence.is_done):
                self._release(ticket)

    def _release(self, ticket: int) -> None:
        """Forget a prompt that the scheduler expects no offer for."""
        self._unanswered.discard(ticket)
        self._abort(ticket)

    def _abort(self, ticket: int) -> None:
        if sequence := self._sequences.pop(ticket, None):
            self.core.scheduler.abort(sequence)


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
def _errors_logged(action: str) -> Iterator[None]:
    """Log an error instead of raising it."""
    try:
        yield
    except BudgetError as error:
        log.warning("a prompt is not cached: %s", error)
    except Exception:
        log.exception("%s failed, so vLLM goes on without the cache", action)
