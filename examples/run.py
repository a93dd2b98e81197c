"""Runs KVBoost's examples. Each prints its outputs, and its TTFT with and without the cache."""

import argparse
import io
import os
import sys
from importlib import import_module
from pathlib import Path

from kvboost import KVBoostError
from kvboost.cli.engines import load_engine
from kvboost.cli.files import read_text
from kvboost.cli.terminal import printable
from kvboost.extras import require_extra

EXAMPLES = {
    "chatbot": "many users share one long system prompt",
    "rag": "retrieved passages come back in other orders",
    "fewshot": "the same worked examples precede every input",
    "multiturn": "a conversation prefills only its newest turn",
    "code": "questions on a source file, before and after an edit",
}
SETTINGS = Path(__file__).with_name(".env")


def read_settings() -> None:
    """Load examples/.env into the environment, keeping variables that are already set."""
    if not SETTINGS.exists():
        return
    require_extra("examples", "examples/.env")
    from dotenv import dotenv_values

    for name, value in dotenv_values(stream=io.StringIO(read_text(SETTINGS))).items():
        if value:
            os.environ.setdefault(name, value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="list the examples and exit")
    parser.add_argument("--example", choices=EXAMPLES, help="example to run (default: all)")
    parser.add_argument(
        "--model", help="model to use (default: KVBOOST_MODEL, or SmolLM2-360M-Instruct)"
    )
    args = parser.parse_args()
    if args.list:
        print("\n".join(f"{name:10} {about}" for name, about in EXAMPLES.items()))
        return
    try:
        read_settings()
        model = (
            args.model or os.environ.get("KVBOOST_MODEL") or "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
        with load_engine(model, {}) as engine:
            for name in [args.example] if args.example else EXAMPLES:
                print(f"\n== {name}: {EXAMPLES[name]}")
                import_module(f"example_{name}").run(engine)
    except KVBoostError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
