"""What a chat's reply may contain, which the parser and the grammar both follow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from kvboost.chat.formats import ReplyFormat
from kvboost.chat.tools import Json, Tool

Validator = Callable[[Json], bool]  # whether a call's arguments match its tool's schema


class Phase(Enum):
    """Where in the reply the prompt leaves off."""

    MAY_THINK = auto()  # the model decides whether to open a thought
    THINKING = auto()  # the prompt has opened a thought
    ANSWERING = auto()  # the model does not think, or the prompt has closed the thought
    CONTINUING = auto()  # the prompt ends within the answer


@dataclass(frozen=True)
class ReplySpec:
    format: ReplyFormat
    phase: Phase = Phase.ANSWERING
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that may be called, by name
    must_call: bool = False
    one_call: bool = False  # calls after the first are dropped
    has_constraint: bool = False  # the answer is constrained, so it is not read as a bare JSON call
    special_markers: Mapping[int, str] = field(default_factory=dict)  # the format's, by token id
