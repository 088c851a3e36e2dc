"""One process's data, read again for each pass."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import convert, is_pandas
from ..program import default_dtype
from ..program.schema import Columns, columns_of, conformed
from .chunks import Array, Batch, Chunk, Slot, file_behind, items_of, joined, mapped, same, size_of

HELD_BYTES = 2**26  # data of up to this size is kept in memory
CHANGED = (
    "the data differs from one pass to the next. `batches` must give the same rows each time that it is iterated, in "
    "any order: no `drop_last`, sampling or augmentation, and an `__iter__` that starts afresh. A file must not be "
    "written to while it is in use."
)
AGAIN = "Give `batches` as something that can be iterated again, such as a list or an object with `__iter__`."
_END = object()


class Source:
    """The model's arguments, or with `batches` any number of tuples of them.

    `cut` says which of their items have rows. `Table` sets it, with `schema` and `start`, so that all ranks agree.
    """

    def __init__(self, args: tuple, kwargs: Mapping[str, Any], batches: Any, weights: Any, dtype: torch.dtype) -> None:
        self.args, self.kwargs, self.streamed = args, dict(kwargs), batches is not None
        self.weights = None if weights is None else _lazily(weights)
        self.schema: dict[str, Columns] = {}
        self.cut: Sequence[bool] = ()
        self.start = 0
        self.objects = [item for item in items_of(self._tree(args)) if not _is_plain(item)]
        self.rest: Iterator | None = None  # what is left of a stream that can be read only once
        self._batches: Any = [args] if batches is None else _checked(batches, args, weights)
        self._dtype, self._random = dtype, torch.get_rng_state()
        self._checksum: tuple[int, int] | None = None

    @property
    def one_shot(self) -> bool:
        return isinstance(self._batches, Iterator)

    @property
    def mapped(self) -> bool:
        """Whether the arguments themselves are in files."""
        return any(file_behind(item) is not None for item in items_of((self.args, self.kwargs)))

    def keep_head(self) -> None:
        """Hold the first batches of a one-shot stream. If that is all of it, it can be read again like any other."""
        head, size, stream = [], 0, self._iterate(self._batches)
        for item in stream:
            head.append(convert(self._tree(item)[0]))
            if (size := size + size_of(items_of(head[-1]))) > HELD_BYTES:
                self.rest = self._batches
                break
        self._batches = head

    def propose(self) -> tuple[int, list[bool], dict[str, Columns]]:
        """From the first batch: the length of the largest array, which items have that length, and the schema."""
        found: tuple[int, list[bool], dict[str, Columns]] = 0, [], self.schema
        for item in self._iterate(self._batches):
            tree = self._tree(item)
            items = items_of(tree)
            self.objects = [item for item in items if not _is_plain(item)]
            given = len(items_of(tree[0])) if self.streamed else len(items)
            arrays = [item for item in items[:given] if isinstance(item, Array) and item.ndim]
            largest = max(arrays, key=lambda item: (file_behind(item) is not None, size_of([item])), default=())
            if len(largest):
                flags = [isinstance(item, Array) and item.shape[:1] == (len(largest),) for item in items[:given]]
                found = len(largest), flags + [False] * (len(items) - given), self.schema
                if all(map(len, arrays)):  # otherwise the batch may be empty, and its largest array a constant
                    break
        return found

    def batches(self, to_the_end: bool = False) -> Iterator[Batch]:
        """Those that have rows. Only `to_the_end` are the batches after the head of a one-shot stream among them."""
        start = self.start
        for item in self._iterate(chain(self._batches, self.rest or ()) if to_the_end else self._batches):
            if (batch := self._split(self._tree(item), start)) is not None:
                yield batch
                start += len(batch)

    def chunks(self, size: int | None, to_the_end: bool = False) -> Iterator[Chunk]:
        """One pass, `size` rows at a time, or with None a batch at a time. It must find what the first pass did."""
        rows = total = 0
        waiting: list[Chunk] = []
        kind: tuple = ()
        for batch in self.batches(to_the_end):
            if to_the_end and size and not same(kind := kind or batch.kind, batch.kind):
                raise ValueError(
                    f"from row {batch.start} the stream differs from its head in {_difference(kind, batch.kind)}, so "
                    f"its batches cannot be joined. {AGAIN}"
                )
            edges = [0, *range(size - rows % size, len(batch), size), len(batch)] if size else []
            for part in map(range, edges, edges[1:]) if size else [None]:
                waiting.append(batch.read(part, copy=self.streamed or not size))  # a stream may reuse its buffer
                rows, total = rows + len(waiting[-1]), total + _checksum(waiting[-1])
                if not size or not rows % size:
                    waiting = [joined(waiting)]
                    yield waiting.pop()
        if waiting:
            yield joined(waiting)
        if not to_the_end:
            self._checksum = self._checksum or (rows, total % 2**64)
            if self._checksum != (rows, total % 2**64):
                raise ValueError(CHANGED)

    def take(self, places: Tensor) -> list[Chunk]:
        """Those of these rising positions that are here."""
        found = []
        for batch in self.batches():
            first, last = torch.searchsorted(places, torch.tensor([batch.start, batch.start + len(batch)])).tolist()
            found += [batch.read(places[first:last] - batch.start)] if last > first else []
        return found

    def _iterate(self, batches: Iterable) -> Iterator:
        """The user's code runs with the user's dtype, and with random numbers of its own."""
        iterator = None
        while True:
            with default_dtype(self._dtype), torch.random.fork_rng(devices=[]):
                torch.set_rng_state(self._random)
                iterator = iter(batches) if iterator is None else iterator
                item, self._random = next(iterator, _END), torch.get_rng_state()
            if item is _END:
                return
            if not (self.streamed and _is_empty(item)):  # its columns and categories may be none of the others'
                yield item

    def _tree(self, item: Any) -> tuple[tuple, dict[str, Any]]:
        # A DataLoader gives its tuples as lists.
        several = isinstance(item, tuple) or (
            isinstance(item, list) and not all(isinstance(i, numbers.Real | None) for i in item)
        )
        args = [self._coded(each, str(key)) for key, each in enumerate(item if several else [item])]
        return tuple(args), {key: self._coded(each, key) for key, each in self.kwargs.items()}

    def _coded(self, item: Any, key: str) -> Any:
        item = conformed(item, key, self.schema)
        # Text that the schema has not coded would get this batch's own codes.
        for place, table in enumerate(filter(is_pandas, items_of(item))):
            first = self.schema.setdefault(key if table is item else f"{key}, table {place}", own := columns_of(table))
            names, wanted = ([name for name, _ in columns] for columns in (own, first))
            if len(names) == len(wanted) and any(a != b and a in wanted for a, b in zip(names, wanted, strict=True)):
                raise ValueError(
                    f"a batch or shard has the columns {names[:20]}, but the first has {wanted[:20]}; name them alike"
                )
            if own != first and any(text is not None for _, text in own):
                raise ValueError(
                    f"a batch or shard has the columns {names[:20]}, whose text cannot be coded as "
                    "in the first. Give them all the same columns, and each text column one `pandas.CategoricalDtype`."
                )
        return _lazily(item)

    def _split(self, tree: Any, start: int) -> Batch | None:
        items = items_of(tree)
        flags = self.cut if len(self.cut) == len(items) else [False] * len(items)
        columns = [item for item, flag in zip(items, flags, strict=True) if flag]
        if any(self.cut) and not size_of(columns or items):
            if items_of(tree[0]) and not any(isinstance(item, Array) for item in items):
                raise ValueError(f"the batch at row {start} holds no array, but others do; give all the same arguments")
            return None
        if len({item.shape[:1] if isinstance(item, Array) else () for item in columns} | {()}) != 2 or not all(
            isinstance(item, Array) and item.ndim for item in columns
        ):
            flags, columns = [False] * len(items), []
        if list(map(id, self.objects)) != [id(item) for item in items if not _is_plain(item)]:
            kinds = sorted({type(item).__name__ for item in (*self.objects, *items) if not _is_plain(item)})
            raise ValueError(
                f"the batch at row {start} differs from the first in an argument that is not data ({', '.join(kinds)})."
                " Make it an array, or pass one such object for all the batches in `model_kwargs`."
            )
        waiting = iter(flags)
        frame = mapped(lambda item: Slot.COLUMN if next(waiting) else _framed(item), tree)
        return Batch(frame, tuple(columns), self.weights, start)


def is_too_large(arguments: Any) -> bool:
    """Whether memory maps among these are not simply to be read into memory."""
    return size_of([item for item in items_of(arguments) if file_behind(item) is not None]) > HELD_BYTES


def _checked(batches: Any, args: tuple, weights: Any) -> Iterable:
    if args:
        raise ValueError("give the data as arguments or as `batches`, not both; other arguments go in `model_kwargs`")
    if weights is not None:
        raise ValueError(
            "`weights` cannot follow the rows of `batches`, whose order may change. Put a column of weights in each "
            "batch, and apply it in the model with `poutine.scale`."
        )
    indexed = hasattr(batches, "__getitem__") and hasattr(batches, "__len__")
    if (
        isinstance(batches, Array | str | bytes | Mapping)
        or is_pandas(batches)
        or not (indexed or isinstance(batches, Iterable))
    ):
        raise TypeError(
            f"`batches` is a {type(batches).__name__}; give a list, a DataLoader or another iterable of tuples of the "
            "model's arguments"
        )
    if getattr(batches, "drop_last", False):  # unless it also shuffles, every pass would lack the same rows
        raise ValueError("`batches` has `drop_last=True`, which would leave rows out of the fit; set it to False")
    return batches


def _difference(first: tuple, second: tuple) -> str:
    """Words for what parts two kinds of batch."""
    (ours, _), (theirs, _) = first[0], second[0]
    for position, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if not same(one, other):
            return f"argument {position}, which is not a column of rows in both"
    return f"the shapes of its rows, {second[1]} against {first[1]}"


def _lazily(value: Any) -> Any:
    """As `convert`, but arrays of numbers stay as they are until their rows are read."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and not isinstance(value, np.ma.MaskedArray):
        return value
    if type(value) is dict:
        return {key: item if isinstance(item, list) else _lazily(item) for key, item in value.items()}
    if type(value) in (tuple, list) and any(isinstance(item, Array | dict) for item in value):
        return type(value)(item if isinstance(item, list) else _lazily(item) for item in value)
    return convert(value)


def _is_empty(batch: Any) -> bool:
    tables = [item for item in items_of(batch) if is_pandas(item) or (isinstance(item, Array) and item.ndim)]
    return batch is None or (bool(tables) and not any(map(len, tables)))


def _framed(item: Any) -> Any:
    return convert(item) if isinstance(item, Array) else item if _is_plain(item) else Slot.OBJECT


def _is_plain(item: Any) -> bool:
    return isinstance(item, Array | numbers.Number | str | list | torch.Size | None)


def _checksum(chunk: Chunk) -> int:
    """The sum of the bits, which no shuffling changes: as floats, since one gap makes a batch's integers so."""
    tensors = [
        item for item in (*chunk.columns, *([] if chunk.columns else items_of(chunk.frame))) if isinstance(item, Tensor)
    ]
    return sum(int(item.double().view(torch.long).sum()) for item in tensors)
