"""The errors that KVBoost raises on purpose. Those caused by input are also `ValueError`s."""


class KVBoostError(Exception):
    """The base of them all."""


class OptionError(KVBoostError, ValueError):
    """An option or argument is unknown, or its value is out of range."""


class PromptError(KVBoostError, ValueError):
    """A prompt is empty or malformed."""


class ContextLengthError(PromptError):
    """A prompt is longer than the model's context."""


class BudgetError(KVBoostError, ValueError):
    """A request could not fit in `max_cache_bytes` even with the cache emptied."""


class ModelError(KVBoostError, ValueError):
    """A model cannot be found, or cannot be served correctly."""


class StorageError(KVBoostError, ValueError):
    """A cache folder cannot be used."""


class ClosedError(KVBoostError, RuntimeError):
    """The engine was used after `close`."""
