"""Minibatches: how to hand a model some of its rows, and in what order."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ...program import Call, Unit
from .layout import Layout

# "plate": the model indexes its data by the plate's subsample. "arguments": it is given fewer rows.
Style = Literal["plate", "arguments"]


@dataclass(frozen=True)
class Batch:
    """A call of the model on `rows`, or on all of them. Pyro scales a subsampled plate's sites by `inflation`."""

    rows: Tensor | None
    call: Call
    inflation: float = 1.0
    numbers: Tensor | None = None  # under variational EM: the rows' lines of the guide's table, if taken already


class Batcher:
    """Makes batches of a program's data in one style, or only the whole if `style` is None."""

    def __init__(self, layout: Layout, style: Style | None, dtype: torch.dtype = torch.float64) -> None:
        def cast(item: Any) -> Any:
            return item.to(dtype) if isinstance(item, Tensor) and item.is_floating_point() else item

        call = layout.call
        self.layout, self.style = layout, style
        self.call = replace(call, args=tuple(map(cast, call.args)), kwargs={k: cast(v) for k, v in call.kwargs.items()})
        # The same program with the cast data, and with rows counted as here even if a latent ties them together.
        self._program = copy.copy(layout.program)
        self._program.call, self._program.units = self.call, [Unit((), layout.plate)]

    def __call__(self, rows: Tensor | None = None) -> Batch:
        if rows is None:
            return Batch(None, self.call)
        assert self.layout.plate is not None
        if self.style == "plate":
            call = replace(self.call, subsamples={self.layout.plate.name: rows})
            return Batch(rows, call, self.layout.rows / len(rows))
        return Batch(rows, self._program.take(rows))

    def least(self) -> Batch:
        """The smallest batch, for a run whose rows do not matter."""
        return self(None if self.style is None else torch.arange(2))

    def chunks(self, size: int, rows: Tensor | None = None) -> Iterator[Batch]:
        """Batches of at most about `size` that cover `rows`, or all rows, in order."""
        if rows is None and (self.style is None or size >= self.layout.rows):
            yield self(None)
            return
        rows = torch.arange(self.layout.rows) if rows is None else rows
        for part in rows.tensor_split(-(-len(rows) // max(size, 4))):  # even parts, so that none is a lone row
            yield self(part)


def shuffled(pool: Tensor, size: int) -> Iterator[Tensor]:
    """Endless batches of one size. Each row comes once in an epoch, and a batch may straddle two epochs."""
    generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    waiting = pool[:0]
    while True:
        if len(waiting) < size:
            waiting = torch.cat([waiting, pool[torch.randperm(len(pool), generator=generator)]])
        yield waiting[:size].clone()
        waiting = waiting[size:]
