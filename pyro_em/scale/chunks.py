"""A model's arguments, split into the columns that have rows and the frame that stays the same."""

import enum
import itertools
import mmap
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import checked_weights, convert

Array = Tensor | np.ndarray
_WINDOW = 2**26  # bytes of a file that may be resident while scattered rows are read


class Slot(enum.Enum):
    """What stands in a frame for a column, and for an argument that is not plain data, such as a module."""

    COLUMN = enum.auto()
    OBJECT = enum.auto()


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested dicts, tuples and lists, with `function` applied to their items. A list of numbers is one."""
    if type(tree) is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if type(tree) is tuple or (type(tree) is list and not (tree and isinstance(tree[0], numbers.Real))):
        return type(tree)(mapped(function, item) for item in tree)
    return function(tree)


def items_of(tree: Any) -> list:
    """Those items, in order."""
    found: list = []
    mapped(found.append, tree)
    return found


def file_behind(item: Any) -> np.memmap | None:
    """The memory map that an array is a view of."""
    while isinstance(item, np.ndarray):
        if isinstance(item, np.memmap) and isinstance(item.base, mmap.mmap):
            return item
        item = item.base
    return None


def size_of(items: Sequence) -> int:
    """The bytes that the arrays among these take once they are read."""
    return sum(8 * int(np.prod(item.shape)) for item in items if isinstance(item, Array))


@dataclass(frozen=True)
class Chunk:
    """Some rows, in memory. `places` are their positions in all the data."""

    frame: Any  # (args, kwargs)
    columns: tuple[Tensor, ...]
    weights: Tensor | None
    places: Tensor

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Tensor | slice) -> "Chunk":
        weights = None if self.weights is None else self.weights[rows]
        return Chunk(self.frame, tuple(column[rows] for column in self.columns), weights, self.places[rows])

    def weightless(self) -> "Chunk":
        """The same rows, counting for nothing."""
        return replace(self, weights=torch.zeros(len(self), dtype=torch.float64))

    def arguments(self, objects: Iterable) -> tuple[tuple, dict[str, Any]]:
        """For the model."""
        waiting = {Slot.COLUMN: iter(self.columns), Slot.OBJECT: iter(objects)}
        return mapped(lambda item: next(waiting[item]) if isinstance(item, Slot) else item, self.frame)

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the arrays among the arguments."""
        items = items_of(self.arguments(itertools.repeat(None)))
        return [tuple(item.shape) for item in items if isinstance(item, Tensor)]


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """The rows of chunks that have one frame."""
    if len(chunks) == 1:
        return chunks[0]
    weights = None
    if any(chunk.weights is not None for chunk in chunks):
        weights = torch.cat(
            [torch.ones(len(c), dtype=torch.float64) if c.weights is None else c.weights for c in chunks]
        )
    columns = tuple(map(_concatenated, zip(*(chunk.columns for chunk in chunks), strict=True)))
    return Chunk(chunks[0].frame, columns, weights, torch.cat([chunk.places for chunk in chunks]))


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    """NumPy asks for huge pages, which on large arrays makes this several times faster than `torch.cat`."""
    return torch.from_numpy(np.concatenate([part.numpy() for part in parts]))


@dataclass(frozen=True)
class Batch:
    """One tuple of arguments as the user gave it, not yet read. If it has no columns, it counts as one row."""

    frame: Any
    columns: tuple[Array, ...]
    weights: Array | None
    start: int  # the position of its first row

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 1

    @property
    def size(self) -> int:
        return size_of([*self.columns, *items_of(self.frame)])

    @property
    def kind(self) -> tuple:
        """Batches can be joined if these are the `same`."""
        return self.frame, [tuple(column.shape[1:]) for column in self.columns]

    def read(self, rows: Tensor | range | None = None, copy: bool = True) -> Chunk:
        """These rows, which rise; by default everything. Unless `copy`, a range may be a view of the user's array."""
        chosen = range(len(self)) if rows is None else rows
        if isinstance(chosen, range):
            places = torch.from_numpy(np.arange(self.start + chosen.start, self.start + chosen.stop))
        else:
            places = self.start + chosen
        weights = self.weights
        if weights is not None:
            weights = checked_weights(convert(weights) if rows is None else _read(weights, rows), places)
        return Chunk(self.frame, tuple(_read(column, chosen, copy) for column in self.columns), weights, places)


def same(first: Any, second: Any) -> bool:
    """Whether two frames are equal."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if type(first) is not type(second):
        return False
    if type(first) is dict:
        return list(first) == list(second) and same(list(first.values()), list(second.values()))
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(same, first, second))
    return first is second or first == second


def _read(column: Array, rows: Tensor | range, copy: bool = True) -> Tensor:
    file = file_behind(column)
    if isinstance(rows, range):
        copy = copy or file is not None or (isinstance(column, Tensor) and column.dtype != torch.float64)
        return _released(convert(column[rows.start : rows.stop], copy=copy).detach().contiguous(), file)
    if file is None:
        return convert(column[rows.numpy()])
    # Touching one row makes the pages around it resident too.
    span = max(_WINDOW // max(abs(column.strides[0]), 1), 1)  # type: ignore[union-attr]
    windows = rows.split((rows // span).unique_consecutive(return_counts=True)[1].tolist() or [0])
    return torch.cat([_released(convert(column[some.numpy()]), file) for some in windows])


def _released(copy: Tensor, file: np.memmap | None) -> Tensor:
    """Hand the file's pages back to the system's cache. Those of a copy-on-write map may hold the user's changes."""
    if file is not None and file.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        file.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
    return copy
