"""Exact EM: the one loop, its acceleration, its starts, and `ExactEM`."""

from .exact import ExactEM
from .guide import ExactGuide
from .search import search

__all__ = ["ExactEM", "ExactGuide", "search"]
