"""Decodes records on the compute device, so that only their encoded bytes are transferred."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvboost.cache.spec import KVCacheSpec
from kvboost.cache.store.codec import GROUP_SIZES, Codec, Floats
from kvboost.kernels.devices import transfer_stream, upload, wait_for
from kvboost.kernels.gpu.dequantize import dequantize_kv


class DeviceCodec(Codec):
    """A codec that decodes into device memory, with the Triton kernels. Its spec is uniform."""

    def __init__(
        self,
        spec: KVCacheSpec,
        bits: int,
        frequencies: Sequence[Floats],
        device: torch.device,
    ) -> None:
        super().__init__(spec, bits, frequencies)
        self._device = device
        if self.lossy and device.type == "cuda":  # compile now, and not while a request waits
            zeros = np.zeros(spec.host_shape(1), spec.numpy_dtype)
            self.decode(memoryview(self.encode(zeros, 0)), 1, 0)

    def decode(self, data: memoryview, tokens: int, position: int) -> Any:
        """Return the KV as a tensor on the device, once the work that fills it has finished."""
        spec, device = self.spec, self._device
        shape = spec.host_shape(tokens)
        with transfer_stream(device, after_work=False):
            # A record of the host tier is pinned already, and is not copied on the host.
            host = np.require(np.frombuffer(data, np.uint8), requirements="W")
            encoded = upload(torch.from_numpy(host), device)
            if self.lossy:
                kv = torch.empty(shape, dtype=spec.dtype, device=device)
                positions = np.arange(position, position + tokens, dtype=np.float32)
                keys_and_values = encoded.tensor_split([self.key_size(tokens)])
                angles = positions[:, None] * self.frequencies[0][:, None]
                dequantize_kv(keys_and_values, self.bits, GROUP_SIZES[self.bits], angles, kv)
            else:
                kv = encoded.view(spec.dtype).view(shape)
            if kv.is_cuda:
                wait_for(device)
                kv.record_stream(torch.cuda.default_stream(device))
        return kv
