"""Serves one peer engine to the benchmark, with a line of JSON for each request and each reply.

The first request names a script and the settings for the `Engine` class in it. An `Engine` has a
`version`, and a `generate(prompts, count)` that decodes `count` tokens greedily for each list of
token ids, and yields those of the first prompt as they come.
"""

import json
import os
import runpy
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any


def replies(requests: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    start = next(requests)
    engine = runpy.run_path(start["script"])["Engine"](**start["settings"])
    yield {"version": engine.version}
    for request in requests:
        stream = engine.generate(request["prompts"], request["count"])
        tokens = [next(stream)]
        first_at = time.perf_counter()
        tokens += stream
        yield {"tokens": tokens, "decoding_seconds": time.perf_counter() - first_at}


def main() -> None:
    with os.fdopen(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # what the engine prints must not pass for a reply
        try:
            for reply in replies(map(json.loads, sys.stdin)):
                print(json.dumps(reply), file=pipe, flush=True)
        except Exception as error:
            traceback.print_exc()
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=pipe, flush=True)


if __name__ == "__main__":
    main()
