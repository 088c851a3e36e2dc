"""Between families and the row kernel: forms become natural parameters, and the kernel's sums become statistics.

Each class serves all the terms that draw on one set of cells. Their entries in a row are its "items".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..families import Linear, Moments, Quadratic, Totals
from ..families.forms import TINY
from ..kernels import Design
from .terms import Cells, Part

# Expanding a square loses digits in proportion to (the data's spread / a deviation)². Beyond this, it is not expanded.
SHARPEST = 1e8
_MOST_LINES = 81  # for one code of several items; more would not stay in cache


@dataclass
class Items:
    """One term, flattened."""

    cell: Tensor  # (joint states, items)
    values: Tensor  # (rows, items) of codes, or (rows, items, width) of columns
    present: Tensor | None  # (rows, items)


@dataclass
class Space:
    """The kernel's columns, features, codes and categories, as they are handed out."""

    columns: int = 1
    pairs: list[np.ndarray] = field(default_factory=lambda: [np.zeros((1, 2), int)])
    features: int = 1
    codes: int = 0
    categories: int = 1  # line 0 is for the rows that pad the last tile

    def add_columns(self, count: int) -> np.ndarray:
        self.columns += count
        return np.arange(self.columns - count, self.columns)

    def add_features(self, left: np.ndarray, right: np.ndarray | int = 0) -> slice:
        self.pairs.append(np.stack(np.broadcast_arrays(left, right), -1).reshape(-1, 2))
        self.features += len(self.pairs[-1])
        return slice(self.features - len(self.pairs[-1]), self.features)


class Features:
    """What the three kinds share."""

    def __init__(self, cells: Cells, terms: Sequence[Items]) -> None:
        self.cells, self.terms = cells, terms
        cell = torch.cat([term.cell for term in terms], 1)
        self.states, self.items = cell.shape
        self.cell = None if torch.equal(cell.flatten(), torch.arange(cells.size)) else cell.flatten()
        self.firsts = np.cumsum([0, *(term.cell.shape[1] for term in terms)])[:-1].tolist()

    def _arrays(self, form: Linear | Quadratic) -> list[np.ndarray]:
        """The form's tensors, of shape (starts, states, items, ...)."""
        parts = (part.numpy() for part in form.take(self.cells.shape, self.cell))
        return [part.reshape(len(part), self.states, self.items, *part.shape[2:]) for part in parts]

    def _part(self, kind: type[Totals] | type[Moments], *arrays: np.ndarray) -> Part:
        shape = self.cells.shape if self.cell is None else (-1,)
        tensors = (torch.from_numpy(array.reshape(len(array), *shape, *array.shape[3:])) for array in arrays)
        return Part(self.cells, self.cell, kind(*tensors))


class Codes(Features):
    """One-hot statistics: a code picks a line of a table. With many rows, one code stands for several items."""

    def __init__(self, cells: Cells, terms: Sequence[Items], space: Space) -> None:
        super().__init__(cells, terms)
        self.radix = cells.width + any(term.present is not None for term in terms)  # the last digit is for a gap
        room = min(_MOST_LINES, len(terms[0].values) // 64)
        self.digits = min(max(int(math.log(room + 0.5, max(self.radix, 2))), 1), self.items)
        self.groups, size = -(-self.items // self.digits), self.radix**self.digits
        if self.digits > 1:  # [item, category] to line, for one group
            digits = np.arange(size) // self.radix ** np.arange(self.digits)[:, None] % self.radix
            self.spread = torch.from_numpy((digits[:, None] == np.arange(cells.width)[:, None]).reshape(-1, size) * 1.0)
        self.first_code, self.lines = space.codes, slice(space.categories, space.categories + self.groups * size)
        space.codes, space.categories = space.codes + self.groups, self.lines.stop

    def fill(self, design: Design) -> None:
        digits = np.zeros((design.rows, self.groups * self.digits), np.min_scalar_type(self.radix))
        for term, first in zip(self.terms, self.firsts, strict=True):
            own = digits[:, first : first + term.cell.shape[1]]
            np.copyto(own, term.values.numpy(), "unsafe")
            if term.present is not None:
                np.putmask(own, ~term.present.numpy(), self.cells.width)
        codes = sum(
            digits[:, digit :: self.digits] * digits.dtype.type(self.radix**digit) for digit in range(self.digits)
        )
        firsts = np.arange(self.lines.start, self.lines.stop, self.radix**self.digits, dtype=np.uint32)
        design.fill(design.codes, self.first_code, np.asarray(codes), firsts)

    def add_natural(self, form: Linear, natural: np.ndarray, table: np.ndarray) -> None:
        lines = table[..., self.lines].reshape(len(table), self.states, self.groups, -1)
        if self.digits == 1:
            lines[..., : self.cells.width] = self._arrays(form)[0]
            return
        items = np.zeros((*lines.shape[:2], self.groups * self.digits, self.cells.width))
        items[:, :, : self.items] = self._arrays(form)[0]
        lines[:] = (torch.from_numpy(items.reshape(*lines.shape[:3], -1)) @ self.spread).numpy()

    def statistics(self, sums: np.ndarray, counts: np.ndarray) -> Part:
        lines = counts[..., self.lines].reshape(len(counts), self.states, self.groups, -1)
        if self.digits > 1:
            lines = (torch.from_numpy(lines) @ self.spread.T).numpy().reshape(*lines.shape[:2], -1, self.cells.width)
        return self._part(Totals, lines[:, :, : self.items, : self.cells.width])


class Columns(Features):
    """Dense statistics of a linear form. Those that are 1 in every row share the kernel's own column of ones."""

    def __init__(self, cells: Cells, terms: Sequence[Items], space: Space) -> None:
        super().__init__(cells, terms)
        self.varies = np.concatenate([(self._masked(term) != 1).any(0) for term in terms])
        columns = space.add_columns(int(self.varies.sum()))
        self.first_column, self.features = space.columns - len(columns), space.add_features(columns)

    @staticmethod
    def _masked(term: Items) -> np.ndarray:
        values = term.values if term.present is None else term.values * term.present[..., None]
        return values.flatten(1).numpy()

    def fill(self, design: Design) -> None:
        for term, first in zip(self.terms, self.firsts, strict=True):
            values, first = self._masked(term), first * self.cells.width
            column = self.first_column + int(self.varies[:first].sum())
            design.fill(design.columns, column, values[:, self.varies[first : first + values.shape[1]]])

    def add_natural(self, form: Linear, natural: np.ndarray, table: np.ndarray) -> None:
        flat = self._arrays(form)[0].reshape(len(form.natural), self.states, -1)
        natural[..., self.features] = flat[..., self.varies]
        natural[..., 0] += flat[..., ~self.varies].sum(-1)

    def statistics(self, sums: np.ndarray, counts: np.ndarray) -> Part:
        total = sums[..., :1].repeat(len(self.varies), -1)
        total[..., self.varies] = sums[..., self.features]
        return self._part(Totals, total.reshape(len(sums), self.states, self.items, -1))


class Squares(Features):
    """The centred columns of a quadratic form, and their products within each item."""

    def __init__(self, cells: Cells, terms: Sequence[Items], space: Space) -> None:
        super().__init__(cells, terms)
        width = cells.width
        self.centre, self.variance = (torch.cat(part).numpy() for part in zip(*map(_centre, terms), strict=True))
        self.columns = space.add_columns(self.items * width).reshape(self.items, width)
        self.left, self.right = np.tril_indices(width)
        self.halves = np.where(self.left == self.right, -0.5, -1.0)
        self.square = np.zeros((width, width), int)
        self.square[self.left, self.right] = self.square[self.right, self.left] = np.arange(len(self.left))
        self.first = space.add_features(self.columns)
        self.second = space.add_features(self.columns[:, self.left], self.columns[:, self.right])
        self.gaps = space.add_columns(self.items) if any(term.present is not None for term in terms) else None
        self.count = slice(1) if self.gaps is None else space.add_features(self.gaps)
        self.sharp: dict[tuple[int, int], Quadratic] = {}  # the states left out of the last natural parameters
        self.worst = 0.0  # the largest loss of digits among the others

    @cached_property
    def can_sharpen(self) -> np.ndarray:
        """Where the floor is high, a scatter that rounding has swallowed lies below it anyway."""
        floor = 0.0 if self.cells.floor is None else self.cells.floor.reshape(-1, self.cells.width).amin(0).numpy()
        return floor**2 * SHARPEST < self.variance

    def fill(self, design: Design) -> None:
        for term, first in zip(self.terms, self.firsts, strict=True):
            values, centre = term.values.numpy(), self.centre[first : first + term.cell.shape[1]]
            present = np.broadcast_to(True, values.shape[:2]) if term.present is None else term.present.numpy()
            values = values if term.present is None else np.where(present[..., None], values, centre)
            design.fill(design.columns, self.columns[first, 0], values.reshape(len(values), -1), -centre.ravel())
            if self.gaps is not None:
                design.fill(design.columns, self.gaps[first], present)

    def add_natural(self, form: Quadratic, natural: np.ndarray, table: np.ndarray) -> None:
        constant, root, target = arrays = self._arrays(form)
        offset = target - (root * self.centre[:, None]).sum(-1)
        distance = (offset * offset).sum(-1)
        precision = root * root if self.cells.width == 1 else _gram(root)
        loss = (distance + (precision.diagonal(0, -2, -1) * self.variance).sum(-1)).max(-1)
        constant, linear = constant - 0.5 * distance, (root * offset[..., None]).sum(-2)
        second = precision[..., self.left, self.right] * self.halves
        self.sharp, self.worst = {}, float(np.fmax.reduce(loss, None))
        if self.worst > SHARPEST:
            sharp = loss > SHARPEST
            constant[sharp] = linear[sharp] = second[sharp] = loss[sharp] = 0
            self.worst = float(np.fmax.reduce(loss, None))
            for start, state in np.argwhere(sharp).tolist():
                self.sharp[start, state] = Quadratic(*(torch.from_numpy(array[start, state]) for array in arrays))
        natural[..., self.count] += constant.sum(-1, keepdims=True) if self.gaps is None else constant
        natural[..., self.first] = linear.reshape(*linear.shape[:2], -1)
        natural[..., self.second] = second.reshape(*second.shape[:2], -1)

    def exact_log_density(self, form: Quadratic) -> Tensor:
        """Each row's log-density in one state, without expanding the square."""
        result = torch.zeros(len(self.terms[0].values), dtype=torch.float64)
        for term, first in zip(self.terms, self.firsts, strict=True):
            own = Quadratic(*(part[None, None, first : first + term.cell.shape[1]] for part in form))
            entries = own.log_density(term.values)[0]
            result += (entries if term.present is None else entries * term.present).sum(1)
        return result

    def moments(self, sums: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Weights, means and scatters, and the (start, state) pairs whose scatter was lost to rounding."""
        shape = (len(sums), self.states, self.items)
        weight = sums[..., self.count].repeat(self.items if self.gaps is None else 1, -1)
        first = sums[..., self.first].reshape(*shape, -1)
        second = sums[..., self.second].reshape(*shape, -1)[..., self.square]
        mean = first / np.maximum(weight, TINY)[..., None]
        scatter = second - first[..., None] * mean[..., None, :]
        lost = scatter.diagonal(0, -2, -1) * SHARPEST < second.diagonal(0, -2, -1) * self.can_sharpen
        return [weight, mean + self.centre, scatter], lost.any((2, 3))

    def statistics(self, moments: list[np.ndarray], lost: np.ndarray, shares: np.ndarray) -> Part:
        for start, state in zip(*lost.nonzero(), strict=True):
            for term, first in zip(self.terms, self.firsts, strict=True):
                count = term.cell.shape[1]
                weights = torch.from_numpy(shares[start, state])[None, :, None]
                exact = Moments.of(weights if term.present is None else weights * term.present, term.values, (1, count))
                for array, part in zip(moments, exact, strict=True):
                    array[start, state, first : first + count] = part[0, 0].numpy()
        return self._part(Moments, *moments)


def _gram(root: np.ndarray) -> np.ndarray:
    tensor = torch.from_numpy(root)  # NumPy's BLAS would start threads of its own
    return (tensor.mT @ tensor).numpy()


def _centre(term: Items) -> tuple[Tensor, Tensor]:
    """Roughly, the mean and the variance of each column. Starting from a value leaves a constant one at exactly 0."""
    step = math.ceil(len(term.values) / 4096)
    values = term.values[::step]
    if term.present is None:
        offsets = values - values[0]
        return values[0] + (mean := offsets.mean(0)), offsets.sub_(mean).square_().mean(0)
    weights = term.present[::step, :, None].to(values.dtype)
    weights = weights / weights.sum(0).clamp(min=1)
    anchor = values.take_along_dim(weights.argmax(0, keepdim=True), 0)
    centre = anchor[0] + ((values - anchor) * weights).sum(0)
    return centre, ((values - centre).square() * weights).sum(0)
