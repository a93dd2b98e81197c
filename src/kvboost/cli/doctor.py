"""`kvboost doctor`: reports the installation, and checks a model."""

import platform
import warnings
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import typer

from kvboost.cli.engines import load_engine
from kvboost.cli.flags import FlagValues, Json, with_flags
from kvboost.cli.terminal import one_line, out, print_json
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
    options: FlagValues,
    model: Annotated[
        str | None,
        typer.Option(
            envvar="KVBOOST_MODEL",
            help="Model to load and check: a Hub id, a folder or a GGUF file.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what is installed and what a model supports.

    With --model, it also checks that prefix caching leaves the output unchanged, and exits with
    status 1 if that check fails.
    """
    resolved = Options.resolve(options)
    import torch

    from kvboost.kernels import kernels_for
    from kvboost.kernels.build import native_status
    from kvboost.kernels.devices import best_device

    device = best_device(resolved.device)
    kernels = kernels_for(device, resolved.dtype)
    report: dict[str, Any] = {"python": platform.python_version()}
    report |= {name: _version(name) for name in PACKAGES}
    report["torch"] = str(torch.__version__)  # which names the build, as in 2.11.0+cu130
    report |= {"device": str(device), "kernels": kernels.name, "threads": kernels.threads}
    report["c_kernels"] = native_status()
    if device.type == "cuda":
        capability = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        report["gpu"] = f"{torch.cuda.get_device_name(device)}, {capability}"
    if model:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "text cannot be moved")
            engine = load_engine(model, options | {"strict": False})
        with engine:
            report |= {"model": model} | vars(engine.support)
            report |= report.pop("operations")
            report["correct"] = engine.verify_correctness()
    if as_json:
        print_json(report)
    else:
        for name, value in report.items():
            shown = "not installed" if value is None else value
            shown = ("yes" if shown else "no") if isinstance(shown, bool) else shown
            out.print(one_line(f"{name.replace('_', ' '):16} {shown}"), soft_wrap=True)
    if report.get("correct") is False:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
