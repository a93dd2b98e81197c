"""What is cached: which tokens, after which others, in which slots. It holds no tensors."""

from kvboost.index.chunks import COPY, Chunk, Keys, Lineage, Namespace, Reading, root_key
from kvboost.index.cutting import Cutter
from kvboost.index.index import Change, Index, Prefix
from kvboost.index.moved import Anchors, Match, Piece
from kvboost.index.trie import Trie

__all__ = [
    "COPY",
    "Anchors",
    "Change",
    "Chunk",
    "Cutter",
    "Index",
    "Keys",
    "Lineage",
    "Match",
    "Namespace",
    "Piece",
    "Prefix",
    "Reading",
    "Trie",
    "root_key",
]
