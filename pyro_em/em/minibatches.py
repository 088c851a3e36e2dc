"""The data as a search sees it, and the case in which it is all in one plan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..planning import Plan
from ..planning.cost import seconds_a_pass
from ..planning.independence import agree, probe
from ..planning.pieces import Piece, Unmatched, anchors_of, plan_like, same_numeric_cells, with_anchors
from ..planning.pooled import Pooled
from ..program.loading import reread
from ..program.separability import dependent_rows
from ..ranks import Ranks
from .subset import small_plan


class Data(Protocol):
    """What a search needs of the data besides the plan."""

    ranks: Ranks

    def seconds_a_pass(self) -> float:
        """As `planning.cost` counts them."""

    def small_plan(self) -> Plan | None:
        """A plan for some of the rows, on which starts can be raced; None if the data is small or cannot be cut."""

    def minibatches(self, size: int) -> Iterator[Pooled]:
        """Each row once, about `size` at a time; nothing if one minibatch would hold them all."""


class Held:
    """Data in memory."""

    def __init__(self, plan: Plan, weights: Tensor | None) -> None:
        self.plan, self.weights, self.ranks = plan, weights, Ranks()

    def seconds_a_pass(self) -> float:
        return seconds_a_pass(self.plan)

    def small_plan(self) -> Plan | None:
        return small_plan(self.plan, self.weights)

    def minibatches(self, size: int) -> Iterator[Pooled]:
        plan, rows = self.plan, self.plan.program.rows
        if size >= rows or (plan.has_chains and plan.program.row_plate is None):  # as SVI, which takes those whole
            return
        anchors = anchors_of(plan)
        by_plate, by_row = self._way(anchors, size)
        for chosen in torch.randperm(rows).tensor_split(-(-rows // size)):
            chosen = chosen.sort().values
            weights = torch.ones(len(chosen)) if self.weights is None else self.weights[chosen]
            with suppress(Unmatched):  # the full passes that follow will see these rows
                piece = Piece(plan, self._plan_on(*with_anchors(chosen, weights, anchors), by_plate), by_row)
                yield Pooled(plan, [piece].__iter__, by_row, rows, self.ranks, len(chosen))

    def _plan_on(self, rows: Tensor, weights: Tensor, by_plate: bool) -> Plan:
        program = self.plan.program
        assert program.row_plate is not None
        if not by_plate:
            return plan_like(self.plan, reread(program, program.take(rows)), weights)
        call = replace(program.call, subsamples={program.row_plate.name: rows})
        # Pyro scales a subsample, which the weights undo.
        return plan_like(self.plan, reread(program, call), weights * len(rows) / program.rows)

    def _way(self, anchors: Tensor, size: int) -> tuple[bool, bool]:
        """Whether rows are chosen through the plate, rather than cut from the arguments; and `by_row`."""
        program, (params, whole) = self.plan.program, probe(self.plan)
        some = torch.randperm(program.rows)[: min(program.rows // 2, 61)]
        # In no order, so that a use of the position shows. `pyro.subsample` needs fewer than all the rows.
        rows, runs = torch.cat([some, anchors[~torch.isin(anchors, some)]])[: program.rows - 1], False
        for by_plate in (False, True) if program.row_plate is not None else ():
            with suppress(RuntimeError, ValueError, IndexError):
                part = self._plan_on(rows, (torch.arange(len(rows)) < len(some)).double(), by_plate)
                found = part.pointwise(params)[0] * (len(rows) / program.rows if by_plate else 1)
                if agree(found, whole[rows]):
                    return by_plate, not same_numeric_cells(self.plan, part)
                runs |= len(found) == len(rows)
        if runs:
            raise dependent_rows(program, "taking minibatches")
        raise ValueError(
            f"batch_size={size}: the model cannot be run on some of its {program.rows} independent rows alone. Pass "
            "the data as arguments and size one plate by them, or index them with the plate's subsample; or drop "
            "`batch_size`."
        )
