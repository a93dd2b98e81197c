"""Generated tasks: facts planted in prose, to be looked up, joined, or noticed as changed."""

from collections.abc import Iterator, Sequence
from itertools import count
from random import Random

from kvboost.bench import prose
from kvboost.bench.quality.cases import Case, Writer, gives

PEOPLE = ("Alice", "Bruno", "Clara", "David", "Elena", "Felix", "Grace", "Hugo", "Irene", "Jonas")
FIRMS = ("Falcon", "Maple", "Orion", "Granite", "Lotus", "Zephyr", "Cobalt", "Juniper")
CITIES = ("Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Madrid", "Sydney", "Toronto")
HEADER = "Answer the question from the notes."
NOTES, CASES_PER_CORPUS = 5, 4


def keys(write: Writer, chance: Random) -> Iterator[Case]:
    """Three of ten codes, each in another note."""
    for corpus in count():
        people = chance.sample(PEOPLE, 2 * NOTES)
        codes = dict(zip(people, _codes(chance, len(people)), strict=True))
        pairs = [people[n::NOTES] for n in range(NOTES)]
        notes = _notes(chance, [[_code_of(each, codes[each]) for each in pair] for pair in pairs])
        moved = _shuffled(chance, notes)
        for _ in range(CASES_PER_CORPUS):
            a, b, c = (chance.choice(pair) for pair in chance.sample(pairs, 3))
            question = f"Question: What are the door codes of {a}, {b} and {c}?"
            prompt = write(HEADER, [*moved, question], f"{a}:")
            score = gives([codes[a], codes[b], codes[c]], list(codes.values()))
            yield Case(f"keys {corpus}", (write(HEADER, notes),), prompt, score, 32, stop=())


def two_passages(write: Writer, chance: Random) -> Iterator[Case]:
    """One note gives a person's firm and another its city. They were never read together."""
    for corpus in count():
        people, firms, cities = (chance.sample(each, 3) for each in (PEOPLE, FIRMS, CITIES))
        jobs = [[f"{a} works for the company {b}."] for a, b in zip(people, firms, strict=True)]
        seats = [[f"The company {a} is based in {b}."] for a, b in zip(firms, cities, strict=True)]
        notes = _notes(chance, jobs + seats)
        seen = write(HEADER, notes[:3]), write(HEADER, notes[3:])
        moved = _shuffled(chance, notes)
        for person, city in zip(people, cities, strict=True):
            question = f"Question: Which company does {person} work for, and where is it based?"
            prompt = write(HEADER, [*moved, question], f"{person} works for")
            yield Case(f"two {corpus}", seen, prompt, gives([city], cities), 20)


def changed_header(write: Writer, chance: Random) -> Iterator[Case]:
    question, opening = "Question: What is today's ticket number?", "Today's ticket number is"
    for corpus in count():
        old, *values = _codes(chance, 1 + CASES_PER_CORPUS)
        parts = [*_notes(chance, [[]] * NOTES), question]
        seen, *prompts = (
            write(f"Today's ticket number is {value}. {HEADER}", parts, opening)
            for value in (old, *values)
        )
        for value, prompt in zip(values, prompts, strict=True):
            yield Case(f"header {corpus}", (seen,), prompt, gives([value]), 8, stale=old)


def changed_passage(write: Writer, chance: Random) -> Iterator[Case]:
    """The cached prompt asked the same question, so even its last rows knew the old value."""
    for corpus in count():
        people = chance.sample(PEOPLE, NOTES)
        codes = _codes(chance, NOTES + CASES_PER_CORPUS)
        notes = _notes(chance, [[_code_of(*pair)] for pair in zip(people, codes, strict=False)])
        asked = chance.randrange(NOTES - 1)
        question = f"Question: What is the door code of {people[asked]}?"
        seen = write(HEADER, [*notes, question], f"The door code of {people[asked]} is")
        for value in codes[NOTES:]:
            prompt = seen.replace(codes[asked], value)
            yield Case(f"passage {corpus}", (seen,), prompt, gives([value]), 8, stale=codes[asked])


def _code_of(person: str, code: str) -> str:
    return f"The door code of {person} is {code}."


def _codes(chance: Random, number: int) -> list[str]:
    return [str(code) for code in chance.sample(range(1000, 10_000), number)]


def _notes(chance: Random, facts: Sequence[Sequence[str]]) -> list[str]:
    """Each list of facts, among three sentences that have nothing to do with them."""
    filler = iter(chance.sample(prose.sentences(), 3 * len(facts)))
    return [" ".join(_shuffled(chance, [*own, *(next(filler) for _ in "abc")])) for own in facts]


def _shuffled(chance: Random, texts: Sequence[str]) -> list[str]:
    return chance.sample(texts, len(texts))
