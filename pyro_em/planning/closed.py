"""Blocks of cells with a closed-form M-step. The fit iterates on their tables, not on the parameters."""

import math
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..families import Form, Layout, Statistics, Tables
from ..posteriors import Cells
from ..posteriors.affine import Affine
from ..program import broadcast_shape
from .drafts import Draft
from .entries import Pool, Unsuitable
from .floors import floor_factor, spread_and_floor, statistics_sample
from .links import Link, distinct, row_keys


def block_key(draft: Draft, pool: Pool) -> tuple:
    """Drafts with the same key share a block, which spares a step the cost of many small operations."""
    lead = len(draft.term.scope) + len(draft.term.shape)
    return (
        draft.family,
        draft.matrix,
        floor_factor(draft.term),
        isinstance(draft.term, Affine) and not any(pool.bare(entries.ids).any() for entries in draft.entries.values()),
        *(entries.ids.shape[lead:] for entries in draft.entries.values()),
    )


class ClosedBlock:
    """The distinct cells of some drafts. It sets each draft's `term.cells` and `term.cell`."""

    def __init__(self, drafts: Sequence[Draft], pool: Pool, priors: Mapping[str, Any]) -> None:
        self.drafts, self.family = drafts, drafts[0].family
        shapes, ids = zip(*map(_cell_ids, drafts), strict=True)
        listed = {name: torch.cat([some[name] for some in ids]) for name in self.family.domains}
        first, cell = distinct(row_keys(torch.cat([part.reshape(len(part), -1) for part in listed.values()], 1)))
        self.cells = Cells((len(first),), drafts[0].width, self.family.quadratic)
        for draft, shape, own in zip(drafts, shapes, cell.split(list(map(math.prod, shapes))), strict=True):
            term, own = draft.term, own.view(shape)
            if (
                draft.row_place is not None
                and shape[axis := len(term.scope) + term.shape.index(len(draft.row_place))] > 1
            ):
                own = own.index_select(axis, draft.row_place)
            term.cells, term.cell = self.cells, own
        self.links = {
            name: Link(
                self.family, name, drafts[0].matrix, part[first], [d.entries[name] for d in drafts], pool, priors
            )
            for name, part in listed.items()
        }
        self.cells.constant = not any(link.runs for link in self.links.values())
        self.sizes = [math.prod(link.shape) for link in self.links.values()]
        self._pool, self._alternate = pool, self._location_depends_on_scale()
        if self.family.has_floor:
            block = weakref.proxy(self)  # a cycle would keep the data alive until the collector came
            self.cells.find_floor = lambda: block._scales[1]

    @cached_property
    def units(self) -> Tables:
        """See `Family.units`."""
        return self.family.units(self._scales[0], self._responses) if self.family.has_floor else {}

    @cached_property
    def _layout(self) -> Layout:
        return Layout({name: link.tie for name, link in self.links.items()}, self.cells.floor, self._alternate)

    def _location_depends_on_scale(self) -> bool:
        if not self.family.quadratic:
            return False
        location, scale = self.links.values()
        if not location.runs:
            return False
        rows, scales = location.bare.view(self.cells.size, -1), row_keys(scale.ids.view(self.cells.size, -1))
        free = rows > 0
        mixed = location.tie.entry is not None and len((rows + scales[:, None])[free].unique()) > location.free
        if scale.matrix:
            whole = len(row_keys(rows)[free.any(1)].unique()) * rows.shape[1] == location.free
            if mixed or not whole or not torch.equal(free.any(1), free.all(1)):
                name = location.runs[0][0].parameter
                raise Unsuitable(f"{name!r} is a mean that is tied in part, or across different covariances", name)
        return bool(scale.runs) and (mixed or location.tie.prior is not None)

    @cached_property
    def _scales(self) -> tuple[Tensor, Tensor]:
        """The data's spread and the floor, each of shape (cells, columns)."""
        size, width = self.cells.size, self.cells.width
        alike: dict[tuple, list] = {}  # the sites of a sequential plate are one column between them
        for draft in self.drafts:
            term = draft.term
            assert term.cell is not None
            sample = statistics_sample(term, draft.plate, draft.row_weights)
            alike.setdefault((sample[2], term.cell.shape, term.cell.numpy().tobytes()), []).append((term.cell, *sample))
        found = torch.full((2, size, width), math.inf, dtype=torch.float64)
        scale = list(self.links.values())[-1]
        for samples in alike.values():
            cells, values, weights, shapes = zip(*samples, strict=True)
            both = torch.stack(spread_and_floor(torch.cat(values), torch.cat(weights), bool(scale.matrix)))
            both = both.view(2, *shapes[0], width).expand(2, *cells[0].shape, width).reshape(2, -1, width)
            found.scatter_reduce_(1, cells[0].reshape(1, -1, 1).expand(both.shape), both, "amin")
        spread, floor = found[0], found[1].clone()
        own = slice(-self._responses, None)
        if "coef" in self.links or any(draft.term.integrals for draft in self.drafts):
            # Residuals can be far finer than the gaps between responses.
            floor = floor[:, own].clamp(max=1e-6 * spread[:, own]).clamp(min=1e-9 * spread[:, own])
            floor = torch.nn.functional.pad(floor * floor_factor(self.drafts[0].term), (width - self._responses, 0))
        if scale.tie.entry is not None:
            shared = distinct(row_keys(scale.ids.view(size, -1)))[1][:, None].expand(size, width)
            floor = floor.scatter_reduce(0, shared, floor, "amin", include_self=False).gather(0, shared)
        if self.family.quadratic:  # a floor above the start would make the first step fall
            start = scale.table({name: item.value[None] for name, item in self._pool.parameters.items()}, 1)[0]
            start = start.diagonal(0, -2, -1) if scale.matrix else start[:, None]
            floor[:, own] = torch.where((start > 0) & (start < floor[:, own] * (1 - 1e-6)), start * 1e-3, floor[:, own])
        return spread, floor

    @property
    def _responses(self) -> int:
        """How many of the last columns of T(x) are no covariates."""
        if "coef" not in self.links:
            return self.cells.width
        return self.links["tril"].shape[-1] if "tril" in self.links else 1

    def tables(self, parts: Sequence[Tensor]) -> dict[str, Tensor]:
        """The tables, from their flat pieces of the fit's state."""
        return {name: part.view(-1, *link.shape) for (name, link), part in zip(self.links.items(), parts, strict=True)}

    def estimate(self, statistics: Statistics, tables: Tables) -> Tables:
        """The M-step."""
        return tables if self.cells.constant else self.family.estimate(statistics, tables, self._layout)

    def sharpness(self, tables: Tables, form: Form) -> Tensor | None:
        """For each cell whose spread is fitted, a number that is 1 at the floor: shape (starts, cells)."""
        scale = list(self.links.values())[-1]
        if not self.family.has_floor or not scale.runs:
            return None
        sharpness = self.family.sharpness(tables, form, self.cells.floor)
        assert sharpness is not None
        return sharpness if scale.tie.held is None else sharpness * ~scale.held.view(self.cells.size, -1).all(1)


def _cell_ids(draft: Draft) -> tuple[tuple[int, ...], dict[str, Tensor]]:
    """The shape over which the draft's cells vary, and each argument's numbers as (cells, *event)."""
    lead = len(draft.term.scope) + len(draft.term.shape)
    ids = {name: entries.ids for name, entries in draft.entries.items()}
    shape = broadcast_shape(*(part.shape[:lead] for part in ids.values()))
    return shape, {
        name: part.expand((*shape, *part.shape[lead:])).reshape(-1, *part.shape[lead:]) for name, part in ids.items()
    }


def require_one_role(blocks: Sequence[ClosedBlock], pool: Pool, priors: Mapping[str, Any]) -> None:
    """Each entry of a parameter must stand in one argument, behind one map; and, under a prior, in some argument."""
    uses: dict[str, Tensor] = {}
    for link in (link for block in blocks for link in block.links.values()):
        for source, _, entries in link.runs:
            assert source.parameter is not None
            used = torch.zeros(source.size, dtype=torch.long).index_fill_(0, entries, 1)
            uses[source.parameter] = uses.get(source.parameter, 0) + used
    for name, count in uses.items():
        if count.max() > 1:
            raise Unsuitable(f"{name!r} has an entry with two roles, or behind two maps", name)
        if name in priors and count.min() == 0:
            raise Unsuitable(f"{name!r} has an entry that only its prior uses", name)
