"""Checks for optional dependencies, with install instructions for missing ones."""

from importlib.util import find_spec

from kvboost.errors import KVBoostError, OptionError

MODULES = {  # import names, keyed by the extra in pyproject.toml that installs them
    "cluster": ("ray",),
    "embeddings": ("sentence_transformers",),
    "examples": ("dotenv",),
    "gguf": ("gguf", "accelerate"),
    "llama": ("llama_cpp", "gguf"),
    "lora": ("peft",),
    "plot": ("matplotlib",),
    "s3": ("obstore",),
    "server": ("fastapi", "prometheus_client", "uvicorn", "yaml"),
    "valkey": ("valkey",),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, MODULES[extra]))


def how_to_install(extra: str) -> str:
    return f"`pip install '.[{extra}]'` in the clone"


def require_extra(extra: str, feature: str, error: type[KVBoostError] = OptionError) -> None:
    """Raise `error` if an extra is not installed. `feature` names what needs it, like "--plot"."""
    if not has_extra(extra):
        raise error(f"{feature} needs {how_to_install(extra)}")
