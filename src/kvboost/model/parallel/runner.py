"""A runner, a pool and a mover that pass everything on to the ranks, split by KV head."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.storage import HostKV
from kvboost.errors import OptionError
from kvboost.kernels import kernels_for
from kvboost.model.loaders.pretrained import Name, gguf_path, load_config
from kvboost.model.parallel.group import Group
from kvboost.model.parallel.shard import check_heads
from kvboost.model.runner.base import ModelRunner
from kvboost.model.runner.kv_mover import KVMover
from kvboost.options import Options
from kvboost.step import Rows, RowsOutput


class ShardedRunner(ModelRunner):
    def __init__(self, name: Name, device: torch.device, options: Options) -> None:
        ranks = options.tensor_parallel
        config = None if gguf_path(name, options) else load_config(name, options)[0]
        if not config or getattr(config, "quantization_config", None):
            raise OptionError("tensor_parallel cannot split a quantized checkpoint")
        check_heads(config.get_text_config(decoder=True), ranks)
        cards = torch.cuda.device_count() if device.type == "cuda" and not device.index else 0
        if device.type != "cpu" and ranks > cards:
            raise OptionError(f"tensor_parallel is {ranks}, so it needs cuda:0 to cuda:{ranks - 1}")
        self.device, self.kernels = device, kernels_for(device, options.dtype)
        self.name_or_path, self.linears, self._group = str(name), {}, Group(ranks)
        try:
            with TemporaryDirectory() as folder:
                where = device.type, f"{folder}/meeting", max(1, self.kernels.threads // ranks)
                first = self._group.all("load", str(name), options, *where)[0]
        except BaseException:
            self.close()
            raise
        facts, self.fingerprint, self.generation_config, warned = first
        vars(self).update(facts)
        self.cache_spec = KVCacheSpec(
            tuple(replace(x, kv_heads=x.kv_heads * ranks) for x in self.cache_spec.layers)
        )
        group = self._group
        self._frequencies = lru_cache(8)(
            lambda rope_length: group.all("frequencies", rope_length)[0]
        )
        for message in warned:
            warnings.warn(message, stacklevel=3)

    @property
    def is_alive(self) -> bool:
        return self._group.is_alive

    def close(self) -> None:
        self._group.close()

    def frequencies(self, rope_length: int = 0) -> NDArray[np.float32]:
        return self._frequencies(rope_length)  # type: ignore[no-any-return]

    def open_pool(
        self, budget: int, on_device: int | None = None, spill_dir: str | None = None
    ) -> KVPool:
        pool = _Pool(self.cache_spec, budget, self._group)
        self._group.all("open_pool", pool.num_slots)
        return pool

    def mover(self, pool: KVPool, rope_length: int) -> KVMover:
        return cast("KVMover", _Mover(self._group, rope_length))

    def compute(self, batch: Sequence[Rows], pool: KVPool) -> list[RowsOutput]:
        outputs = []
        for rows, own in zip(batch, zip(*self._group.all("run", batch), strict=True), strict=True):
            joined, scores = None, [each.scores for each in own if each.scores is not None]
            if scores:
                joined = torch.stack(scores).sum(0) if rows.early_exit else torch.cat(scores, 1)
            outputs.append(RowsOutput(own[0].logits, joined))
        return outputs


class _Pool(KVPool):
    """Only its books are here."""

    def __init__(self, spec: KVCacheSpec, budget: int, group: Group) -> None:
        super().__init__(spec, budget, torch.device("meta"))
        self._group = group

    def read(self, slots: Ints) -> HostKV:
        return np.concatenate(self._group.all("pool", "read", slots), 2)

    def write(self, slots: Ints, kv: Any) -> None:
        self._group.each("pool", [("write", slots, x) for x in np.split(kv, len(self._group), 2)])

    def key_norm(self, slots: Ints) -> float:
        return float(np.mean(self._group.all("pool", "key_norm", slots)))


class _Mover:
    def __init__(self, group: Group, rope_length: int) -> None:
        self._group, self._reach = group, rope_length

    def move(self, *arguments: Any) -> None:
        self._group.all("mover", self._reach, "move", *arguments)

    def sum_groups(self, *arguments: Any) -> Tensor:
        return torch.cat(self._group.all("mover", self._reach, "sum_groups", *arguments), 2)

    def shift_groups(self, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor) -> None:
        given = self._reach, "shift_groups", slots, positions, groups
        parts = shifts.tensor_split(len(self._group), 2)
        self._group.each("mover", [(*given, x.contiguous()) for x in parts])
