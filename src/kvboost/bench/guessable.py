"""Requests whose replies are more or less easy to guess."""

import inspect
import string
import textwrap
from typing import Any

from kvboost.bench import prose


def request_for(task: str, tokenizer: Any, tokens: int) -> list[int]:
    """Passages fill it up to about so many tokens. The reply is begun, to set it on its way."""
    passages = prose.passages(tokenizer, max(1, -(-tokens // prose.PASSAGE_TOKENS)))
    code = textwrap.dedent(inspect.getsource(string.Template.safe_substitute))
    words = " ".join(passages[0].split()[:6])
    asked, begun = {
        "quote": ("Repeat the first passage word for word.", words),
        "edit": (f"Rename `mo` to `found` in this code:\n```python\n{code}```", "```python\n"),
        "explain": ("Explain these passages to a beginner, at length.", ""),
        "story": ("Now write a long story about a lighthouse keeper.", ""),
    }[task]
    room = max(prose.PASSAGE_TOKENS * (task == "quote"), tokens - len(tokenizer.encode(asked)) - 32)
    ids = tokenizer.encode("\n\n".join(passages), add_special_tokens=False, verbose=False)[:room]
    text = f"{tokenizer.decode(ids)}\n\n{asked}"
    if not tokenizer.chat_template:
        return list(tokenizer.encode(f"{text}\n{begun}"))
    chat = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text + begun, add_special_tokens=False))
