"""Loads the engine for a command."""

import atexit
import gc
import importlib
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from kvboost.errors import OptionError
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.api import KVBoost

from kvboost.cli.terminal import err

SHARED_WITH_QUANTIZED = "device", "max_cache_bytes", "token", "cache_dir", "local_files_only"


def reject_persistent_tiers(options: dict[str, Any]) -> None:
    """Reject disk and remote tiers, for a command that clears the cache or needs it empty."""
    resolved = Options.resolve(options)
    for name in ("disk_cache_dir", "remote_cache"):
        if getattr(resolved, name):
            raise OptionError(
                f"this command needs an empty cache: drop --{name.replace('_', '-')}, and unset "
                f"KVBOOST_{name.upper()}"
            )


def healing_by_default(options: dict[str, Any]) -> dict[str, Any]:
    """Turn healing on, unless a flag or the environment says otherwise."""
    return {"heal": Options.with_environment(options).get("heal", True)} | options


def load_engine(model: str, options: dict[str, Any], adapter: str | None = None) -> "KVBoost":
    """Load a model and, optionally, a LoRA adapter, whose path also serves as its name."""
    Options.resolve(options)  # a bad option is rejected before the slow import
    _import_api()
    from kvboost.api import KVBoost

    if not err.is_terminal:
        from transformers.utils import logging

        logging.disable_progress_bar()
    engine = KVBoost.from_pretrained(model, **options)
    if adapter:
        try:
            engine.load_adapter(adapter, adapter)
        except BaseException:
            engine.close()
            raise
    return engine


def load_quantized(
    model: str | None, options: dict[str, Any]
) -> AbstractContextManager["KVBoost | None"]:
    """Load the copy of a model that `--quantized` names, if any, for exact requests."""
    if not model:
        return nullcontext()
    from kvboost.api import KVBoost

    resolved = Options.resolve(options)
    shared = {name: getattr(resolved, name) for name in SHARED_WITH_QUANTIZED}
    # The variables that set options are the main model's.
    names = {f"KVBOOST_{option.name.upper()}" for option in fields(Options)} & os.environ.keys()
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        return KVBoost.from_pretrained(model, **shared)
    finally:
        os.environ.update(hidden)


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
