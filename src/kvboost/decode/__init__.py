"""Chooses a reply's tokens, and when it ends."""

from kvboost.decode.divergence import divergence
from kvboost.decode.fed import FedReply
from kvboost.decode.grammar import Grammars
from kvboost.decode.reply import Piece, Reply
from kvboost.decode.sampler import Sampler

__all__ = ["FedReply", "Grammars", "Piece", "Reply", "Sampler", "divergence"]
