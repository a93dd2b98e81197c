"""A tensor-parallel worker process, which serves the engine's calls until its channel closes."""

import signal
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from transformers.utils import logging

from kvboost.cache.pool import KVPool
from kvboost.errors import ClosedError, KVBoostError, OptionError
from kvboost.model.factory import make_runner
from kvboost.model.loaders.identity import ModelIdentity
from kvboost.model.loaders.pretrained import load_model
from kvboost.model.loaders.source import load_recorded
from kvboost.model.parallel.group import Channel
from kvboost.model.parallel.shard import check_heads, shard
from kvboost.model.support import check_model
from kvboost.options import Options
from kvboost.step import Rows, RowsOutput

COLLECTIVE_TIMEOUT = timedelta(minutes=10)  # long, because other ranks may be slower to load
RUNNER_ATTRIBUTES = (  # which `ShardedRunner` copies from rank 0
    "config",
    "cache_spec",
    "context_length",
    "vocab_size",
    "cannot_move_reason",
    "scaling",
    "released_kv",
)


class Worker:
    """One rank's shard of the model and of the KV pool. `WorkerGroup` calls its methods."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def load(
        self, name: str, options: Options, device_type: str, rendezvous: str, threads: int
    ) -> Any:
        """Join the process group through the file `rendezvous`, and load this rank's shard.

        Return the runner's attributes, the model fingerprint, the generation config and any
        warnings. Only rank 0 computes the fingerprint, and only for a persistent tier.
        """
        world_size = options.tensor_parallel
        device = torch.device(f"cuda:{self._rank}" if device_type == "cuda" else device_type)
        torch.set_num_threads(threads)
        if device_type == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, f"file://{rendezvous}", COLLECTIVE_TIMEOUT, world_size, self._rank
        )
        needs_fingerprint = self._rank == 0 and (options.disk_cache_dir or options.remote_cache)
        model = load_recorded(name, options)[0] if needs_fingerprint else load_model(name, options)
        check_model(model)
        kv_heads = check_heads(model.config.get_text_config(decoder=True), world_size)
        model_fingerprint = ModelIdentity(model, options).weights if needs_fingerprint else b""
        shard(model, self._rank, world_size)
        with warnings.catch_warnings(record=True) as caught:
            self._runner = runner = make_runner(model, device, options, consume=True)
        was_fallback = runner.released_kv and runner.released_kv.was_fallback
        if not runner.cache_spec.is_uniform or was_fallback:
            raise OptionError(
                "tensor_parallel cannot serve a model with recurrent layers, latent attention or "
                "heads of several sizes; leave it out"
            )
        if not runner.batches_sequences or runner.cache_spec.kv_heads * world_size != kv_heads:
            raise OptionError(
                "tensor_parallel cannot serve this model, whose plan does not shard attention; "
                "leave it out"
            )
        attributes = {key: getattr(runner, key) for key in RUNNER_ATTRIBUTES}
        messages = [str(warning.message) for warning in caught]
        return attributes, model_fingerprint, model.generation_config, messages

    def open_pool(self, slots: int) -> None:
        spec = self._runner.cache_spec  # in a plain pool, since the main process maps no slots
        self._pool = KVPool(spec, slots * spec.bytes_per_token, self._runner.device)
        # All ranks must run the same passes, so none of them may decide anything by its own clock.
        self._runner.warm_up(self._pool, uses_graphs=False, measures=False)

    def run(self, batch: Sequence[Rows]) -> list[RowsOutput]:
        """Run a forward pass. All ranks have the same logits, so only rank 0 returns them."""
        outputs = self._runner.run(batch, self._pool)
        return [RowsOutput(None if self._rank else _own(x.logits), _own(x.scores)) for x in outputs]

    def frequencies(self, rope_length: int) -> Any:
        return self._runner.frequencies(rope_length)

    def pool(self, method: str, *arguments: Any) -> Any:
        """Call a method of this rank's `KVPool`."""
        return getattr(self._pool, method)(*arguments)

    def mover(self, rope_length: int, method: str, *arguments: Any) -> Any:
        """Call a method of this rank's `KVMover`. Tensors arrive and return on the CPU."""
        device = self._pool.kv.device
        on_device = (x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments)
        result = getattr(self._runner.movers(self._pool, rope_length)[0], method)(*on_device)
        return result if result is None else result.cpu()


def _own(view: torch.Tensor | None) -> torch.Tensor | None:
    """Copy a view to the host. Pickling the view itself would send the whole batch's tensor."""
    return None if view is None else view.to("cpu", copy=True)


def main(descriptor: int, rank: int) -> None:
    # Ctrl-C reaches the whole process group, and the engine's process handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable_progress_bar()
    channel, worker = Channel(descriptor), Worker(rank)
    while call := channel.receive():
        method, arguments = call
        try:
            channel.send((getattr(worker, method)(*arguments), None))
        except KVBoostError as error:
            channel.send((None, error))
        except Exception as error:
            channel.send((None, ClosedError(f"rank {rank} failed: {error}")))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
