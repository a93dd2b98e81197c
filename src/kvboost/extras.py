"""The optional packages, and how to get one that is missing."""

from importlib.util import find_spec

from kvboost.errors import KVBoostError, OptionError

MODULES = {  # by the extra of pyproject.toml that installs them
    "cluster": ("ray",),
    "examples": ("dotenv",),
    "gguf": ("gguf", "accelerate"),
    "llama": ("llama_cpp", "gguf"),
    "lora": ("peft",),
    "plot": ("matplotlib",),
    "s3": ("obstore",),
    "server": ("fastapi", "prometheus_client", "uvicorn"),
    "valkey": ("valkey",),
}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, MODULES[extra]))


def how_to_install(extra: str) -> str:
    return f"`pip install '.[{extra}]'` in the clone"


def require_extra(extra: str, user: str, error: type[KVBoostError] = OptionError) -> None:
    """`user` is what needs it, such as "--plot"."""
    if not has_extra(extra):
        raise error(f"{user} needs {how_to_install(extra)}")
