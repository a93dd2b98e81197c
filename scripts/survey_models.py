"""Tries every causal architecture of the installed `transformers`, and rewrites docs/models.md.

Run `python -m scripts.survey_models` from the project's root. Given names, it tries only those and
writes nothing. It fails if an accepted model gives a wrong result, or under 90% get exact reuse.
"""

import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvboost import KVBoost, ModelError
from kvboost.api import client_of
from scripts.small_models import small_model
from tests.families import check_family
from tests.models import byte_tokenizer, text

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MOVED, EXACT, REFUSED, NOT_BUILT, WRONG = ORDER = (
    "moved",
    "exact only",
    "refused",
    "could not be built small",
    "WRONG",
)
REAL_WEIGHTS = ("llama", "gpt2")  # tests/model/test_families.py runs these with real weights


def verdict(family: str) -> tuple[str, str]:
    """Return the level of reuse that an architecture gets, and the reason that it gets no more."""
    try:
        model = small_model(family)
        model(torch.tensor([text(0, 8)]))
    except Exception:
        return NOT_BUILT, ""
    try:
        engine = KVBoost(
            model, byte_tokenizer(), strict=False, dtype="float32", max_cache_bytes="200MB"
        )
    except ModelError as error:
        return REFUSED, str(error).replace(f" {family} ", " ")
    try:
        check_family(model, engine)
        check_family(model, KVBoost(model, byte_tokenizer(), strict=False, max_cache_bytes="200MB"))
    except Exception as error:
        if sys.argv[1:]:
            raise
        return WRONG, f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
    runner = client_of(engine).runner
    suffix = ", by snapshots" if runner.needs_snapshots else ""
    return (EXACT + suffix, runner.cannot_move_reason) if runner.cannot_move_reason else (MOVED, "")


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    families_by_outcome = defaultdict(list)
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        families_by_outcome[outcome := verdict(family)].append(family)
        print(family, *outcome, sep=" | ", flush=True)
    counts = {
        x: sum(len(v) for k, v in families_by_outcome.items() if k[0].startswith(x)) for x in ORDER
    }
    built, reused = sum(counts.values()) - counts[NOT_BUILT], counts[MOVED] + counts[EXACT]
    summary = (
        f"With `transformers` {transformers.__version__}, {built} of {sum(counts.values())} "
        f"architectures could be built small. {reused} of those ({reused / max(1, built):.0%}) get "
        f"exact reuse, and {counts[MOVED]} moved text too. Bold ones also ran with real weights."
    )
    print(summary)
    if sys.argv[1:]:
        return
    if counts[WRONG] or reused < 0.9 * built:
        sys.exit(1)
    lines = [summary, "", "| reuse | why not more | `model_type` |", "|---|---|---|"]
    for outcome in sorted(
        families_by_outcome, key=lambda k: (ORDER.index(k[0].partition(",")[0]), k)
    ):
        names = (f"**{x}**" if x in REAL_WEIGHTS else x for x in families_by_outcome[outcome])
        lines.append(f"| {outcome[0]} | {outcome[1]} | {', '.join(names)} |")
    table = "\n".join(["<!-- survey -->", *lines, "<!-- end -->"])
    PAGE.write_text(re.sub(r"(?s)<!-- survey -->.*<!-- end -->", lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
