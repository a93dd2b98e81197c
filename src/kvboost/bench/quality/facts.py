"""Generated tasks on facts planted in prose: retrieval, two-hop questions and changed values."""

from collections.abc import Iterator, Sequence
from itertools import count
from random import Random

from kvboost.bench import prose
from kvboost.bench.quality.cases import Case, PromptFormatter, value_scorer

PEOPLE = ("Alice", "Bruno", "Clara", "David", "Elena", "Felix", "Grace", "Hugo", "Irene", "Jonas")
FIRMS = ("Falcon", "Maple", "Orion", "Granite", "Lotus", "Zephyr", "Cobalt", "Juniper")
CITIES = ("Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Madrid", "Sydney", "Toronto")
HEADER = "Answer the question from the notes."
NOTES, CASES_PER_CORPUS = 5, 4


def keys(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield cases that ask for three of ten codes, each in a different note."""
    for corpus in count():
        people = rng.sample(PEOPLE, 2 * NOTES)
        codes = dict(zip(people, _codes(rng, len(people)), strict=True))
        pairs = [people[n::NOTES] for n in range(NOTES)]
        notes = _notes(
            rng, [[_code_sentence(name, codes[name]) for name in pair] for pair in pairs]
        )
        moved = _shuffled(rng, notes)
        for _ in range(CASES_PER_CORPUS):
            a, b, c = (rng.choice(pair) for pair in rng.sample(pairs, 3))
            question = f"Question: What are the door codes of {a}, {b} and {c}?"
            prompt = format_prompt(HEADER, [*moved, question], f"{a}:")
            score = value_scorer([codes[a], codes[b], codes[c]], list(codes.values()))
            yield Case(
                f"keys {corpus}", (format_prompt(HEADER, notes),), prompt, score, 32, stop=()
            )


def two_passages(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield two-hop cases: one note gives a person's company, and another gives its city.

    The two notes are cached in separate prompts, so their KV has no attention between them.
    """
    for corpus in count():
        people, firms, cities = (rng.sample(choices, 3) for choices in (PEOPLE, FIRMS, CITIES))
        jobs = [[f"{a} works for the company {b}."] for a, b in zip(people, firms, strict=True)]
        locations = [
            [f"The company {a} is based in {b}."] for a, b in zip(firms, cities, strict=True)
        ]
        notes = _notes(rng, jobs + locations)
        seen = format_prompt(HEADER, notes[:3]), format_prompt(HEADER, notes[3:])
        moved = _shuffled(rng, notes)
        for person, city in zip(people, cities, strict=True):
            question = f"Question: Which company does {person} work for, and where is it based?"
            prompt = format_prompt(HEADER, [*moved, question], f"{person} works for")
            yield Case(f"two {corpus}", seen, prompt, value_scorer([city], cities), 20)


def changed_header(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield cases that ask for a value in the header, which differs from the cached one."""
    question, opening = "Question: What is today's ticket number?", "Today's ticket number is"
    for corpus in count():
        old, *values = _codes(rng, 1 + CASES_PER_CORPUS)
        parts = [*_notes(rng, [[]] * NOTES), question]
        seen, *prompts = (
            format_prompt(f"Today's ticket number is {value}. {HEADER}", parts, opening)
            for value in (old, *values)
        )
        for value, prompt in zip(values, prompts, strict=True):
            yield Case(f"header {corpus}", (seen,), prompt, value_scorer([value]), 8, stale=old)


def changed_passage(format_prompt: PromptFormatter, rng: Random) -> Iterator[Case]:
    """Yield cases that ask for a value in a note, which differs from the cached one.

    The cached prompt has the same question, so even the KV of its last tokens saw the old value.
    """
    for corpus in count():
        people = rng.sample(PEOPLE, NOTES)
        codes = _codes(rng, NOTES + CASES_PER_CORPUS)
        notes = _notes(rng, [[_code_sentence(*pair)] for pair in zip(people, codes, strict=False)])
        target = rng.randrange(NOTES - 1)
        question = f"Question: What is the door code of {people[target]}?"
        seen = format_prompt(HEADER, [*notes, question], f"The door code of {people[target]} is")
        for value in codes[NOTES:]:
            prompt = seen.replace(codes[target], value)
            yield Case(
                f"passage {corpus}", (seen,), prompt, value_scorer([value]), 8, stale=codes[target]
            )


def _code_sentence(person: str, code: str) -> str:
    return f"The door code of {person} is {code}."


def _codes(rng: Random, number: int) -> list[str]:
    return [str(code) for code in rng.sample(range(1000, 10_000), number)]


def _notes(rng: Random, facts: Sequence[Sequence[str]]) -> list[str]:
    """Return a note for each list of facts, shuffled with three unrelated sentences."""
    filler = iter(rng.sample(prose.sentences(), 3 * len(facts)))
    return [
        " ".join(_shuffled(rng, [*note_facts, *(next(filler) for _ in "abc")]))
        for note_facts in facts
    ]


def _shuffled(rng: Random, texts: Sequence[str]) -> list[str]:
    return rng.sample(texts, len(texts))
