"""llama.cpp as an engine under test, through its C API."""

import ctypes
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import llama_cpp as llama
import numpy as np
import torch

from kvboost.bench.speed.engines import PeerError, Run
from kvboost.bench.speed.gguf_file import write_gguf
from kvboost.bench.speed.workloads import Workload

BATCH = 2048  # llama.cpp's default, which it cuts into passes of 512
SEQUENCES = 8

Row = tuple[int, int, int, bool]  # token, position, sequence, and whether it wants logits
States = dict[tuple[tuple[int, ...], bool], Any]  # saved KV, by tokens and by flash attention


class LlamaCpp:
    """llama.cpp in a bare greedy loop, with prefix caching.

    The sequences of a batch share the cells of their prefix in one KV cache.
    """

    family = "llama.cpp"
    caches = True

    def __init__(
        self, model: Any, kind: str, flash: bool, tokenizer: Any, threads: int, states: States
    ) -> None:
        self.name = f"llama.cpp, {kind}, flash attention {'on' if flash else 'off'}"
        self._model, self._tokenizer = model, tokenizer
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._settings = settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch = 0, BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_seq_max, settings.kv_unified = SEQUENCES, True
        settings.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._context: Any = None
        self._states, self._flash = states, flash
        self._cached = 0

    def supports(self, workload: Workload) -> bool:
        return True

    def prepare(self, workload: Workload) -> None:
        self._cached, seen = workload.tokens_to_cache(self._tokenizer)
        uncached = (len(ids) - self._cached + workload.new_tokens for ids in self._ids(workload))
        memory = self._empty_kv_cache(cells=len(seen) + sum(uncached))
        if not self._cached:
            return
        if (state := self._states.get(key := (tuple(seen), self._flash))) is None:
            self._decode([(token, position, 0, False) for position, token in enumerate(seen)])
            state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, 0))()
            llama.llama_state_seq_get_data(self._context, state, len(state), 0)
            self._states[key] = state
        elif not llama.llama_state_seq_set_data(self._context, state, len(state), 0):
            raise PeerError("llama.cpp failed to restore its saved KV state")
        llama.llama_memory_seq_rm(memory, 0, self._cached, -1)
        for sequence in range(1, len(workload.prompts)):
            llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)

    def run(self, workload: Workload) -> Run:
        prompts = self._ids(workload)
        first = logits = self._decode(
            [
                (prompt[position], position, sequence, position == len(prompt) - 1)
                for sequence, prompt in enumerate(prompts)
                for position in range(self._cached, len(prompt))
            ]
        )
        first_at = time.perf_counter()
        for step in range(workload.new_tokens - 1):
            pairs = enumerate(zip(logits, prompts, strict=True))
            logits = self._decode(
                [(int(x.argmax()), len(p) + step, n, True) for n, (x, p) in pairs]
            )
        self._tokenizer.decode([int(logits[0].argmax())])
        return Run(first_at, torch.from_numpy(first[0]), self._cached / len(prompts[0]))

    def all_logits(self, ids: list[int]) -> torch.Tensor:
        """Return the logits of every position: `[tokens, vocab]`."""
        self._empty_kv_cache(cells=len(ids))
        rows = [(token, position, 0, True) for position, token in enumerate(ids)]
        return torch.from_numpy(np.stack(self._decode(rows)))

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)

    def _ids(self, workload: Workload) -> Any:
        return self._tokenizer(list(workload.prompts)).input_ids

    def _empty_kv_cache(self, cells: int) -> Any:
        """Return an empty KV cache with room for `cells` tokens."""
        if cells > self._settings.n_ctx:
            llama.llama_free(self._context)
            self._settings.n_ctx = cells + 512
            self._context = llama.llama_init_from_model(self._model, self._settings)
            if not self._context:
                raise PeerError(f"{self.name} failed to create a context for {cells:,} tokens")
            self._decode([(0, 0, 0, True)])  # a context's first forward pass allocates memory
        memory = llama.llama_get_memory(self._context)
        llama.llama_memory_clear(memory, True)
        return memory

    def _decode(self, rows: Sequence[Row]) -> list[Any]:
        """Run `rows` through the model, and return the logits of those that ask for them."""
        batch, logits = self._batch, []
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            batch.n_tokens = len(part)
            for n, row in enumerate(part):
                batch.token[n], batch.pos[n], batch.seq_id[n][0], batch.logits[n] = row
                batch.n_seq_id[n] = 1
            if status := llama.llama_decode(self._context, batch):
                raise PeerError(f"{self.name} failed to decode, with status {status}")
            for n in (n for n, row in enumerate(part) if row[3]):
                pointer = llama.llama_get_logits_ith(self._context, n)
                logits.append(np.ctypeslib.as_array(pointer, (self._vocab_size,)).copy())
        return logits


@contextmanager
def llama_peers(model: Any, tokenizer: Any, threads: int) -> Iterator[list[LlamaCpp]]:
    """Yield llama.cpp with flash attention on and off.

    `model` is a GGUF file's path, or a model that is converted to both float16 and bfloat16.
    """
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama.llama_backend_init()
    states: States = {}
    with ExitStack() as stack:
        folder, peers = Path(stack.enter_context(TemporaryDirectory(prefix="kvboost-"))), []
        for kind in ("the same file",) if isinstance(model, Path) else ("float16", "bfloat16"):
            if not isinstance(path := model, Path):
                write_gguf(model, getattr(torch, kind), path := folder / f"{kind}.gguf")
            settings = llama.llama_model_default_params()
            if not (loaded := llama.llama_model_load_from_file(bytes(path), settings)):
                raise PeerError(f"llama.cpp cannot load {path}")
            stack.callback(llama.llama_model_free, loaded)
            for flash in (True, False):
                peers.append(LlamaCpp(loaded, kind, flash, tokenizer, threads, states))
                stack.callback(peers[-1].close)
        yield peers
