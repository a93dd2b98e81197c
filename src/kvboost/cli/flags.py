"""Shared flags, and the decorator that turns `Options` and `Generation` fields into flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[
    str,
    typer.Option(
        "--model",
        envvar="KVBOOST_MODEL",
        help="Model to use: a Hugging Face Hub id, a local folder, a GGUF file, or "
        "owner/repo:Q4_K_M for a repository's GGUF file of that type.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
PromptFile = Annotated[
    Path,
    typer.Argument(
        help="JSON Lines file of prompts, in the order in which they are sent. Each line is a "
        "string, or a request body with `prompt` or `messages`."
    ),
]
Quantized = Annotated[
    str | None,
    typer.Option(
        help="Quantized copy of the model, such as a Q4_K_M file. It is measured too, without KV "
        "reuse, to compare the loss from reuse with the loss from quantization."
    ),
]
Repeated = list[str] | None  # the values of a flag that may be given several times
FlagValues = dict[str, Any]  # the options set on the command line, by field name

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Command = Callable[..., None]


def with_flags(**groups: Any) -> Callable[[Command], Command]:
    """Add a flag to a command for each field of some option dataclasses.

    Each keyword maps a parameter of the command to a dataclass. That parameter receives a
    dictionary of the flags that the user set.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            for name, group in groups.items():
                flags = {option.name: values.pop(option.name) for option in fields(group)}
                values[name] = {flag: value for flag, value in flags.items() if value is not None}
            command(**values)

        declared = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared if parameter.name not in groups]
        parameters += [_flag(option) for group in groups.values() for option in fields(group)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(option: Any) -> inspect.Parameter:
    """Build an option's flag. It defaults to None, so the variable or the field default applies."""
    kind, text = option.metadata["kind"], option.metadata["help"]
    if option.default not in (None, ()) and kind is not bool:
        text += f"  [default: {option.default}]"
    name = option.name.replace("_", "-")
    can_be_turned_off = kind is bool and (option.default is not False or option.name == "heal")
    names = f"--{name}/--no-{name}" if can_be_turned_off else f"--{name}"
    flag = typer.Option(names, help=text, show_default=False)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, flag],
    )
