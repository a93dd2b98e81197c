"""Parses files of passages and of questions about them."""

from dataclasses import dataclass
from typing import Any

from kvboost.errors import PromptError
from kvboost.text.prompt_files import records


@dataclass(frozen=True)
class Passage:
    text: str
    questions: list[tuple[str, str]]  # (question, answer) pairs


@dataclass(frozen=True)
class MultiHopQuestion:
    passages: tuple[str, ...]
    question: str
    answers: tuple[str, ...]  # any of which is right


def parse_multi_hop(text: str, name: str) -> list[MultiHopQuestion]:
    """Parse JSON Lines of `{"passages": [...], "question": ..., "answers": [...]}`."""
    questions = []
    for place, record in records(text, name):
        keys = "passages", "question", "answers"
        fields: Any = record if isinstance(record, dict) else {}
        passages, question, answers = map(fields.get, keys)
        has_lists = all(isinstance(x, list) and x for x in (passages, answers))
        if not has_lists or not _are_texts([*passages, question, *answers]):
            raise PromptError(
                f'{place}: expected a list of "passages", a "question" and a list of "answers", '
                "all as text"
            )
        questions.append(MultiHopQuestion(tuple(passages), question, tuple(answers)))
    if not questions:
        raise PromptError(f"{name} holds no questions")
    return questions


def _are_texts(values: list[Any]) -> bool:
    return all(isinstance(value, str) and value.strip() for value in values)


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
        if not _are_texts(texts):
            raise PromptError(
                f'{place}: expected a "passage", and "questions" that each have a '
                '"question" and an "answer", all as text'
            )
        passages.append(Passage(texts[0], pairs))
    if not any(passage.questions for passage in passages):
        raise PromptError(f"{name} holds no questions")
    return passages
