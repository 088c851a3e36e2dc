"""Data that no one plan holds: memory maps, streams of batches, and shards on several ranks."""

from .sources import Source
from .stream import Stream
from .table import Table

__all__ = ["Source", "Stream", "Table"]
