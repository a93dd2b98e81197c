"""KVBoost's exception types. Those caused by bad input are also `ValueError`s."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class KVBoostError(Exception):
    """Base class of every error that KVBoost raises on purpose."""


class OptionError(KVBoostError, ValueError):
    """An option or argument is unknown, or its value is out of range."""


class PromptError(KVBoostError, ValueError):
    """A prompt is empty or malformed."""


class UnsupportedError(PromptError):
    """A request depends on something that is not implemented, such as an image."""


class _TooLong:
    """Token counts on an error, from which the server builds each protocol's usual message."""

    tokens: int | None = None  # that the prompt has at least
    limit: int | None = None

    def counted(self, tokens: int, limit: int) -> Self:
        self.tokens, self.limit = tokens, limit
        return self


class ContextLengthError(PromptError, _TooLong):
    """A prompt is longer than the model's context."""


class BudgetError(KVBoostError, ValueError, _TooLong):
    """A request could not fit in `max_cache_bytes` even with the cache emptied."""


class ModelError(KVBoostError, ValueError):
    """A model cannot be found, or cannot be served correctly."""


class StorageError(KVBoostError, ValueError):
    """A cache folder cannot be used."""


class ClosedError(KVBoostError, RuntimeError):
    """The engine was used after `close`."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Re-raise any other error from model loading as a `ModelError` that starts with `what`.

    The Hub, the file formats and the configs each raise their own exception types.
    """
    try:
        yield
    except KVBoostError:
        raise
    except Exception as error:
        # The first line says what is wrong, unless it ends in a colon.
        reason = re.sub(r":\n\s*", ": ", str(error).strip()).partition("\n")[0]
        if isinstance(error, KeyError):
            reason = f"{reason} is missing or unknown"
        raise ModelError(f"{what}: {reason or type(error).__name__}") from error
