"""One site's part in the E-step: from a form to log-densities, and from posterior weights to statistics."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..families import Form, Linear, Moments, Statistics, Totals
from ..program import Plate, Site, broadcast_shape
from .posterior import Beliefs

KERNEL_SECONDS, TORCH_SECONDS = 1e-10, 4e-9  # roughly, for a multiply-add in a kernel and for an entry in torch


@dataclass(eq=False)
class Cells:
    """A set of distributions of one family. Terms draw their forms from it, and their statistics are summed into it."""

    shape: tuple[int, ...]
    width: int  # of T(x)
    quadratic: bool = False
    find_floor: Callable[[], Tensor] | None = None
    constant: bool = False  # nothing in them is fitted, so a term may leave their statistics empty

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def floor(self) -> Tensor | None:
        """The least deviation that the fit allows, of shape (*shape, width). Only a fit needs it."""
        return None if self.find_floor is None else self.find_floor()

    def nothing(self, starts: int) -> "Part":
        """The moments of no rows."""
        zeros = (torch.zeros(starts, *self.shape, *[self.width] * rank, dtype=torch.float64) for rank in range(3))
        return Part(self, None, Moments(*zeros))


Forms = Mapping[Cells, Form]


class Part(NamedTuple):
    """Statistics for a list of cells, or for all of them in their own shape if `cell` is None."""

    cells: Cells
    cell: Tensor | None
    statistics: Statistics


class Factor(NamedTuple):
    """A log-density of shape (starts, *states of the scope, *plates), where size 1 broadcasts."""

    scope: tuple[Site, ...]
    plates: tuple[Plate, ...]
    log_density: Tensor


class Sums(NamedTuple):
    """What an E-step gives."""

    log_likelihood: Tensor  # (starts,)
    parts: list[Part]
    rounding: float = 0.0  # a bound on the error of the log-likelihood, beyond that of any sum of its size


class Engine(Protocol):
    """An E-step for one independent set of rows."""

    description: str
    terms: Sequence["Term"]

    @property
    def all_in_kernel(self) -> bool:
        """Whether torch has nothing of the data's size to do in a pass."""

    @property
    def seconds(self) -> float:
        """The rough cost of a pass for one start, from sizes alone, so that the same seed always gives the same fit."""

    def describe(self, term: "Term") -> str:
        """How one of the terms is computed."""

    def reweighted(self, weights: Tensor) -> "Engine":
        """The same engine with other weights on the rows."""

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        """The log-likelihood and the expected statistics, with further factors on the latents."""

    def pointwise(self, forms: Forms) -> Tensor:
        """The log-likelihood of each row, of shape (starts, rows)."""

    def posterior(self, forms: Forms) -> Beliefs:
        """The posterior of the latents."""


@dataclass(eq=False)
class Term:
    """A site, compiled. Its tensors have shape (*states of the scope, *shape), where size 1 broadcasts."""

    name: str
    scope: tuple[Site, ...]
    plates: tuple[Plate, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # where the plates are in `shape`
    cells: Cells | None = None  # None if the term is all `base`
    cell: Tensor | None = None  # the cell of each entry; None if the cells have the term's own layout
    columns: Tensor | None = None  # T(x) along a last dimension
    codes: Tensor | None = None  # in place of columns, if T(x) is one-hot
    weight: Tensor | None = None  # mask and scale
    base: Tensor | None = None  # free of parameters, and weighted already
    integrals: tuple[Site, ...] = ()  # the Gaussian latents that it depends on; see `Affine`

    @cached_property
    def places(self) -> Tensor:
        """The cell of each entry, as a position among the flattened cells."""
        assert self.cells is not None
        return torch.arange(self.cells.size).view(self.cells.shape) if self.cell is None else self.cell

    @property
    def seconds(self) -> float:
        """The rough cost of computing it in torch."""
        width = 1 if self.columns is None else self.columns.shape[-1]
        return TORCH_SECONDS * math.prod(latent.num_states for latent in self.scope) * math.prod(self.shape) * width

    @property
    def blocks(self) -> list[Tensor]:
        """The parts of T(x), side by side."""
        return [] if self.columns is None else [self.columns]

    @property
    def magnitudes(self) -> Tensor:
        """The mean size of each entry of T(x)."""
        return torch.cat([block.abs().reshape(-1, block.shape[-1]).mean(0) for block in self.blocks])

    @property
    def differs_by_row(self) -> bool:
        """Whether its cells differ along its longest plate."""
        shape = self.places.shape if self.cell is not None else self.cells.shape if self.cells else ()
        rows = max(self.plates, key=lambda plate: plate.size, default=None)
        return bool(shape) and rows is not None and shape[len(self.scope) + self.axes[self.plates.index(rows)]] > 1

    @property
    def description(self) -> str:
        return "torch, row by row" if self.differs_by_row else "torch, from a table"

    @cached_property
    def _coded_places(self) -> Tensor:
        assert self.cells is not None and self.codes is not None
        return self.places * self.cells.width + self.codes

    @cached_property
    def _summed(self) -> list[int]:
        return [axis - len(self.shape) for axis in range(len(self.shape)) if axis not in self.axes]

    def over_plates(self, entries: Tensor) -> Tensor:
        """Sum out the dimensions of `shape` that are not plates."""
        if not self._summed:
            return entries
        sizes = list(entries.shape)
        for axis in self._summed:
            sizes[axis] = self.shape[axis]
        return entries.expand(sizes).sum(self._summed)

    def entries(self, forms: Forms) -> Tensor:
        """The log-density of each entry at these forms."""
        if self.cells is None:
            assert self.base is not None
            return self.base[None]
        form = forms[self.cells]
        if self.codes is not None:
            assert isinstance(form, Linear)
            return self.weighted(form.natural.flatten(1)[:, self._coded_places])
        assert self.columns is not None
        return self.weighted(
            (form if self.cell is None else form.take(self.cells.shape, self.cell)).log_density(self.columns)
        )

    def weighted(self, entries: Tensor) -> Tensor:
        """Log-densities with the mask, the scale and `base`."""
        entries = entries if self.weight is None else torch.where(self.weight == 0, 0, entries * self.weight)
        return entries if self.base is None else entries + self.base

    def factor(self, forms: Forms) -> Factor:
        """Their sum at each place in the plates."""
        return Factor(self.scope, self.plates, self.over_plates(self.entries(forms)))

    def fields(self, **changes: Any) -> dict[str, Any]:
        """What a plain term like this one is made of."""
        return {field.name: getattr(self, field.name) for field in fields(Term)} | changes

    def on_rows(self, plate: Plate, few: Plate, rows: Tensor) -> "Term":
        """The term on some places of a plate, which become the plate `few`."""
        axis = self.axes[self.plates.index(plate)]
        dim, tensors = len(self.scope) + axis, {field.name: getattr(self, field.name) for field in fields(self)}
        if self.cells is not None and self.places.shape[dim] > 1:
            tensors["cell"] = self.places
        taken: dict[str, Any] = {
            name: tensor.index_select(dim, rows)
            for name, tensor in tensors.items()
            if isinstance(tensor, Tensor) and tensor.shape[dim] > 1
        }
        shape = (*self.shape[:axis], few.size, *self.shape[axis + 1 :])
        return replace(self, plates=tuple(few if own == plate else own for own in self.plates), shape=shape, **taken)

    def given(self, values: Mapping[Site, Tensor], shape: Sequence[int]) -> "Term":
        """The first entries, up to `shape`, with the latents at values that broadcast to it."""
        parts = self.cells and self.places, self.columns, self.codes, self.weight, self.base
        picked = (self._at(part, values, shape) for part in parts)
        return Term(self.name, (), self.plates, tuple(shape), self.axes, self.cells, *picked)

    def _at(self, tensor: Any, values: Mapping[Site, Tensor], shape: Sequence[int]) -> Any:
        if tensor is None:
            return None
        lead = tensor.shape[: len(self.scope) + len(shape)]
        index = [values[latent] * (size > 1) for latent, size in zip(self.scope, lead, strict=False)]
        for axis, (size, most) in enumerate(zip(lead[len(self.scope) :], shape, strict=True)):
            index.append(torch.arange(min(size, most)).view(-1, *[1] * (len(shape) - axis - 1)))
        return tensor[tuple(index)]

    def statistics(self, weights: Tensor, forms: Forms) -> Part:
        """Sum T(x) by cell. `weights` is the derivative of the log-likelihood by the factor, in any shape that has."""
        if self._summed:
            kept = iter(weights.shape[weights.dim() - len(self.axes) :])
            lead = weights.shape[: 1 + len(self.scope)]
            sizes = [next(kept) if axis in self.axes else 1 for axis in range(len(self.shape))]
            whole = [size if axis in self.axes else self.shape[axis] for axis, size in enumerate(sizes)]
            weights = weights.reshape(*lead, *sizes).expand(*lead, *whole)
        return self.summed(weights, forms)

    def summed(self, weights: Tensor, forms: Forms) -> Part:
        """The same, from the derivative by `entries`."""
        cells = self.cells
        assert cells is not None
        if self.weight is not None:
            weights = weights * self.weight
        starts = len(weights)
        if self.codes is not None:
            places = self._coded_places
            flat = weights.sum_to_size(starts, *places.shape).reshape(starts, -1)
            total = flat.new_zeros(starts, cells.size * cells.width).index_add_(1, places.flatten(), flat)
            return Part(cells, None, Totals(total.view(starts, *cells.shape, cells.width)))
        assert self.columns is not None
        shape = cells.shape if self.cell is None else self.cell.shape
        weights = weights.expand(starts, *broadcast_shape(weights.shape[1:], shape))
        return self.part((Moments if cells.quadratic else Totals).of(weights, self.columns, shape))

    def part(self, found: Statistics) -> Part:
        """From statistics in the shape of `cell`."""
        assert self.cells is not None
        if self.cell is None:
            return Part(self.cells, None, found)
        flat = (part.reshape(len(part), -1, *part.shape[1 + self.cell.dim() :]) for part in found)
        return Part(self.cells, self._listed, type(found)(*flat))

    @cached_property
    def _listed(self) -> Tensor | None:
        """`cell` as a list, or None if that is simply all the cells."""
        assert self.cells is not None and self.cell is not None
        listed = self.cell.flatten()
        return None if self.cells.shape == listed.shape and listed.equal(torch.arange(len(listed))) else listed


def gather(parts: Sequence[Part]) -> dict[Cells, Statistics]:
    """Add up the statistics of each set of cells."""
    by_cells: dict[Cells, list[Part]] = {}
    for part in parts:
        by_cells.setdefault(part.cells, []).append(part)
    return {cells: _joined(cells, some) for cells, some in by_cells.items()}


def _joined(cells: Cells, parts: list[Part]) -> Statistics:
    if len(parts) == 1 and parts[0].cell is None:
        return parts[0].statistics
    kind = type(parts[0].statistics)
    if kind is Totals and all(part.cell is None for part in parts):
        return Totals(sum((part.statistics[0] for part in parts[1:]), parts[0].statistics[0]))
    cell = torch.cat([torch.arange(cells.size) if part.cell is None else part.cell for part in parts])
    ranks = (1 + (len(cells.shape) if part.cell is None else 1) for part in parts)
    flat = (
        [own.reshape(len(own), -1, *own.shape[rank:]) for own in part.statistics]
        for part, rank in zip(parts, ranks, strict=True)
    )
    listed = kind(*(torch.cat(same, 1) for same in zip(*flat, strict=True)))
    return kind(*(part.view(len(part), *cells.shape, *part.shape[2:]) for part in listed.pooled(cell, cells.size)))
