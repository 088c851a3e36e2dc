"""One pass that checks the model on every chunk, and grows the reference until it holds every cell of the data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..errors import DataError, IntractableError
from ..planning import Plan
from ..planning.independence import agree
from ..planning.pieces import (
    MOST_ANCHORS,
    Piece,
    Unmatched,
    same_numeric_cells,
    witnesses,
)
from ..program.separability import dependent_rows
from ..progress import Progress
from .chunks import Chunk
from .reference import Reference, new_codes
from .series import require_harmless_cut, require_plate_of_series
from .table import PURPOSE, Table

_MOST_ROUNDS = 3
Planned = tuple[Plan, int]  # and how many of its last rows are anchors
Measure = Callable[[Plan, Tensor | None], float]  # of a plan and its weights, to be summed over the chunks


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
        require_plate_of_series(reference.plan)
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
        require_harmless_cut(reference)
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
            if not self.table.ragged and len(new := new_codes(chunk, self.reference.rows)):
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
