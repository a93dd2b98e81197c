"""Generated tasks on source files, which were cached in another order."""

from collections.abc import Iterator
from itertools import count
from random import Random

from kvboost.bench.quality.cases import Case, Writer, gives

# A function's name, its parameters, its purpose, its right body, and one with a bug.
FUNCTIONS = (
    ("add", "a, b", "the sum of a and b", "a + b", "a - b"),
    ("largest", "values", "the largest of the values", "max(values)", "min(values)"),
    ("is_even", "n", "whether n is even", "n % 2 == 0", "n % 2 == 1"),
    ("area", "width, height", "the area of a rectangle", "width * height", "width + height"),
    ("first", "items", "the first of the items", "items[0]", "items[-1]"),
    ("shout", "text", "the text in upper case", "text.upper()", "text.lower()"),
    ("double", "x", "twice x", "x * 2", "x / 2"),
    ("is_empty", "items", "whether there are no items", "len(items) == 0", "len(items) > 0"),
    ("mean", "values", "the mean of the values", "sum(values) / len(values)", "sum(values)"),
    ("square", "x", "x squared", "x**2", "x**3"),
    ("negate", "x", "x with its sign flipped", "-x", "abs(x)"),
    ("ordered", "items", "the items, least first", "sorted(items)", "list(reversed(items))"),
)
MODULES = ("alpha", "bravo", "delta", "kappa", "omega", "sigma", "tango", "vega")
SUFFIXES = ("fast", "plain", "safe", "basic", "core", "simple")
FILES, CASES_PER_CORPUS = 4, 4


def completion(write: Writer, chance: Random) -> Iterator[Case]:
    """The next line calls a function whose module and name only one of the files gives."""
    for corpus in count():
        files, functions, _ = _project(chance, with_bug=False)
        for module, name, parameters, purpose in chance.sample(functions, CASES_PER_CORPUS):
            imports = "".join(f"import {each}\n" for each in sorted(files))
            main = (
                f"# main.py\n{imports}\n\ndef main({parameters}):\n"
                f"    # Call the function above that returns {purpose}.\n    return {module}."
            )
            prompt = "\n\n".join([*chance.sample(list(files.values()), FILES), main])
            seen = "\n\n".join(files.values())
            yield Case(f"code {corpus}", (seen,), prompt, gives([name]), 12)


def planted_bug(write: Writer, chance: Random) -> Iterator[Case]:
    header = "You review Python code."
    question = "One function does not do what its docstring says. Which, and in which file?"
    for corpus in count():
        files, functions, buggy = _project(chance, with_bug=True)
        seen, score = write(header, list(files.values())), gives([functions[buggy][0]], list(files))
        for _ in range(2):
            parts = [*chance.sample(list(files.values()), FILES), question]
            prompt = write(header, parts, "The bug is in the file `")
            yield Case(f"bug {corpus}", (seen,), prompt, score, 6, stop=("`", "\n"))


def _project(
    chance: Random, *, with_bug: bool
) -> tuple[dict[str, str], list[tuple[str, str, str, str]], int]:
    """Each module's source; each function's module, name, parameters and purpose; the buggy one."""
    modules = chance.sample(MODULES, FILES)
    files = {module: f"# {module}.py\n" for module in modules}
    buggy = chance.randrange(len(FUNCTIONS)) if with_bug else -1
    functions = []
    for number, function in enumerate(chance.sample(FUNCTIONS, len(FUNCTIONS))):
        stem, parameters, purpose, right, wrong = function
        module, name = modules[number % FILES], f"{stem}_{chance.choice(SUFFIXES)}"
        body = f'    """Return {purpose}."""\n    return {wrong if number == buggy else right}\n'
        files[module] += f"\ndef {name}({parameters}):\n{body}"
        functions.append((module, name, parameters, purpose))
    return files, functions, buggy
