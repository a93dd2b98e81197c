"""The engine's side of tensor parallelism: a runner, a pool and a mover that call the workers."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.cache.spec import HostKV, KVCacheSpec
from kvboost.errors import OptionError
from kvboost.kernels import kernels_for
from kvboost.model.loaders.checkpoint import Name
from kvboost.model.loaders.gguf_paths import gguf_path
from kvboost.model.loaders.pretrained import load_config
from kvboost.model.parallel.group import WorkerGroup
from kvboost.model.parallel.shard import check_heads
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.kv_mover import KVMover
from kvboost.options import Options
from kvboost.step import Rows, RowsOutput


class ShardedRunner(ModelRunner):
    """A runner that sends each step to one worker per rank, and combines their outputs."""

    def __init__(self, name: Name, device: torch.device, options: Options) -> None:
        world_size = options.tensor_parallel
        config = None if gguf_path(name, options) else load_config(name, options)
        if not config or getattr(config, "quantization_config", None):
            raise OptionError(
                f"tensor_parallel cannot shard {name}, which is quantized; use a 16-bit checkpoint"
            )
        check_heads(config.get_text_config(decoder=True), world_size)
        num_gpus = torch.cuda.device_count() if device.type == "cuda" and not device.index else 0
        if device.type != "cpu" and world_size > num_gpus:
            raise OptionError(
                f"tensor_parallel is {world_size}, so it needs cuda:0 to cuda:{world_size - 1}"
            )
        self.device, self.kernels = device, kernels_for(device, options.dtype)
        self.name_or_path, self.linears, self._group = str(name), {}, WorkerGroup(world_size)
        try:
            with TemporaryDirectory() as folder:
                threads = max(1, self.kernels.threads // world_size)
                placement = device.type, f"{folder}/rendezvous", threads
                loaded = self._group.broadcast("load", str(name), options, *placement)[0]
        except BaseException:
            self.close()
            raise
        attributes, self.fingerprint, self.generation_config, load_warnings = loaded
        vars(self).update(attributes)
        self.cache_spec = self.cache_spec.for_all_ranks(world_size)
        self.released_kv = self.released_kv and self.released_kv.for_all_ranks(world_size)
        group = self._group  # a reference to `self` would keep the workers alive in a cycle
        self._frequencies = lru_cache(8)(
            lambda rope_length: group.broadcast("frequencies", rope_length)[0]
        )
        for message in load_warnings:
            warnings.warn(message, stacklevel=3)

    @property
    def is_alive(self) -> bool:
        return self._group.is_alive

    def close(self) -> None:
        self._group.close()

    def frequencies(self, rope_length: int = 0) -> list[NDArray[np.float32]]:
        return self._frequencies(rope_length)  # type: ignore[no-any-return]

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> KVPool:
        pool = _ShardedPool(self.cache_spec, budget, self._group)
        self._group.broadcast("open_pool", pool.num_slots)
        return pool

    def movers(self, pool: KVPool, rope_length: int) -> list[KVMover]:
        return [cast("KVMover", _ShardedMover(self._group, rope_length))]

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        outputs, outputs_by_rank = [], self._group.broadcast("run", batch)
        for rows, shards in zip(batch, zip(*outputs_by_rank, strict=True), strict=True):
            joined, scores = None, [shard.scores for shard in shards if shard.scores is not None]
            if scores:  # an early exit reports sums over heads, and attention reports each head
                joined = torch.stack(scores).sum(0) if rows.early_exit else torch.cat(scores, 1)
            outputs.append(RowsOutput(shards[0].logits, joined))
        return outputs


class _ShardedPool(KVPool):
    """A pool whose tensors are in the workers, sharded by KV head. Here it has only a shape."""

    def __init__(self, spec: KVCacheSpec, budget: int, group: WorkerGroup) -> None:
        super().__init__(spec, budget, torch.device("meta"))
        self._group = group

    def read(self, slots: Ints) -> HostKV:
        return np.concatenate(self._group.broadcast("pool", "read", slots), 2)

    def write(self, slots: Ints, kv: Any) -> None:
        shards = np.split(kv, len(self._group), 2)
        self._group.scatter("pool", [("write", slots, shard) for shard in shards])

    def key_norm(self, slots: Ints) -> float:
        return float(np.mean(self._group.broadcast("pool", "key_norm", slots)))


class _ShardedMover:
    """A `KVMover` that has each worker edit the KV of its own heads."""

    def __init__(self, group: WorkerGroup, rope_length: int) -> None:
        self._group, self._rope_length = group, rope_length

    def move(self, *arguments: Any) -> None:
        self._group.broadcast("mover", self._rope_length, "move", *arguments)

    def sum_groups(self, *arguments: Any) -> Tensor:
        shards = self._group.broadcast("mover", self._rope_length, "sum_groups", *arguments)
        return torch.cat(shards, 2)

    def shift_groups(self, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor) -> None:
        arguments = self._rope_length, "shift_groups", slots, positions, groups
        shards = shifts.tensor_split(len(self._group), 2)
        self._group.scatter("mover", [(*arguments, x.contiguous()) for x in shards])
