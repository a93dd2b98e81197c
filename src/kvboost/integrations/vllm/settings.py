"""The connector's options, and the hashes of the files that shape its KV."""

from collections.abc import Iterable, Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from kvboost import checks
from kvboost.errors import OptionError
from kvboost.model.loaders.source import stamp_of
from kvboost.options import GenerationMode, Options, RecomputeStrategy

OPTIONS = (
    *("max_cache_bytes", "max_chunks", "chunk_size", "chunk_strategy", "eviction", "kv_cache_bits"),
    *("max_host_bytes", "disk_cache_dir", "max_disk_bytes", "remote_cache", "remote_ttl"),
    *("recompute_strategy", "recompute_ratio", "recompute_overlap", "max_step_tokens"),
)
STRATEGIES = RecomputeStrategy.AUTO, RecomputeStrategy.NONE  # the others exit the model early
WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".gguf"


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

    vLLM lets a connector refuse no request. So a value that cannot be read gets exact reuse only,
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


class AdapterHashes:
    """Names LoRA adapters by their content, which vLLM itself names by an id."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, Path], tuple[object, bytes]] = {}

    def of(self, adapter_id: int, folder: Path) -> bytes | None:
        """Return the hash, or None if vLLM may have loaded other files than those now there."""
        try:
            weights = weight_files(folder)
            files = [folder / "adapter_config.json", *weights]
            stamps = [*map(stamp_of, files)]
            if (key := (adapter_id, folder)) not in self._known:
                self._known[key] = stamps, hash_files(files)
        except OSError:
            return None
        first_stamps, digest = self._known[key]
        return digest if weights and stamps == first_stamps else None
