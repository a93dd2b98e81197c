"""How an option is declared, validated and read from the environment. `options` lists them all."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import field
from difflib import get_close_matches
from typing import Any, Self

from kvboost.checks import Check, checked
from kvboost.errors import OptionError


class DefaultInt(int):
    """A default that the engine may replace, unlike the same number when a user gives it."""


def option(default: Any, kind: type, check: Check, help: str, *, secret: bool = False) -> Any:
    """Declare an option as a dataclass field.

    `kind` is the type that a flag or environment variable is parsed as. The value of a `secret`
    option is left out of reprs and error messages.
    """
    metadata = {"kind": kind, "check": check, "help": help, "secret": secret}
    return field(default=default, metadata=metadata, repr=not secret)


def variable_of(name: str) -> str:
    """Return the environment variable that sets an option."""
    return f"KVBOOST_{name.upper()}"


def _validate(name: str, value: Any, declared: Any) -> Any:
    return checked(name, value, declared.metadata["check"], secret=declared.metadata["secret"])


class ValidatedOptions:
    """Base of the dataclasses made of `option` fields. A value of None selects the default."""

    __dataclass_fields__: Any

    def __post_init__(self) -> None:
        for name, declared in self.__dataclass_fields__.items():
            value = getattr(self, name)
            is_default = value is None or isinstance(value, DefaultInt)
            value = declared.default if is_default else _validate(name, value, declared)
            object.__setattr__(self, name, value)

    @classmethod
    def named(cls, values: Mapping[str, Any]) -> Self:
        """Build from a mapping, raising `OptionError` for an unknown name."""
        for name in values:
            if name not in cls.__dataclass_fields__:
                raise _unknown_option(name, cls.__dataclass_fields__)
        return cls(**values)

    @classmethod
    def with_environment(cls, explicit: Mapping[str, Any]) -> dict[str, Any]:
        """Return the explicit values, and those of `KVBOOST_*` variables for the other options."""
        values = dict(explicit)
        known = {variable_of(name): x for name, x in cls.__dataclass_fields__.items()}
        for variable, raw in os.environ.items():
            if declared := known.get(variable):
                if raw and values.get(declared.name) is None:
                    value = _parse_env_value(raw, declared.metadata["kind"])
                    values[declared.name] = _validate(variable, value, declared)
            elif variable.startswith("KVBOOST_") and get_close_matches(variable, known, 1, 0.92):
                raise _unknown_option(variable, known)
        return values

    @classmethod
    def pop_environment(cls) -> dict[str, str]:
        """Remove the variables that set these options from the environment, and return them."""
        variables = [variable_of(name) for name in cls.with_environment({})]
        return {variable: os.environ.pop(variable) for variable in variables}


def _parse_env_value(raw: str, kind: type) -> Any:
    """Parse a variable as `kind`. Unparsable text is returned as is, for the check to reject."""
    if kind is bool:
        return {"1": True, "true": True, "0": False, "false": False}.get(raw.lower(), raw)
    try:
        return kind(raw)
    except ValueError:
        return raw


def _unknown_option(name: str, known: Iterable[str]) -> OptionError:
    close = get_close_matches(name, known, 1, 0.75)
    advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
    return OptionError(f"unknown option {name!r}; {advice}")
