"""Fill-in-the-middle prompts, for tokenizers that have the control tokens for them."""

from dataclasses import dataclass
from typing import Any

from kvboost.chat.control_tokens import Escaper, control_tokens
from kvboost.chat.formats import deepseek_marker, fill
from kvboost.errors import UnsupportedError

# Each layout is the model's control tokens, with the places of the text before and after the gap.
LAYOUTS = (
    ("<|fim_prefix|>", "BEFORE", "<|fim_suffix|>", "AFTER", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "BEFORE", "<fim_suffix>", "AFTER", "<fim_middle>"),  # StarCoder, Granite
    (
        deepseek_marker("<|fim_begin|>"),
        "BEFORE",
        deepseek_marker("<|fim_hole|>"),
        "AFTER",
        deepseek_marker("<|fim_end|>"),
    ),
    ("▁<PRE>", "BEFORE", "▁<SUF>", "AFTER", "▁<MID>"),  # Code Llama
    ("[SUFFIX]", "AFTER", "[PREFIX]", "BEFORE"),  # Codestral
)
# A model ends the middle with one of these, which need not be its end-of-sequence token.
_ENDINGS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "▁<EOT>",
)


@dataclass(frozen=True)
class Infill:
    """A prompt for the text between `before` and `after`."""

    before: str
    after: str


class InfillTemplate:
    def __init__(self, tokenizer: Any, *, escapes: bool) -> None:
        added = tokenizer.get_added_vocab()
        known = (layout for layout in LAYOUTS if all(token in added for token in layout[::2]))
        if not (layout := next(known, None)):
            raise UnsupportedError("suffix is not supported: the model has no tokens for infilling")
        markup = [*layout[::2], *_ENDINGS]
        self.end_tokens = frozenset(added[token] for token in markup if token in added)
        self._layout = "".join(layout)
        self._escape = Escaper(control_tokens(tokenizer, markup.__contains__) if escapes else ())

    def render(self, infill: Infill) -> str:
        before, after = self._escape([infill.before, infill.after])
        return fill(self._layout, BEFORE=before, AFTER=after)
