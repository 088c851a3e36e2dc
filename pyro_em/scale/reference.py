"""The plan that every chunk's own plan is matched to."""

import torch
from torch import Tensor

from ..planning import Plan, make_plan, require_fittable
from ..planning.cost import seconds_a_pass
from ..planning.independence import agree, probe
from ..planning.links import distinct
from ..planning.pieces import (
    BLOCK_SECONDS,
    anchors_of,
    plan_like,
)
from ..planning.quadrature import Quadrature
from ..program import Program
from .chunks import Chunk, joined
from .table import Table, renumbered

CHUNK_BYTES = 2**24
_MOST_CODES, _MOST_COLUMNS, _FEW = 256, 64, 16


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
            self.anchored = torch.cat([anchors_of(self.plan), new_codes(rows, rows[:0])]).unique()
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


def _weights(program: Program, rows: Chunk) -> Tensor | None:
    if rows.weights is not None and rows.weights.shape != (program.rows,):
        raise ValueError(f"`weights` has shape {tuple(rows.weights.shape)}, but the model has {program.rows} rows")
    return rows.weights


def new_codes(chunk: Chunk, known: Chunk) -> Tensor:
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
