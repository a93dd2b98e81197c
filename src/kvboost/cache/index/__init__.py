"""What is cached: which tokens, after which others, in which slots. It holds no tensors."""

from kvboost.cache.index.anchors import Anchors, ChunkRange, Match
from kvboost.cache.index.chunking import Chunker
from kvboost.cache.index.chunks import COPY, Chunk, ComputedKV, Keys, Lineage, Namespace, root_key
from kvboost.cache.index.index import Change, Index, Prefix
from kvboost.cache.index.trie import Trie

__all__ = [
    "COPY",
    "Anchors",
    "Change",
    "Chunk",
    "ChunkRange",
    "Chunker",
    "ComputedKV",
    "Index",
    "Keys",
    "Lineage",
    "Match",
    "Namespace",
    "Prefix",
    "Trie",
    "root_key",
]
