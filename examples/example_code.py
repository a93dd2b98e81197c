"""Questions about a source file, before and after an edit.

An edit at the top ends the exact prefix. The rest of the file is still reused, as moved text.
"""

import inspect
import statistics

from compare import ask

from kvboost import KVBoost


def run(engine: KVBoost) -> None:
    source = "\n".join(map(inspect.getsource, (statistics.median, statistics.mode)))
    edited = "# TODO: accept weights\n" + source

    for code, question in (
        (source, "Which function returns the most common data point?"),
        (source, "Which exception does median raise for empty data?"),
        (edited, "Which function returns the middle value?"),
    ):
        content = f"```python\n{code}```\nAnswer in one sentence. {question}"
        ask(engine, [{"role": "user", "content": content}], question)
