"""Validators for single values. Each returns the value to use, or raises `Must`."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import StrEnum
from itertools import accumulate
from numbers import Integral, Real
from typing import Any

from kvboost.errors import OptionError

Check = Callable[[Any], Any]
MAX_JSON_DEPTH = 64

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


class Must(Exception):
    """Raised by a validator. Its message completes the sentence "<name> must be ..."."""


def checked(name: str, value: Any, check: Check, *, secret: bool = False) -> Any:
    """Run `check` on a value, raising an `OptionError` that names it if it is invalid.

    The message includes the value unless it is `secret`.
    """
    try:
        return check(value)
    except Must as must:
        actual = "" if secret else f", not {shown(value)}"
        raise OptionError(f"{name} must be {must}{actual}") from None


def shown(value: Any) -> str:
    """Return a repr of the value that is short enough for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print thousands of digits
        return "a huge number"


def integer(least: int, most: int | None = None) -> Check:
    """Return a validator for integers from `least` to `most`, inclusive."""

    def check(value: Any) -> int:
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        if is_whole and value >= least and (most is None or value <= most):
            return int(value)
        limits = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise Must(f"a whole number {limits}")

    return check


def number(limits: str, holds: Callable[[float], bool]) -> Check:
    """Return a validator for finite numbers that satisfy `holds`, which `limits` describes."""

    def check(value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_number and abs(value) < 1e300 and holds(value):
            return float(value)
        raise Must(f"a number {limits}")

    return check


fraction = number("from 0 to 1", lambda x: 0 <= x <= 1)
seconds = number("of seconds, above 0 and up to 1e9", lambda x: 0 < x <= 1e9)


def one_of(choices: Iterable[str]) -> Check:
    """Return a validator for a set of choices. Given a `StrEnum`, it returns the enum member."""

    def check(value: Any) -> str | StrEnum:
        for choice in choices:
            if isinstance(value, str) and value == choice:
                return choice
        raise Must("one of " + ", ".join(choices))

    return check


def flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise Must("True or False")


def text(value: Any) -> str:
    if isinstance(value, str):
        return value
    raise Must("a string")


def texts(value: Any) -> tuple[str, ...]:
    """Validate a non-empty string or a list of them, and return a tuple."""
    values = [value] if isinstance(value, str) else value
    if isinstance(values, list | tuple) and all(isinstance(v, str) and v for v in values):
        return tuple(values)
    raise Must("a non-empty string or a list of them")


def json_object(value: Any) -> str:
    """Validate a JSON object given as a dictionary or as text, and return it as text."""
    with suppress(TypeError, ValueError, RecursionError):
        parsed = json.loads(value) if isinstance(value, str) else value
        serialized = json.dumps(parsed, allow_nan=False)
        if isinstance(parsed, dict) and not nests_too_deeply(serialized.encode()):
            return serialized
    raise Must(f"a JSON object that nests at most {MAX_JSON_DEPTH} deep")


def nests_too_deeply(data: bytes) -> bool:
    """Return whether UTF-8 JSON exceeds the nesting limit, without parsing it."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = re.sub(rb"[^][{}]+", b"", b"".join(unescaped.split(b'"')[::2]))
    return any(n > MAX_JSON_DEPTH for n in accumulate(1 if b in b"[{" else -1 for b in brackets))


def size(value: Any) -> int:
    """Parse a byte count, given as a number or as text such as "500MB" or "4GiB"."""
    if isinstance(value, str | Real) and not isinstance(value, bool):
        match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([a-z]*)\s*", str(value).lower())
        if match and match[2] in _UNITS and 1 <= float(match[1]) * _UNITS[match[2]] < math.inf:
            return int(float(match[1]) * _UNITS[match[2]])
    raise Must('a positive number of bytes, or a size such as "500MB" or "4GiB"')
