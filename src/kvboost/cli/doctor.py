"""`kvboost doctor`."""

import platform
import warnings
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import typer

from kvboost.cli.engines import load_engine
from kvboost.cli.flags import Given, Json, with_flags
from kvboost.cli.terminal import out, print_json, printable
from kvboost.options import Options

PACKAGES = (
    "kvboost-engine",
    "torch",
    "transformers",
    "peft",
    "gguf",
    "fastapi",
    "valkey",
    "obstore",
    "ray",
    "triton",
)


@with_flags(options=Options)
def doctor(
    options: Given,
    model: Annotated[
        str | None, typer.Option(envvar="KVBOOST_MODEL", help="Check this model too.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what is installed, and what a model supports. Exits with 1 if its check fails."""
    resolved = Options.resolve(options)
    from kvboost.kernels import kernels_for
    from kvboost.kernels.devices import best_device

    device = best_device(resolved.device)
    kernels = kernels_for(device, resolved.dtype)
    found: dict[str, Any] = {"python": platform.python_version()}
    found |= {name: _version(name) for name in PACKAGES}
    found |= {"device": str(device), "kernels": kernels.name, "threads": kernels.threads}
    if model:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "text cannot be moved")
            engine = load_engine(model, options | {"strict": False})
        with engine:
            found |= {"model": model} | vars(engine.support)
            found["correct"] = engine.verify_correctness()
    if as_json:
        print_json(found)
    else:
        for name, value in found.items():
            said = "not installed" if value is None else value
            said = ("yes" if said else "no") if isinstance(said, bool) else said
            out.print(printable(f"{name.replace('_', ' '):16} {said}"), soft_wrap=True)
    if found.get("correct") is False:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
