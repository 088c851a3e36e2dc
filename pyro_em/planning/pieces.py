"""A plan for some of the rows, speaking the θ and the cells of a reference plan for the same model.

A plan's cells come from the rows that it saw. Two cells are the same if the same parameter entries and constants stand
in them, so a piece may hold its cells in any order, and lack some.
"""

import copy
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..families import Statistics
from ..families.base import AT_FLOOR
from ..posteriors import Cells, gather
from ..posteriors.terms import Part
from ..program import Program
from .build import make_plan
from .closed import ClosedBlock
from .cost import seconds_a_pass
from .gradient_steps import Objective
from .links import distinct, row_keys
from .plan import Expectation, Plan
from .quadrature import Quadrature

BLOCK_SECONDS = 0.02  # of a pass, by `seconds_a_pass`; cost and memory grow together, so this bounds both
MOST_ANCHORS = 8192


class Unmatched(Exception):
    """The piece has a cell that the reference lacks, or fits some parameter in another way."""

    def __init__(self, site: str) -> None:
        self.site = site


class Piece:
    """`by_row` says that the numeric block's statistics stay here, since its cells differ from row to row."""

    def __init__(self, reference: Plan, plan: Plan, by_row: bool, anchors: int = 0) -> None:
        if _outline(reference) != _outline(plan) or not (by_row or same_numeric_cells(reference, plan)):
            raise Unmatched(plan.program.sites[-1].name)
        self.plan, self.by_row, self.rows = plan, by_row, plan.program.rows - anchors
        self._targets: dict[Cells, tuple[Cells, Tensor | None]] = {}
        tables, free = reference.split(torch.arange(reference.size)[None])
        places = []
        for ours, theirs, some in zip(plan.blocks, reference.blocks, tables, strict=True):
            cell = _positions(ours, theirs)
            self._targets[ours.cells] = (
                theirs.cells,
                None if torch.equal(cell, torch.arange(theirs.cells.size)) else cell,
            )
            places += [table[0, cell].flatten() for table in some.values()]
        if not by_row:
            pairs = zip(numeric_cells(plan), numeric_cells(reference), strict=True)
            self._targets |= {ours: (theirs, None) for ours, theirs in pairs}
        self._places = torch.cat([*places, free[0]])
        self._numeric = copy.copy(plan.numeric)
        self._numeric.log_prior = None  # the reference counts it, once
        self._starts = max(1, int(BLOCK_SECONDS / seconds_a_pass(plan)))
        self._last: tuple[Tensor, Expectation] | None = None

    def blocks(self, starts: int) -> list[slice]:
        """The starts, in groups that may be evaluated together."""
        size = starts if self.plan.all_in_kernel and starts <= 64 else self._starts
        return [slice(first, first + size) for first in range(0, starts, size)]

    def _expect(self, theta: Tensor) -> Expectation:
        if self._last is None or not torch.equal(self._last[0], theta):
            self._last = None
            with torch.no_grad():
                self._last = theta.clone(), self.plan.expect(theta[:, self._places])
        return self._last[1]

    def sums(self, theta: Tensor) -> tuple[Tensor, dict[Cells, Statistics]]:
        """For each start its log-likelihood, its rounding and whether it collapsed here; and the statistics."""
        totals, statistics = zip(*(self._sums(theta[block]) for block in self.blocks(len(theta))), strict=True)
        if len(totals) == 1:
            return totals[0], statistics[0]
        return torch.cat(totals), {
            cells: type(first)(*map(torch.cat, zip(*(some[cells] for some in statistics), strict=True)))
            for cells, first in statistics[0].items()
        }

    def _sums(self, theta: Tensor) -> tuple[Tensor, dict[Cells, Statistics]]:
        found = self._expect(theta)
        collapsed = (self._sharpness(found) > AT_FLOOR) & self.by_row
        totals = [found.log_likelihood, torch.full_like(found.log_likelihood, found.rounding), collapsed.double()]
        parts = [Part(*target, _whole(found.statistics[cells], len(theta))) for cells, target in self._targets.items()]
        return torch.stack(totals, 1), gather(parts)

    def _sharpness(self, found: Expectation) -> Tensor:
        count = len(self._numeric.sources)
        return found.sharpness[:, -count:].amax(1) if count else torch.zeros(len(found.sharpness))

    def expected(self, theta: Tensor, floored: bool) -> Objective:
        """The numeric block's expected log-density under the posterior at θ, as a function of its vector."""
        found = self._expect(theta)
        limit = self._sharpness(found).clamp(min=1) if floored else torch.tensor(torch.inf)
        return self._numeric.objective(found.statistics, limit)


def plan_like(reference: Plan, program: Program, weights: Tensor | None, general: bool = False) -> Plan:
    """A plan for other rows of the same model, on the reference's grid if that has one."""
    if isinstance(reference, Quadrature):
        return replace(reference.ladder, program=program, weights=weights, plans={}).plan(reference.level)
    return make_plan(program, weights, general)


def _whole(statistics: Statistics, starts: int) -> Statistics:
    return type(statistics)(*(part.expand(starts, *part.shape[1:]) for part in statistics))


def added(first: Mapping[Cells, Statistics], second: Mapping[Cells, Statistics]) -> dict[Cells, Statistics]:
    """The statistics of both sets of rows."""
    parts = [Part(cells, None, own) for some in (first, second) for cells, own in some.items()]
    return gather(parts) if first else dict(second)


def scaled(statistics: Mapping[Cells, Statistics], factor: float) -> dict[Cells, Statistics]:
    """The statistics with each row counted `factor` times."""
    return {
        cells: type(own)(*(part if name == "mean" else part * factor for name, part in own._asdict().items()))
        for cells, own in statistics.items()
    }


def same_numeric_cells(first: Plan, second: Plan) -> bool:
    """Whether two plans for different rows have the same numeric cells, so that their statistics add."""
    shapes = [[(cells.shape, cells.width) for cells in numeric_cells(plan)] for plan in (first, second)]
    if shapes[0] != shapes[1] or first.reasons.keys() != second.reasons.keys():
        return False
    generator, numeric = torch.Generator().manual_seed(0), first.numeric
    params = {name: item.nudged(item.value, generator)[None] for name, item in first.program.free.items()}
    with torch.no_grad():
        forms = [plan.numeric.forms(params, 1)[0].values() if numeric.sources else () for plan in (first, second)]
    parts = [[part for form in some for part in form] for some in forms]
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-12, 0) for a, b in zip(*parts, strict=True))


def witnesses(plan: Plan) -> Tensor:
    """A few rows that between them show every closed cell and every covariate of the plan."""
    found = [torch.arange(min(plan.program.rows, 2))]
    for draft in (draft for block in plan.blocks for draft in block.drafts):
        term = draft.term
        if draft.plate not in term.plates or term.cell is None:
            continue
        axis = len(term.scope) + term.axes[term.plates.index(draft.plate)]
        cell = term.cell.movedim(axis, 0)
        found.append(distinct(cell.flatten())[0] // cell[0].numel())
        for columns in term.blocks if "coef" in draft.entries else ():
            assert columns is not None
            columns = columns.movedim(axis, 0)
            found.append(columns.abs().reshape(len(columns), -1, columns.shape[-1]).amax(1).argmax(0))
    return torch.cat(found).unique()


def anchors_of(plan: Plan) -> Tensor:
    """Rows to add to any others, with a weight of 0, so that a plan for those is built as this one is."""
    found = witnesses(plan)
    return found if len(found) <= MOST_ANCHORS else found[:2]


def with_anchors(rows: Tensor, weights: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Indices for a plate, and their weights.

    Each comes once and in order, because `pyro.subsample` ignores indices that are not fewer than the plate's size.
    """
    indices, places = torch.cat([rows, anchors]).unique(return_inverse=True)
    return indices, weights.new_zeros(len(indices)).index_add_(0, places[: len(rows)], weights)


def numeric_cells(plan: Plan) -> list[Cells]:
    """The cells of the numeric block."""
    return [term.cells for source in plan.numeric.sources for term in source.terms if term.cells is not None]


def _outline(plan: Plan) -> Sequence:
    blocks = [(block.family, [link.shape[1:] for link in block.links.values()]) for block in plan.blocks]
    return blocks, list(plan.numeric.packing.shapes.items())


def _keys(block: ClosedBlock) -> Tensor:
    """An integer for each cell, from what stands in it."""
    columns = []
    for link in block.links.values():
        keys = link.constants.view(torch.long).clone()
        for source, places, entries in link.runs:
            keys[places] = entries + (zlib.crc32(repr((source.parameter, source.chain)).encode()) << 31)
        columns.append(keys.view(block.cells.size, -1))
    return row_keys(torch.cat(columns, 1))


def _positions(block: ClosedBlock, reference: ClosedBlock) -> Tensor:
    keys, among = _keys(block), _keys(reference)
    if torch.equal(keys, among):
        return torch.arange(len(keys))
    ordered, order = among.sort(stable=True)
    found = torch.searchsorted(ordered, keys).clamp(max=len(among) - 1)
    if (new := ordered[found] != keys).any():
        raise Unmatched(next(draft.site.name for draft in block.drafts if new[draft.term.cell].any()))
    return order[found]
