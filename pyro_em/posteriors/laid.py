"""Between a term's own shape and the steps of a Gaussian chain."""

import math
from typing import Generic, TypeVar, cast

import torch
from torch import Tensor

from .slots import Slots, Timed
from .terms import Term

AnyTerm = TypeVar("AnyTerm", bound=Term)


class Laid(Generic[AnyTerm]):
    """A term's entries, as items of the steps. `weights` has one for each step, unless they are all 1."""

    def __init__(self, slots: Slots, timed: Timed, weights: Tensor | None) -> None:
        self.term, self.axes = cast(AnyTerm, timed.term), timed.axes
        self.extent = [self.term.shape[axis] for axis in timed.axes]
        self.others = [size for axis, size in enumerate(self.term.shape) if axis not in timed.axes]
        columns, count = slots.columns(timed, self.extent, slots.slots), math.prod(self.extent)
        self.present = columns < count
        self.everywhere = bool(self.present.all())
        self.columns = None if torch.equal(columns, torch.arange(count)) else columns * self.present
        self.steps = torch.full((count + 1,), -1).index_copy_(0, columns, torch.arange(len(columns)))[:count]
        self._own, self._front = [1 + axis for axis in self.axes], list(range(1, 1 + len(self.axes)))

        by_step = self.present.double() if weights is None else self.present * weights
        self.shares = (by_step / by_step.sum().clamp(min=1e-300)).numpy()
        self.weights = self.by_entry(by_step.new_ones(1, 1))
        if weights is not None or not (self.steps >= 0).all():
            sizes = [size if axis in timed.axes else 1 for axis, size in enumerate(self.term.shape)]
            order = sorted(range(len(self.axes)), key=self.axes.__getitem__)
            kept = (self.steps >= 0).view(self.extent).permute(order).reshape(sizes)
            self.weights = self.by_entry(by_step[None]) * kept

    def by_step(self, tensor: Tensor, own: int) -> Tensor:
        """From (starts, *shape, *own) to (starts, steps or 1, items, *own)."""
        tensor = tensor if self._own == self._front else tensor.movedim(self._own, self._front)
        shape = tensor.shape
        varies, tail = max(shape[1 : 1 + len(self.axes)]) > 1, shape[len(shape) - own :]
        tensor = tensor.expand(shape[0], *(self.extent if varies else [1] * len(self.axes)), *self.others, *tail)
        tensor = tensor.reshape(shape[0], -1, math.prod(self.others), *tail)
        return tensor.index_select(1, self.columns) if varies and self.columns is not None else tensor

    def by_entry(self, values: Tensor) -> Tensor:
        """From (starts, steps or 1, *own) to (starts, *shape, *own). A step that is left out gets some other's."""
        starts, steps, *tail = values.shape
        if steps > 1 and self.columns is not None:
            values = values.index_select(1, self.steps.clamp(min=0))
        values = values.reshape(
            starts, *(self.extent if steps > 1 else [1] * len(self.axes)), *[1] * len(self.others), *tail
        )
        return values if self._own == self._front else values.movedim(self._front, self._own)
