"""Text and tokens: prompts in, replies out."""

from kvboost.text.files import decode_text
from kvboost.text.prompts import Prompt, PromptEncoder
from kvboost.text.replies import ReplyText

__all__ = ["Prompt", "PromptEncoder", "ReplyText", "decode_text"]
