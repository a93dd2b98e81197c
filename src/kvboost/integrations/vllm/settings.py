"""The connector's options, and the hashes of the files that shape its KV."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

from kvboost import checks
from kvboost.errors import OptionError
from kvboost.model.loaders.source import Stamp, stamp_of
from kvboost.options import GenerationMode, Options, RecomputeStrategy

OPTIONS = (
    *("max_cache_bytes", "max_chunks", "chunk_size", "chunk_strategy", "eviction", "kv_cache_bits"),
    *("max_host_bytes", "disk_cache_dir", "max_disk_bytes", "remote_cache", "remote_ttl"),
    *("recompute_strategy", "recompute_ratio", "recompute_overlap", "max_step_tokens"),
)
# The others score with the first layer alone, and vLLM's model can only be run whole.
STRATEGIES = RecomputeStrategy.AUTO, RecomputeStrategy.NONE
WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".gguf"

log = logging.getLogger("kvboost")


def read_settings(extra_config: Mapping[str, Any]) -> tuple[Options, GenerationMode]:
    """Return the options in `kv_connector_extra_config`, and the mode of requests that set none."""
    given = dict(extra_config)
    mode = given.pop("mode", GenerationMode.CHUNK_KV_REUSE)
    if unknown := sorted(given.keys() - {*OPTIONS}):
        raise OptionError(
            f"KVBoostConnector has no option {unknown[0]!r}; its options are mode, "
            + ", ".join(OPTIONS)
        )
    values = {name: x for name, x in Options.with_environment(given).items() if name in OPTIONS}
    options = Options.named(values | {"speculation": "off"})
    if options.recompute_strategy not in STRATEGIES:
        raise OptionError(
            f"in vLLM, recompute_strategy must be auto or none, not {options.recompute_strategy}"
        )
    return options, checks.checked("mode", mode, checks.one_of(GenerationMode))


def mode_of(transfer_params: object, default: GenerationMode) -> GenerationMode:
    """Return the mode in a request's `kv_transfer_params`.

    A connector cannot reject a request. So a value that cannot be read gets exact reuse only,
    which may be what it was meant to ask for.
    """
    if not isinstance(transfer_params, dict) or "kvboost" not in transfer_params:
        return default
    params = transfer_params["kvboost"]
    mode = params.get("mode") if isinstance(params, dict) else None
    return next((known for known in GenerationMode if known == mode), GenerationMode.PREFIX_CACHE)


def weight_files(folder: Path) -> list[Path]:
    files = [folder] if folder.is_file() else sorted(folder.glob("*"))
    return [file for file in files if file.suffix in WEIGHT_SUFFIXES]


def hash_files(files: Iterable[Path]) -> bytes:
    digest = sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return digest.digest()


class _KnownAdapter(NamedTuple):
    path: str  # as the request gives it
    files: list[Path]
    stamps: list[Stamp]
    digest: bytes


class AdapterHashes:
    """Names LoRA adapters by their content, which vLLM itself names by an id.

    The connector cannot see when vLLM reads an adapter's files. So an adapter that is replaced is
    no longer cached. If its files were written since start-up, or vLLM may swap its weights under
    running requests, it gets a random name, which no other process can hit.
    """

    def __init__(self, find_folder: Callable[[str], str] = str, may_swap: bool = False) -> None:
        self._find_folder, self._may_swap, self._started_ns = find_folder, may_swap, time.time_ns()
        self._known: dict[int, _KnownAdapter | None] = {}

    def of(self, adapter_id: int, path: str, is_reloaded: bool = False) -> bytes | None:
        """Return an adapter's hash, or None if its weights are not known."""
        is_new = adapter_id not in self._known
        known = self._known.setdefault(adapter_id, None)
        if not is_new and not known:
            return None
        try:
            known = self._known[adapter_id] = known or self._read(path)
            if is_reloaded or known.path != path or known.stamps != [*map(stamp_of, known.files)]:
                raise ValueError("it was replaced")
        except Exception as error:  # the Hub's client has many kinds
            log.warning("requests with the adapter %a are not cached: %a", path, error)
            self._known[adapter_id] = None
            return None
        return known.digest

    def _read(self, path: str) -> _KnownAdapter:
        folder = Path(self._find_folder(path))
        if not (weights := weight_files(folder)):
            raise ValueError("it has no weights")
        files = [folder / "adapter_config.json", *weights]
        stamps, digest = [*map(stamp_of, files)], hash_files(files)
        if self._may_swap or any(file.stat().st_ctime_ns >= self._started_ns for file in files):
            digest = os.urandom(len(digest))
        return _KnownAdapter(path, files, stamps, digest)
