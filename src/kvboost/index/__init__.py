"""What is cached: which tokens, after which others, in which slots. It holds no tensors."""

from kvboost.index.chunks import Chunk, Lineage, Namespace, Reading
from kvboost.index.cutting import Cutter
from kvboost.index.index import Index, Prefix
from kvboost.index.moved import Match

__all__ = ["Chunk", "Cutter", "Index", "Lineage", "Match", "Namespace", "Prefix", "Reading"]
