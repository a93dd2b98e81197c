"""Decodes records on the compute device, so that only their bytes cross to it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import GROUPS, Codec, Floats
from kvboost.kernels.devices import transfer_stream, upload

if TYPE_CHECKING:
    from kvboost.kernels.gpu import TritonKernels


class DeviceCodec(Codec):
    def __init__(
        self,
        spec: KVCacheSpec,
        bits: int,
        frequencies: Floats,
        kernels: "TritonKernels",
        device: torch.device,
    ) -> None:
        super().__init__(spec, bits, frequencies)
        self._kernels, self._device, self._by_layer = kernels, device, frequencies[:, None]

    def decode(self, data: memoryview, tokens: int, position: int) -> Any:
        """A tensor, which is complete by the time that it is returned."""
        spec, device = self.spec, self._device
        size = spec.num_layers, 2, spec.kv_heads, tokens, spec.head_dim
        with transfer_stream(device, after_work=False):
            given = upload(np.frombuffer(data, np.uint8), device)
            if self.lossy:
                kv = torch.empty(size, dtype=spec.dtype, device=device)
                positions = np.arange(position, position + tokens, dtype=np.float32)
                halves = given.tensor_split([self.key_size(tokens)])
                angles = positions[:, None] * self._by_layer
                self._kernels.dequantize(halves, self.bits, GROUPS[self.bits], angles, kv)
            else:
                kv = given.view(spec.dtype).view(size)
            if kv.is_cuda:
                torch.cuda.current_stream(device).synchronize()
                kv.record_stream(torch.cuda.default_stream(device))
        return kv
