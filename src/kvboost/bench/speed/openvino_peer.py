"""The settings at which OpenVINO GenAI is benchmarked, and the export of a model for it."""

import hashlib
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from kvboost.bench.speed.engines import PeerError
from kvboost.bench.speed.worker import SCRIPTS, WorkerSpec, last_line, peer_environment

FAMILY = "OpenVINO"
# The KV cache's type, and the most tokens in one forward pass.
SETTINGS = (("u8", 256), ("u8", 4096), ("f16", 4096))
# The exporter turns its telemetry off in CI. It has no other switch that holds for one process.
ENVIRONMENT = {"CI": "true", "HF_HUB_OFFLINE": "1"}


def nearest_format(bits_per_weight: float) -> str:
    """Return the OpenVINO weight format closest to a file with this many bits per weight."""
    return "int4" if bits_per_weight < 7 else "int8" if bits_per_weight < 12 else "fp16"


def openvino_specs(python: Path, folder: Path, threads: int, cache_tokens: int) -> list[WorkerSpec]:
    """Return a spec for each setting, on the model that `export` wrote to `folder`."""
    common = {"folder": str(folder), "threads": threads, "cache_tokens": cache_tokens}
    return [
        WorkerSpec(
            FAMILY,
            f"{folder.name.rpartition('-')[2]}, {kv_type} KV, {batch_tokens} tokens a pass",
            python,
            SCRIPTS / "openvino_engine.py",
            common | {"kv_type": kv_type, "batch_tokens": batch_tokens},
            ENVIRONMENT,
        )
        for kv_type, batch_tokens in SETTINGS
    ]


def export(python: Path, name: str, checkpoint: Path, weight_format: str, exports: Path) -> Path:
    """Return the folder under `exports` with the model in OpenVINO's format, exporting it once."""
    files = sorted(x for x in checkpoint.iterdir() if x.suffix in (".json", ".safetensors", ".bin"))
    identity = [(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in files]
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    label = re.sub(r"[^\w.-]", "_", Path(name).name)
    if (folder := exports / f"{label}-{digest}-{weight_format}").is_dir():
        return folder
    command = [str(python), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    command += ["--model", str(checkpoint), "--task", "text-generation-with-past"]
    command += ["--weight-format", weight_format]
    if weight_format == "int4":  # these are its defaults, but some models' presets need a data set
        command += ["--ratio", "1", "--group-size", "128", "--group-size-fallback", "adjust"]
    try:
        exports.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=exports) as scratch:  # an interrupted export leaves nothing
            done = subprocess.run(
                [*command, output := Path(scratch, "model")],
                env=peer_environment(ENVIRONMENT),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            if done.returncode:
                raise PeerError(f"the export failed: {last_line(done.stdout)}")
            output.rename(folder)
    except OSError as error:
        raise PeerError(f"the export failed: {error}") from None
    return folder
