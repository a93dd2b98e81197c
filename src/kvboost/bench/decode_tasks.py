"""Prompts for the decoding benchmarks, from easy to hard for speculative decoding."""

import inspect
import string
import textwrap
from typing import Any

from kvboost.bench import prose

TASKS = "quote", "edit", "explain", "story"


def task_prompt(task: str, tokenizer: Any, tokens: int) -> list[int]:
    """Return the token ids of a prompt for `task`, padded with passages to about `tokens`.

    For some tasks the prompt ends with the start of the response, to keep the model on the task.
    """
    passages = prose.passages(tokenizer, max(1, -(-tokens // prose.PASSAGE_TOKENS)))
    code = textwrap.dedent(inspect.getsource(string.Template.safe_substitute))
    words = " ".join(passages[0].split()[:6])
    instruction, response_start = {
        "quote": ("Repeat the first passage word for word.", words),
        "edit": (f"Rename `mo` to `found` in this code:\n```python\n{code}```", "```python\n"),
        "explain": ("Explain these passages to a beginner, at length.", ""),
        "story": ("Now write a long story about a lighthouse keeper.", ""),
    }[task]
    max_padding = max(
        prose.PASSAGE_TOKENS * (task == "quote"), tokens - len(tokenizer.encode(instruction)) - 32
    )
    ids = tokenizer.encode("\n\n".join(passages), add_special_tokens=False, verbose=False)
    text = f"{tokenizer.decode(ids[:max_padding])}\n\n{instruction}"
    if not tokenizer.chat_template:
        return list(tokenizer.encode(f"{text}\n{response_start}"))
    chat = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text + response_start, add_special_tokens=False))
