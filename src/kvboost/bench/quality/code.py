"""Generated tasks on source files that were cached in a different order."""

from collections.abc import Iterator
from itertools import count
from random import Random

from kvboost.bench.quality.cases import Case, PromptFormatter, value_scorer

# A function's name, its parameters, its purpose, its correct body, and a body with a bug.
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


def completion(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield cases that complete a call to a function that only one of the files defines."""
    for corpus in count():
        files, functions, _ = _project(rng, with_bug=False)
        for module, name, parameters, purpose in rng.sample(functions, CASES_PER_CORPUS):
            imports = "".join(f"import {imported}\n" for imported in sorted(files))
            main = (
                f"# main.py\n{imports}\n\ndef main({parameters}):\n"
                f"    # Call the function above that returns {purpose}.\n    return {module}."
            )
            prompt = "\n\n".join([*rng.sample(list(files.values()), FILES), main])
            seen = "\n\n".join(files.values())
            yield Case(f"code {corpus}", (seen,), prompt, value_scorer([name]), 12)


def planted_bug(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield cases that ask which file has the function with a bug."""
    header = "You review Python code."
    question = "One function does not do what its docstring says. Which, and in which file?"
    for corpus in count():
        files, functions, buggy = _project(rng, with_bug=True)
        seen = format_prompt(header, list(files.values()))
        score = value_scorer([functions[buggy][0]], list(files))
        for _ in range(2):
            parts = [*rng.sample(list(files.values()), FILES), question]
            prompt = format_prompt(header, parts, "The bug is in the file `")
            yield Case(f"bug {corpus}", (seen,), prompt, score, 6, stop=("`", "\n"))


def _project(
    rng: Random, *, with_bug: bool
) -> tuple[dict[str, str], list[tuple[str, str, str, str]], int]:
    """Generate a project of `FILES` modules.

    Return the source of each module; the module, name, parameters and purpose of each function; and
    the index of the function with the bug, or -1.
    """
    modules = rng.sample(MODULES, FILES)
    files = {module: f"# {module}.py\n" for module in modules}
    buggy = rng.randrange(len(FUNCTIONS)) if with_bug else -1
    functions = []
    for number, function in enumerate(rng.sample(FUNCTIONS, len(FUNCTIONS))):
        stem, parameters, purpose, right, wrong = function
        module, name = modules[number % FILES], f"{stem}_{rng.choice(SUFFIXES)}"
        body = f'    """Return {purpose}."""\n    return {wrong if number == buggy else right}\n'
        files[module] += f"\ndef {name}({parameters}):\n{body}"
        functions.append((module, name, parameters, purpose))
    return files, functions, buggy
