"""`--config`: a YAML file of a command's flags, as vLLM has."""

from pathlib import Path
from typing import Annotated

import typer

from kvboost.checks import shown
from kvboost.cli.files import read_text
from kvboost.errors import OptionError
from kvboost.options import Options

MAX_CONFIG_CHARACTERS = 1 << 20


def _use_as_defaults(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the defaults, below flags and environment variables."""
    if not path:
        return
    import yaml

    if len(text := read_text(path)) > MAX_CONFIG_CHARACTERS:
        raise OptionError(f"{path} is longer than {MAX_CONFIG_CHARACTERS:,} characters")
    try:
        # Every value stays text, as on a command line, so that a key such as 0123 is not a number.
        values = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:  # its message may quote a key
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        raise OptionError(f"{path}{where} is not valid YAML") from None
    if not isinstance(values, dict):
        raise OptionError(f"{path} must map flags to values, as in `max-model-len: 4096`")
    flags, defaults = {flag.name: flag for flag in context.command.params}, {}
    for given, value in values.items():
        if (name := given.replace("-", "_")) == "config" or not (flag := flags.get(name)):
            raise OptionError(f"{path} has {shown(given)}, which is not a flag of this command")
        items = value if isinstance(value, list) and flag.multiple else [value]
        if not all(isinstance(item, str) and item for item in items):
            kind = "a value or a list of them" if flag.multiple else "one value"
            raise OptionError(f"{path}: {given} takes {kind}")
        # Click ranks a flag's own variable. Those of the engine's options are read later.
        if name not in Options.with_environment({}):
            defaults[name] = items if flag.multiple else value
    context.default_map = defaults


Config = Annotated[
    Path | None,
    typer.Option(
        help="YAML file of flags, such as `max-model-len: 4096`. Flags and environment variables "
        "take precedence.",
        callback=_use_as_defaults,
        is_eager=True,
    ),
]
