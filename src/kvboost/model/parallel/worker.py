"""One rank's process. It does as it is told, until its connection closes."""

import signal
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from transformers.utils import logging

from kvboost.errors import ClosedError, KVBoostError, OptionError
from kvboost.model.factory import make_runner
from kvboost.model.loaders.fingerprint import fingerprint
from kvboost.model.loaders.pretrained import load_model
from kvboost.model.parallel.group import Line
from kvboost.model.parallel.shard import check_heads, shard
from kvboost.model.support import check_model
from kvboost.options import Options
from kvboost.step import Rows, RowsOutput

PATIENCE = timedelta(minutes=10)  # for the other ranks, which may be slower to load


class Rank:
    def __init__(self, number: int) -> None:
        self._number = number

    def load(self, name: str, options: Options, kind: str, meeting: str, threads: int) -> Any:
        ranks, first = options.tensor_parallel, self._number == 0
        device = torch.device(kind, self._number) if kind == "cuda" else torch.device(kind)
        torch.set_num_threads(threads)
        if kind == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
        distributed.init_process_group(backend, f"file://{meeting}", PATIENCE, ranks, self._number)
        model = load_model(name, options)
        check_model(model)
        kv_heads = check_heads(model.config.get_text_config(decoder=True), ranks)
        lasts = first and (options.disk_cache_dir or options.remote_cache)
        weights = fingerprint(model) if lasts else b""
        shard(model, self._number, ranks)
        with warnings.catch_warnings(record=True) as caught:
            self._runner = runner = make_runner(model, device, options, consume=True)
        if not runner.batches_sequences or runner.cache_spec.kv_heads * ranks != kv_heads:
            raise OptionError("tensor_parallel cannot serve this model: its plan splits no heads")
        told = (
            "config",
            "cache_spec",
            "context_length",
            "vocab_size",
            "cannot_move_reason",
            "scaling",
        )
        facts = {each: getattr(runner, each) for each in told}
        return facts, weights, model.generation_config, [str(each.message) for each in caught]

    def open_pool(self, slots: int) -> None:
        self._pool = self._runner.open_pool(slots * self._runner.cache_spec.bytes_per_token)

    def run(self, batch: Sequence[Rows]) -> list[RowsOutput]:
        outputs = self._runner.run(batch, self._pool)
        return [RowsOutput(None if self._number else x.logits, x.scores) for x in outputs]

    def frequencies(self, rope_length: int) -> Any:
        return self._runner.frequencies(rope_length)

    def pool(self, method: str, *arguments: Any) -> Any:
        return getattr(self._pool, method)(*arguments)

    def mover(self, rope_length: int, method: str, *arguments: Any) -> Any:
        device = self._pool.kv.device
        given = (x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments)
        result = getattr(self._runner.mover(self._pool, rope_length), method)(*given)
        return result if result is None else result.cpu()


def main(descriptor: int, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group of processes
    logging.disable_progress_bar()
    line, rank = Line(descriptor), Rank(number)
    while order := line.receive():
        try:
            line.send((getattr(rank, order[0])(*order[1]), None))
        except Exception as error:
            known = isinstance(error, KVBoostError)
            line.send((None, error if known else ClosedError(f"rank {number} failed: {error}")))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
