"""Parses a file of passages with questions about them."""

from dataclasses import dataclass

from kvboost.errors import PromptError
from kvboost.text.prompt_files import records


@dataclass(frozen=True)
class Passage:
    text: str
    questions: list[tuple[str, str]]  # (question, answer) pairs


def parse_passages(text: str, name: str) -> list[Passage]:
    """Parse the JSON Lines in `text`. Errors refer to the file as `name`.

    Each record is `{"passage": ..., "questions": [{"question": ..., "answer": ...}]}`.
    """
    passages = []
    for place, record in records(text, name):
        try:
            pairs = [(item["question"], item["answer"]) for item in record["questions"]]
            texts = [record["passage"], *(part for pair in pairs for part in pair)]
        except (KeyError, TypeError):
            texts = [None]
        if not all(isinstance(field, str) and field.strip() for field in texts):
            raise PromptError(
                f'{place}: expected a "passage", and "questions" that each have a '
                '"question" and an "answer", all as text'
            )
        passages.append(Passage(texts[0], pairs))
    if not any(passage.questions for passage in passages):
        raise PromptError(f"{name} holds no questions")
    return passages
