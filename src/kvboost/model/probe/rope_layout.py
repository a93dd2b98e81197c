"""Finds how each layer's keys turn, from one text read at two positions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from kvboost.model.probe.attention_trace import Call
from kvboost.model.spec import Turn

TOLERANCE = 5e-3  # of the largest key or value


@dataclass(frozen=True)
class Pair:
    """The calls of two readings, `shift` positions apart, and each rotary module's buffers."""

    near: Sequence[Call]
    far: Sequence[Call]
    shift: int
    buffers: Mapping[str, Mapping[str, Tensor]]


@dataclass(frozen=True)
class _Guess:
    turn: Turn | None
    first: range = range(0)  # the channels that turn with...
    second: range = range(0)  # ...these


def find_turns(pairs: Sequence[Pair]) -> list[tuple[Turn | None, Tensor | None]] | None:
    """Each layer's frequencies and the order of its channels. None if a layer fits no guess."""
    width, found = pairs[0].near[0].keys.shape[-1], []
    guesses = list(_guesses(pairs[0].buffers, width))
    for layer in range(len(pairs[0].near)):
        if any(_error(p.near[layer].values, p.far[layer].values) > TOLERANCE for p in pairs):
            return None
        for guess in guesses:
            if all(_error(_turned(p, layer, guess), p.far[layer].keys) < TOLERANCE for p in pairs):
                found.append(guess)
                guesses.insert(0, guesses.pop(guesses.index(guess)))  # the next is likely the same
                break
        else:
            return None
    half = max(len(guess.first) for guess in found)
    return [(guess.turn, _order(guess, half, width)) for guess in found] if half else None


def _guesses(buffers: Mapping[str, Mapping[str, Tensor]], width: int) -> Iterator[_Guess]:
    for rotary, own in buffers.items():
        for (name, frequencies), sign in product(own.items(), (1, -1)):
            turn, n = Turn(rotary, name, sign), len(frequencies)
            for at in dict.fromkeys([0, width - 2 * n]) if 2 * n <= width else ():
                yield _Guess(turn, range(at, at + n), range(at + n, at + 2 * n))
                yield _Guess(turn, range(at, at + 2 * n, 2), range(at + 1, at + 2 * n, 2))
    yield _Guess(None)


def _turned(pair: Pair, layer: int, guess: _Guess) -> Tensor:
    keys = pair.near[layer].keys.clone()
    if turn := guess.turn:
        angles = turn.sign * pair.shift * pair.buffers[turn.rotary][turn.buffer]
        x, y = keys[..., guess.first], keys[..., guess.second]
        keys[..., guess.first] = x * angles.cos() - y * angles.sin()
        keys[..., guess.second] = y * angles.cos() + x * angles.sin()
    return keys


def _error(a: Tensor, b: Tensor) -> float:
    return float(((a - b).abs().max() / b.abs().max()).nan_to_num(1))


def _order(guess: _Guess, half: int, width: int) -> Tensor | None:
    """A layer with fewer than `half` pairs fills them up with channels that stand still."""
    still = [each for each in range(width) if each not in guess.first and each not in guess.second]
    spare = half - len(guess.first)
    order = [*guess.first, *still[:spare], *guess.second, *still[spare:]]
    return None if order == sorted(order) else torch.tensor(order)
