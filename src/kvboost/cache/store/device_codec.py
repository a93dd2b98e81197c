"""Decodes records on the compute device, so that only their encoded bytes are transferred."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import GROUP_SIZES, Codec, Floats
from kvboost.kernels.devices import transfer_stream, upload

if TYPE_CHECKING:
    from kvboost.kernels.gpu import TritonKernels


class DeviceCodec(Codec):
    """A codec that decodes into device memory, with the Triton kernels. Its spec is uniform."""

    def __init__(
        self,
        spec: KVCacheSpec,
        bits: int,
        frequencies: Sequence[Floats],
        kernels: "TritonKernels",
        device: torch.device,
    ) -> None:
        super().__init__(spec, bits, frequencies)
        self._kernels, self._device = kernels, device

    def decode(self, data: memoryview, tokens: int, position: int) -> Any:
        """Return the KV as a tensor on the device, once the work that fills it has finished."""
        spec, device = self.spec, self._device
        shape = spec.host_shape(tokens)
        with transfer_stream(device, after_work=False):
            encoded = upload(np.frombuffer(data, np.uint8), device)
            if self.lossy:
                kv = torch.empty(shape, dtype=spec.dtype, device=device)
                positions = np.arange(position, position + tokens, dtype=np.float32)
                keys_and_values = encoded.tensor_split([self.key_size(tokens)])
                angles = positions[:, None] * self.frequencies[0][:, None]
                self._kernels.dequantize(
                    keys_and_values, self.bits, GROUP_SIZES[self.bits], angles, kv
                )
            else:
                kv = encoded.view(spec.dtype).view(shape)
            if kv.is_cuda:
                torch.cuda.current_stream(device).synchronize()
                kv.record_stream(torch.cuda.default_stream(device))
        return kv
