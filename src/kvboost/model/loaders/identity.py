"""A model's fingerprints, remembered between starts if KVBoost loaded the model from files."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from kvboost.model.layers.weights import QuantizedModule
from kvboost.model.loaders import startup_cache
from kvboost.model.loaders.fingerprint import fingerprint, sampled_fingerprint
from kvboost.model.loaders.release_fingerprint import GGUF_MIXTURES, release_fingerprint
from kvboost.model.loaders.source import source_of, stamp_of
from kvboost.options import Options


class ModelIdentity:
    """The fingerprint of a model, and the one that KVBoost 0.1.0 gave the same checkpoint.

    It must be built before the model's weights are consumed, and keeps no reference to them.
    """

    def __init__(self, model: Any, options: Options) -> None:
        self._dtype = None if options.weight_budget else getattr(torch, options.dtype or "", None)
        self._config, self._source = model.config, source_of(model)
        self._key = self._startup_key(model, options)
        self._known: dict[bytes, bytes | None] = {}
        self.is_quantized = bool(_quantized_modules(model))
        compute = partial(_hash_weights, model, page_out=bool(options.weight_budget))
        self.weights = cast(bytes, self._remembered(b"weights", compute))

    def released_weights(self, compute: bool) -> bytes | None:
        """Return the release's fingerprint, or None if that is unknown.

        Finding it may take as long as the release took to load the model, so it needs `compute`.
        """
        source = self._source
        is_gguf = source and not source.path.is_dir()
        was_converted = is_gguf and self._config.model_type in GGUF_MIXTURES.values()
        if not self.is_quantized and not was_converted:
            return self.weights
        if not source or source.has_changed:
            return None
        find = partial(release_fingerprint, source.path, self._config, self._dtype)
        return self._remembered(b"0.1.0", find if compute else None)

    def _remembered(self, kind: bytes, compute: Callable[[], bytes | None] | None) -> bytes | None:
        key = sha256(kind + self._key).digest() if self._key else None
        if kind in self._known:
            return self._known[kind]
        if (value := key and startup_cache.recall(key)) is None and compute:
            value = self._known[kind] = compute()
            if key and value is not None and self._source and not self._source.has_changed:
                startup_cache.remember(key, value)
        return value

    def _startup_key(self, model: Any, options: Options) -> bytes | None:
        """Return a hash of the model's files and of all that turns them into these weights."""
        source = self._source
        if source and source.stamps_detect_changes and not source.has_changed:
            with suppress(OSError, TypeError):  # the code is not in files
                code = Path(inspect.getfile(type(model))), *Path(__file__).parent.glob("*.py")
                versions = torch.__version__, transformers.__version__
                choices = self._dtype, options.variant, options.use_safetensors
                facts = source.stamps, choices, sorted(map(stamp_of, code)), versions
                return sha256(ascii(facts).encode() + sampled_fingerprint(model)).digest()
        return None


def _hash_weights(model: Any, page_out: bool) -> bytes:
    """Return the fingerprint, with a decoded row of each quantized matrix to tell formats apart."""
    weights, modules = fingerprint(model, page_out=page_out), _quantized_modules(model)
    digest = sha256(weights)
    for module in modules:
        digest.update(module.quantized(slice(0, 1)).dequantize().detach().numpy().tobytes())
    return digest.digest() if modules else weights


def _quantized_modules(model: Any) -> list[QuantizedModule]:
    return [module for module in model.modules() if isinstance(module, QuantizedModule)]
