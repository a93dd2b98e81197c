"""The model fingerprint: a hash of everything that shapes KV, but not of the name or path."""

import json
import sys
from contextlib import suppress
from hashlib import sha256
from typing import Any

import torch

from kvboost.kernels.pages import advise

PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which preserves the content of any kind of memory

# These settings do not affect KV, and differ between ways of saving and loading one model.
IGNORED_SETTINGS = {"architectures", "dtype", "transformers_version", "use_cache", "return_dict"}


def fingerprint(model: Any, *, page_out: bool = False) -> bytes:
    """Return the SHA-256 of a model's config, parameters and buffers.

    Settings at their defaults are left out, so that a setting that `transformers` adds later does
    not invalidate stored KV. With `page_out`, weights that are mapped from a file are paged out
    again once they are hashed.
    """
    defaults = {}
    with suppress(Exception):  # some configs cannot be made without arguments
        defaults = type(model.config)().to_dict()
    settings = {
        name: value
        for name, value in model.config.to_dict().items()
        if value != defaults.get(name)
        and name not in IGNORED_SETTINGS
        and not name.startswith(("_", "output_"))
        and not name.endswith("_token_id")
    }
    digest = sha256(
        json.dumps([model.config.model_type, settings], sort_keys=True, default=str).encode()
    )
    # Buffers are computed at load, and processors may differ in their last bit.
    buffers = {n: x.float().view(torch.int32) >> 8 for n, x in model.named_buffers()}
    for name, tensor in sorted((dict(model.named_parameters()) | buffers).items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        for part in data.split(1 << 26):
            digest.update(part.numpy().data)
            if page_out and sys.platform == "linux":
                advise(part.data_ptr(), part.nbytes, PAGE_OUT)
    return digest.digest()
