"""The cache index, which maps tokens and their context to slots. It holds no tensors."""

from kvboost.cache.index.anchors import MIN_MATCH_TOKENS, Anchors, ChunkRange, Match, merge_matches
from kvboost.cache.index.chunking import Chunker
from kvboost.cache.index.chunks import (
    COPY,
    SHARED,
    Chunk,
    ComputedKV,
    Lineage,
    Namespace,
    PrefixHasher,
    root_key,
)
from kvboost.cache.index.index import Change, Index, Prefix
from kvboost.cache.index.lookup import Lookup
from kvboost.cache.index.trie import Trie

__all__ = [
    "COPY",
    "MIN_MATCH_TOKENS",
    "SHARED",
    "Anchors",
    "Change",
    "Chunk",
    "ChunkRange",
    "Chunker",
    "ComputedKV",
    "Index",
    "Lineage",
    "Lookup",
    "Match",
    "Namespace",
    "Prefix",
    "PrefixHasher",
    "Trie",
    "merge_matches",
    "root_key",
]
