"""Turns the fields of `Options` and `Generation` into flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

Model = Annotated[
    str,
    typer.Option(
        "--model", envvar="KVBOOST_MODEL", help="A name on the hub, a folder or a GGUF file."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Given = dict[str, Any]

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Command = Callable[..., None]


def with_flags(**groups: Any) -> Callable[[Command], Command]:
    """Each keyword names a parameter of the command, which gets the flags given of that class."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            for name, group in groups.items():
                flags = {each.name: values.pop(each.name) for each in fields(group)}
                values[name] = {flag: value for flag, value in flags.items() if value is not None}
            command(**values)

        own = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in own if parameter.name not in groups]
        parameters += [_flag(each) for group in groups.values() for each in fields(group)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _flag(option: Any) -> inspect.Parameter:
    """Its default is None, so that the option's variable or own default applies."""
    kind, text = option.metadata["kind"], option.metadata["help"]
    if option.default not in (None, ()) and kind is not bool:
        text += f"  [default: {option.default}]"
    name = option.name.replace("_", "-")
    names = f"--{name}/--no-{name}" if option.default is True else f"--{name}"
    flag = typer.Option(names, help=text, show_default=False)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, flag],
    )
