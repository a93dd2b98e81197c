"""Questions on a source file. An edit at its top ends the exact prefix, and the rest is moved."""

import inspect
from queue import Queue

from compare import ask

from kvboost import KVBoost


def run(engine: KVBoost) -> None:
    source = inspect.getsource(Queue.put) + "\n" + inspect.getsource(Queue.get)
    edited = "    # TODO: log how long each call waits\n" + source

    for code, question in (
        (source, "Which exception does put raise if no slot is free?"),
        (source, "Which exception does get raise if no item is available?"),
        (edited, "Which exception is raised if timeout is negative?"),
    ):
        content = f"```python\n{code}```\nAnswer in one sentence. {question}"
        ask(engine, [{"role": "user", "content": content}], question)
