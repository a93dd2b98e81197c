"""The engine that a command runs on."""

from typing import TYPE_CHECKING, Any

from kvboost.errors import OptionError
from kvboost.options import Options

if TYPE_CHECKING:
    from kvboost.api import KVBoost

from kvboost.cli.terminal import err


def refuse_lasting_tiers(options: dict[str, Any]) -> None:
    """For a command that empties the cache, or times it from empty."""
    resolved = Options.resolve(options)
    for name in ("disk_cache_dir", "remote_cache"):
        if getattr(resolved, name):
            raise OptionError(
                f"this command needs an empty cache: drop --{name.replace('_', '-')}, and unset "
                f"KVBOOST_{name.upper()}"
            )


def load_engine(model: str, options: dict[str, Any], adapter: str | None = None) -> "KVBoost":
    """An adapter's path becomes its name too."""
    Options.resolve(options)  # a bad option is refused before the slow import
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
