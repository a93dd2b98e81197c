"""Reads a file of passages with questions on them."""

from dataclasses import dataclass

from kvboost.errors import PromptError
from kvboost.text.prompt_files import records


@dataclass(frozen=True)
class Passage:
    text: str
    questions: list[tuple[str, str]]  # each with its answer


def parse_passages(text: str, name: str) -> list[Passage]:
    """JSON Lines of `{"passage": ..., "questions": [{"question": ..., "answer": ...}]}`."""
    passages = []
    for place, record in records(text, name):
        try:
            pairs = [(each["question"], each["answer"]) for each in record["questions"]]
            texts = [record["passage"], *(part for pair in pairs for part in pair)]
        except (KeyError, TypeError):
            texts = [None]
        if not all(isinstance(each, str) and each.strip() for each in texts):
            raise PromptError(
                f'{place}: expected a "passage", and "questions" that each have a '
                '"question" and an "answer", all as text'
            )
        passages.append(Passage(texts[0], pairs))
    if not any(passage.questions for passage in passages):
        raise PromptError(f"{name} holds no questions")
    return passages
