"""The checks of single options. Each returns the value to store, or raises `Must`."""

import json
import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from kvboost import checks
from kvboost.checks import Must

MAX_LOGPROBS = 20
REMOTE_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "s3")


def device(value: Any) -> str:
    if re.fullmatch(r"cpu|mps|cuda(:\d{1,3})?|mps:0", str(value)):
        return str(value)
    raise Must("cpu, mps, cuda or cuda:N")


def dtype(value: Any) -> Any:
    if value == "auto":
        return None
    return checks.one_of(["float32", "bfloat16", "float16"])(str(value).removeprefix("torch."))


def token(value: Any) -> str | bool:
    return value if isinstance(value, bool) else checks.text(value)


def kv_bits(value: Any) -> int:
    if type(value) is int and value in (16, 8, 4):
        return value
    raise Must("16, 8 or 4")


def folder(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(path, str) and path and "\0" not in path:
        return path
    raise Must("the path of a folder")


def subfolder(value: Any) -> str | None:
    return None if value == "" else folder(value)


def model(value: Any) -> str:
    with suppress(Must):
        return folder(value)
    raise Must("a model's name or path")


def file(value: Any) -> str:
    with suppress(Must):
        return folder(value)
    raise Must("the path of a file")


def remote_url(value: Any) -> str:
    with suppress(ValueError):
        url = urlsplit(checks.text(value))
        if url.scheme in REMOTE_SCHEMES and url.hostname and url.port != 0:
            return str(value)
    raise Must(f"a URL with a host or a bucket, and one of the schemes {', '.join(REMOTE_SCHEMES)}")


penalty = checks.number("from -2 to 2", lambda x: -2 <= x <= 2)


def logprob_count(value: Any) -> int | None:
    """Return how many top logprobs to report. True means 0: the chosen token's logprob only."""
    if isinstance(value, bool):
        return 0 if value else None
    return int(checks.integer(0, MAX_LOGPROBS)(value))


def logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    token_id, amount = checks.integer(0), checks.number("", lambda x: abs(x) <= 100)
    with suppress(Must, TypeError, ValueError, RecursionError):
        pairs = dict(json.loads(value) if isinstance(value, str) else value).items()
        return tuple((token_id(int(k) if isinstance(k, str) else k), amount(v)) for k, v in pairs)
    raise Must("a mapping from token ids to numbers from -100 to 100")
