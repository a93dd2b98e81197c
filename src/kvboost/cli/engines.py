"""Loads the engine for a command."""

import atexit
import gc
import importlib
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from kvboost.cli.terminal import err
from kvboost.errors import OptionError
from kvboost.option_fields import variable_of
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.api import KVBoost

SHARED_WITH_QUANTIZED = "device", "max_cache_bytes", "token", "cache_dir", "local_files_only"


def reject_persistent_tiers(options: dict[str, Any]) -> None:
    """Reject disk and remote tiers, for a command that clears the cache or needs it empty."""
    resolved = Options.resolve(options)
    for name in ("disk_cache_dir", "remote_cache"):
        if getattr(resolved, name):
            raise OptionError(
                f"this command needs an empty cache: drop --{name.replace('_', '-')}, and unset "
                f"{variable_of(name)}"
            )


def healing_by_default(options: dict[str, Any]) -> dict[str, Any]:
    """Turn healing on, unless a flag or the environment says otherwise."""
    return {"heal": Options.with_environment(options).get("heal", True)} | options


def load_engine(model: str, options: dict[str, Any], adapter: str | None = None) -> "KVBoost":
    """Load a model and, optionally, a LoRA adapter, whose path also serves as its name."""
    _prepare_to_load(options)
    from kvboost.api import KVBoost

    engine = KVBoost.from_pretrained(model, **options)
    if adapter:
        try:
            engine.load_adapter(adapter, adapter)
        except BaseException:
            engine.close()
            raise
    return engine


def load_for_training(model: str, options: dict[str, Any]) -> tuple["KVBoost", Any]:
    """Return an engine and its `transformers` model, whose weights `load_engine` would free."""
    resolved = _prepare_to_load(options)
    from kvboost.api import KVBoost
    from kvboost.kernels.devices import best_device
    from kvboost.model import load_recorded

    on_device: dict[str, Any] = options | {"device": best_device(resolved.device)}
    loaded, tokenizer = load_recorded(model, resolved)
    return KVBoost(loaded, tokenizer, **on_device), loaded


def load_quantized(
    model: str | None, options: dict[str, Any]
) -> AbstractContextManager["KVBoost | None"]:
    """Load the copy of a model that `--quantized` names, if any, for exact requests."""
    if not model:
        return nullcontext()
    from kvboost.api import KVBoost

    resolved = Options.resolve(options)
    shared = {name: getattr(resolved, name) for name in SHARED_WITH_QUANTIZED}
    hidden = Options.pop_environment()  # they are meant for the main model
    try:
        return KVBoost.from_pretrained(model, **shared)
    finally:
        os.environ.update(hidden)


def _prepare_to_load(options: dict[str, Any]) -> Options:
    """Validate the options before the slow imports, and keep progress bars out of logs."""
    resolved = Options.resolve(options)
    _import_api()
    if not err.is_terminal:
        from transformers.utils import logging

        logging.disable_progress_bar()
    return resolved


def _import_api() -> None:
    """Import torch and `transformers`, and exempt their objects from garbage collection.

    They live as long as the process, and scanning them again and again costs about a second.
    """
    if "kvboost.api" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module("kvboost.api")
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton's bindings report them as leaks
        finally:
            gc.enable()
