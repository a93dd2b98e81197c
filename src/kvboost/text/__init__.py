"""Text and tokens: prompts in, replies out."""

from kvboost.text.files import decode_text
from kvboost.text.prompts import Prompt, PromptEncoder
from kvboost.text.records import parse_prompts, records
from kvboost.text.replies import ReplyText
from kvboost.text.sentences import ends_sentence, spelling
from kvboost.text.tools import Call, CallReader

__all__ = [
    "Call",
    "CallReader",
    "Prompt",
    "PromptEncoder",
    "ReplyText",
    "decode_text",
    "ends_sentence",
    "parse_prompts",
    "records",
    "spelling",
]
