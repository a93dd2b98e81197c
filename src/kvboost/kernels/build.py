"""Reports whether the C kernels were built, and if not, why."""

import sys
from importlib import import_module
from pathlib import Path

EXTENSION = "kvboost.kernels._native"
FAILURE_FILE = Path(__file__).with_name("build_failure.txt")  # setup.py writes it


def native_status() -> str:
    """Return "built" with the variants that this processor runs, or the reason and the remedy.

    The text is one line with no full stop, and reads on from "the C kernels are".
    """
    try:
        return f"built ({', '.join(import_module(EXTENSION).variants())})"
    except ModuleNotFoundError:
        return f"not built: {_why_not_built()}"
    except ImportError as error:
        reason = " ".join(str(error).split())
        return f"not loadable: {reason}; reinstall KVBoost on this machine"


def _why_not_built() -> str:
    if FAILURE_FILE.exists():
        return FAILURE_FILE.read_text(encoding="utf-8")
    if sys.platform == "win32":
        return "they do not support Windows; WSL runs them"
    return "this copy of KVBoost was never compiled; install it with pip"
