"""A reference plan that holds every cell of the data, found by one pass that also checks the model on every chunk."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import DataError, IntractableError
from ..planning import Plan, make_plan, require_fittable
from ..planning.cost import seconds_a_pass
from ..planning.independence import agree, probe
from ..planning.links import distinct
from ..planning.pieces import (
    BLOCK_SECONDS,
    MOST_ANCHORS,
    Piece,
    Unmatched,
    anchors_of,
    plan_like,
    same_numeric_cells,
    witnesses,
)
from ..planning.quadrature import Quadrature
from ..program import Program
from ..program.separability import dependent_rows
from ..progress import Progress
from .chunks import Chunk, joined
from .table import PURPOSE, Table, last_observed, renumbered

CHUNK_BYTES = 2**24
_MOST_CODES, _MOST_COLUMNS, _MOST_ROUNDS, _FEW = 256, 64, 3, 16
Planned = tuple[Plan, int]  # and how many of its last rows are anchors
Measure = Callable[[Plan, Tensor | None], float]  # of a plan and its weights, to be summed over the chunks


class Reference:
    """The plan for the sample and some `extra` rows.

    A few of its rows, the anchors, go with every chunk at a weight of 0. They make the chunk's plan come out like this
    one though it lacks a rater or a category, and their densities show whether the model has kept its meaning.
    """

    def __init__(self, table: Table, extra: list[Chunk], general: bool, level: int | None, together: bool = True):
        self.table, self.extra, self.general = table, extra, general
        self.rows = rows = joined([table.sample, *extra])
        program = table.agreed(rows) if together else table.read(rows)
        require_fittable(program)
        with renumbered(rows):
            plan = make_plan(program, _weights(program, rows), general)
        self.plan = plan.ladder.plan(level) if isinstance(plan, Quadrature) and level is not None else plan
        self.level = getattr(self.plan, "level", None)  # of the grid, on which all the chunks must agree
        if extra:
            self._take_floors_from_sample()
        self.params, self.pointwise = probe(self.plan)
        self.anchored = self.anchors = None
        if not table.ragged:
            self.anchored = torch.cat([anchors_of(self.plan), _new_codes(rows, rows[:0])]).unique()
            self.anchors = rows[self.anchored].weightless()
        # Where no column holds codes and no cell follows the rows, there is nothing that a chunk could lack.
        plain = self.anchors is not None and len(self.anchors) <= 2 and not extra
        self._bare = plain and not table.source.streamed and all("coef" not in b.links for b in self.plan.blocks)

    def _take_floors_from_sample(self) -> None:
        """It has the rows that a fit in memory takes them from; the extra rows are extremes."""
        alone = self.plan_on(joined([self.table.sample, *(chunk.weightless() for chunk in self.extra)]))
        for ours, theirs in zip(self.plan.blocks, alone.blocks, strict=False):
            if ours.cells.floor is not None and theirs.cells.shape == ours.cells.shape:
                ours.cells.floor.copy_(theirs.cells.floor)  # type: ignore[arg-type]

    def anchor(self, chunk: Chunk) -> Chunk:
        """The chunk, and after it the anchors if it needs them."""
        bare = self._bare and len(chunk) > _FEW
        return chunk if self.anchors is None or bare else joined([chunk, self.anchors])

    def keeps_meaning(self, rows: Chunk, pointwise: Tensor, size: int) -> bool:
        """Whether `rows`, of which `size` are not anchors, have the densities that they would have among the sample."""
        assert self.anchored is not None
        if len(pointwise) != len(rows):
            return False
        if len(rows) > size:
            return agree(pointwise[size:], self.pointwise[self.anchored])
        few = self.anchor(rows[-_FEW:])
        again = self.plan_on(few).pointwise(self.params)[0]
        return agree(again[:_FEW], pointwise[-_FEW:]) and self.keeps_meaning(few, again, _FEW)

    def plan_on(self, anchored: Chunk) -> Plan:
        program = self.table.reread(self.plan.program, anchored)
        with renumbered(anchored):
            return plan_like(self.plan, program, _weights(program, anchored), self.general)

    def chunk_rows(self) -> int | None:
        """How many rows to plan at once; None for a batch at a time."""
        table = self.table
        if self.anchors is None:
            return None
        rows = CHUNK_BYTES * table.rows // table.size if table.source.streamed or table.source.mapped else table.rows
        if not self.plan.all_in_kernel:
            rows = min(rows, int(BLOCK_SECONDS / seconds_a_pass(self.plan) * len(self.rows)))
        return max(rows, 4 * len(self.anchors))


@dataclass
class Findings:
    """What one rank's pass found."""

    extra: list[Chunk]
    general: bool
    by_row: bool = False
    settled: bool = True  # every chunk suited the reference as it was
    rows: int = 0
    measure: float = 0.0
    units: list[set[float]] = field(default_factory=list)  # under `ragged`: the values that each part's density took


def survey(
    table: Table, measure: Measure, progress: Progress, level: int | None
) -> tuple[Reference, Findings, list[Planned] | None]:
    """The reference; the findings of all the ranks together; and this rank's plans, if they are worth keeping."""
    reference = Reference(table, [], False, level)
    if not all(agree(reference.pointwise, theirs) for theirs in table.ranks.share(lambda: reference.pointwise)):
        raise ValueError("the ranks give the same rows different densities: all must run the same model and constants")
    apart = table.ragged and (sum(count.batches for count in table.counts) > 1 or table.source.rest is not None)
    if apart:
        _require_plate_of_series(reference.plan)
    for turn in range(_MOST_ROUNDS + 1):
        own_pass = _Pass(reference, measure)
        found = table.ranks.share(functools.partial(own_pass.run, progress))
        extra = [*reference.extra, *(chunk for own in found for chunk in own.extra)]
        settled = all(own.settled for own in found)
        general = any(own.general for own in found) or (turn == _MOST_ROUNDS - 1 and not settled)
        reference = Reference(table, extra, general, reference.level)  # which also puts the random numbers back
        if settled:
            break
    _require_data_in_batches(reference, found)
    if apart and table.joinable:
        _require_harmless_cut(reference)
    by_row = any(own.by_row for own in found) and bool(reference.plan.numeric.sources)
    totals = sum(own.rows for own in found), sum(own.measure for own in found)
    current = settled and not any(own.extra for own in found)
    return reference, Findings(extra, general, by_row, True, *totals), own_pass.plans if current else None


class _Pass:
    def __init__(self, reference: Reference, measure: Measure) -> None:
        self.reference, self.table, self.measure = reference, reference.table, measure
        self.found = Findings([], reference.general)
        self.plans: list[Planned] | None = [] if self.table.can_keep else None

    def run(self, progress: Progress) -> Findings:
        for chunk in self.table.source.chunks(self.reference.chunk_rows()):
            if not self.table.ragged and len(new := _new_codes(chunk, self.reference.rows)):
                self._grow(chunk[new])
            self._inspect(chunk)
            progress.show(self.found.rows)
        return self.found

    def _grow(self, rows: Chunk | None) -> None:
        """Add rows to the reference, or with None give up closed forms."""
        added = [] if rows is None else [rows]
        self.found.extra += added
        self.found.general |= rows is None
        old = self.reference
        self.reference = Reference(self.table, old.extra + added, self.found.general, old.level, together=False)

    def _inspect(self, chunk: Chunk) -> None:
        reference, found = self.reference, self.found
        rows = reference.anchor(chunk)
        try:
            plan = reference.plan_on(rows)
        except (ValueError, RuntimeError, TypeError) as error:
            error.add_note(
                f"This was in the part of the data from row {int(chunk.places[0])}, with arrays of shapes "
                f"{rows.shapes()}. The parameters were made on a sample of shapes "
                f"{reference.rows.shapes()}, and their own shapes may not follow the number of rows."
            )
            raise
        if unknown := sorted(plan.program.parameters.keys() ^ reference.plan.program.parameters.keys()):
            raise IntractableError(f"the parameter {unknown[0]!r} exists for some of the data only; declare it for all")
        self._check(plan, rows, len(chunk))
        try:
            Piece(reference.plan, plan, by_row=True)
        except Unmatched as unmatched:
            if reference.general:
                raise IntractableError(
                    f"the shapes of the parameters of site {unmatched.site!r} follow the data, so {PURPOSE} is not "
                    "possible. Size them by constants, or fit the data in memory."
                ) from None
            new = witnesses(plan) if not self.table.ragged else torch.empty(0, dtype=torch.long)
            new = new[new < len(chunk)]
            # Constants that differ by row, such as known deviations, make a cell of every row.
            self._grow(chunk[new] if 0 < len(new) <= MOST_ANCHORS - len(reference.anchors or ()) else None)
            found.settled = False
        found.by_row = found.by_row or not same_numeric_cells(reference.plan, plan)
        found.rows += plan.program.rows - (len(rows) - len(chunk))
        found.measure += self.measure(plan, rows.weights)
        if self.plans is not None:
            self.plans.append((plan, len(rows) - len(chunk)))

    def _check(self, plan: Plan, rows: Chunk, size: int) -> None:
        reference, program = self.reference, self.reference.plan.program
        pointwise = plan.pointwise(reference.params)[0]
        if reference.anchored is None:
            parts = pointwise.split([unit.rows for unit in plan.program.units])
            self.found.units = self.found.units or [set() for _ in parts]
            for values, part in zip(self.found.units, parts, strict=False):
                values.update([float(part.sum())][: 2 - len(values)])
        elif not reference.keeps_meaning(rows, pointwise, size):
            raise dependent_rows(program, PURPOSE)
        self.table.require_same_constants(program, reference.rows, plan.program, rows)


def _weights(program: Program, rows: Chunk) -> Tensor | None:
    if rows.weights is not None and rows.weights.shape != (program.rows,):
        raise ValueError(f"`weights` has shape {tuple(rows.weights.shape)}, but the model has {program.rows} rows")
    return rows.weights


def _require_data_in_batches(reference: Reference, found: list[Findings]) -> None:
    """Observations that the model holds itself, or that are in `model_kwargs`, would count once for every batch."""
    units = reference.plan.program.units
    lists = [own.units for own in found if own.units]
    if not lists or any(len(own) != len(units) for own in lists):
        return
    fixed = [len(set().union(*values)) == 1 for values in zip(*lists, strict=True)]
    for unit, constant in zip(units, fixed, strict=True):
        if constant and not all(fixed) and not unit.sites[-1].loops:
            raise DataError(
                unit.sites[-1].name,
                "it observes the same values in every batch or shard, so they would be counted again for each. "
                "Observe them in one alone, under a `poutine.mask` that the others turn off.",
            )


def _require_plate_of_series(plan: Plan) -> None:
    """A model with no plate over series has one, and nothing says whether the batches continue it or start anew."""
    for unit in plan.view.units:
        if unit.timeline and unit.plate is None and len(unit.timeline.lengths) == 1:
            sites = [site for strand in unit.timeline.strands for site in strand.members]
            if not any(site.loops for site in sites):
                raise _split_series(last_observed(sites))


def _require_harmless_cut(reference: Reference) -> None:
    """Batches that could be the pieces of one array must have the same likelihood apart as they would have joined."""
    rows, middle = reference.rows, len(reference.rows) // 2
    try:
        halves = [reference.plan_on(half).pointwise(reference.params) for half in (rows[:middle], rows[middle:])]
    except (ValueError, RuntimeError, IndexError):  # the model fixes that dimension, so they are not such pieces
        return
    if not agree(halves[0].sum() + halves[1].sum(), reference.pointwise.sum()):
        raise _split_series(last_observed(reference.plan.program.sites))


def _split_series(site: str) -> IntractableError:
    return IntractableError(
        f"site {site!r} takes the first dimension of its data as one series, which each batch or shard would start "
        "anew. If they are pieces of one series, join them and pass that as the argument. If they are separate series, "
        "say so in the model with `pyro.plate('series', len(y))`, and give each the shape (series, steps)."
    )


def _new_codes(chunk: Chunk, known: Chunk) -> Tensor:
    """Rows that show the whole numbers that `known` lacks in a column; of very many, the highest.

    A model may size a parameter or a plate by those, as in `rater.max() + 1`.
    """
    found = [torch.empty(0, dtype=torch.long)]
    for ours, theirs in zip(chunk.columns, known.columns, strict=True):
        width = ours[0].numel()
        groups = width if width <= _MOST_COLUMNS else 1
        for values, old in zip(ours.reshape(-1, groups).T, theirs.reshape(-1, groups).T, strict=True):
            codes = (old if len(old) else values).double()
            if (codes.nan_to_num() % 1).any():
                continue
            codes, old = codes[~codes.isnan()].unique(), old.double().nan_to_num(-torch.inf)
            values = values.double().nan_to_num(-torch.inf)
            if not len(old) or values.max() > old.max():
                found.append(values.argmax()[None] * groups // width)
            if len(codes) <= _MOST_CODES:
                new = (~torch.isin(values, old.unique()) & (values % 1 == 0)).nonzero()[:, 0]
                found.append(new[distinct(values[new])[0][:_MOST_CODES]] * groups // width)
    return torch.cat(found).unique()
