"""A table as a search sees it: a pooled plan, a subset for the starts, and minibatches."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..em import search, subset
from ..kernels import threads
from ..method import Options, Outcome
from ..planning import Plan
from ..planning.cost import seconds_a_pass
from ..planning.devices import on_device
from ..planning.pieces import Piece, Unmatched
from ..planning.pooled import Pooled
from ..planning.quadrature import Quadrature
from ..program import isolated
from ..progress import Progress
from . import sources
from .chunks import Chunk
from .survey import Measure, Planned, survey
from .table import Table

_STRIPES, _LONGEST_RUN = 256, 1024  # a minibatch from a file is a run of rows from each of many stripes of it


class Stream:
    """Making one takes a pass. So does each E-step of `plan`, which plans each chunk again unless it can keep them."""

    def __init__(
        self, table: Table, measure: Measure, progress: bool, device: torch.device | None, level: int | None = None
    ) -> None:
        self.table, self.ranks, self.source, self.device = table, table.ranks, table.source, device
        self._anew = functools.partial(Stream, table, measure, progress, device)
        with threads.borrowed(), Progress("Reading", progress and not self.ranks.rank, unit="rows") as shown:
            self.reference, found, plans = survey(table, measure, shown, level)
        self.rows, self.measure, self.by_row = found.rows, found.measure, found.by_row
        if not found.measure:
            raise ValueError("every row is missing or has a weight of 0, so there is nothing to fit")
        self._kept = self.ranks.own(lambda: self._keep(plans))
        self.plan = Pooled(self.reference.plan, self._pieces, self.by_row, self.rows, self.ranks)

    def _keep(self, plans: Iterable[Planned] | None) -> list[Piece] | None:
        if not self.table.can_keep:
            return None
        plans = map(self._plan_on, self.chunks()) if plans is None else plans
        return [self._matched(on_device(plan, self.device), anchors) for plan, anchors in plans]

    def _plan_on(self, chunk: Chunk) -> Planned:
        rows = self.reference.anchor(chunk)
        return self.reference.plan_on(rows), len(rows) - len(chunk)

    def piece(self, chunk: Chunk) -> Piece:
        """The chunk, planned."""
        try:
            planned = self._plan_on(chunk)
        except (ValueError, RuntimeError) as error:
            if self.source.rest is not None:
                error.add_note(
                    "The parameters have the shapes that the head of the stream gave them. If later rows bring new "
                    "codes, size the parameters by a constant, or give `batches` that can be iterated again."
                )
            raise
        return self._matched(*planned)

    def _matched(self, plan: Plan, anchors: int) -> Piece:
        try:
            return Piece(self.reference.plan, plan, self.by_row, anchors)
        except Unmatched as unmatched:
            if self.source.rest is None:
                raise ValueError(sources.CHANGED) from None
            raise ValueError(
                f"in later rows, site {unmatched.site!r} uses entries of the parameters, or constants, that it did not "
                f"in the head of the stream, on which the fit was planned. {sources.AGAIN}"
            ) from None

    def chunks(self) -> Iterator[Chunk]:
        """One pass over this rank's rows."""
        return self.source.chunks(self.reference.chunk_rows())

    def _pieces(self) -> Iterable[Piece]:
        return map(self.piece, self.chunks()) if self._kept is None else self._kept

    def settled(self, outcome: Outcome, options: Options) -> tuple["Stream", Outcome]:
        """As `em.search.settled`. The grid is judged on the reference's rows, and its error scaled up to all."""
        stream = self
        while isinstance(plan := stream.reference.plan, Quadrature) and not outcome.interrupted:
            level = self.ranks.first(lambda: plan.accurate_at(outcome.params).level)  # noqa: B023
            if level == plan.level or self.source.rest is not None:
                plan.error = self.ranks.first(lambda: plan.error) * stream.rows / plan.program.rows
                return stream, replace(outcome, status=f"{outcome.status}; by {plan.approximation}")
            stream, steps = self._anew(level), options.max_steps if outcome.converged else options.max_steps and 0
            again = replace(options, starts=1, batch_size=None, max_steps=steps)
            outcome = search(stream.plan, again, stream, start=outcome.params)
        return stream, outcome

    def pointwise(self, params: Mapping[str, Tensor]) -> Tensor:
        """The log-likelihood of each of this process's rows."""
        with isolated(0):
            found = [piece.plan.pointwise(params)[0, : piece.rows] for piece in self._pieces()]
        return torch.cat([torch.empty(0, dtype=torch.float64), *found])

    def seconds_a_pass(self) -> float:
        plan = self.reference.plan
        return seconds_a_pass(plan) * self.rows / plan.program.rows

    def small_plan(self) -> Plan | None:
        table = self.table
        plan = self.reference.plan
        if table.ragged or len(table.sample) == table.rows:
            return subset.small_plan(plan, self.reference.rows.weights)
        # The rows that a fit in memory would draw, unless they would take too much room.
        states = max((int(site.num_states) for site in plan.view.summed), default=1)
        steps = max(unit.timeline.steps if unit.timeline else 1 for unit in plan.view.units)
        size = max(max(subset.SUBSET, 256 * states) // steps, subset.FEWEST_SERIES)
        size = min(size, max(sources.HELD_BYTES * table.rows // table.size, len(table.sample)), table.rows)
        rows = table.take(self.ranks.first(lambda: subset.spread(size, table.rows)))
        return self.reference.plan_on(self.reference.anchor(rows) if self.reference.extra else rows)

    def minibatches(self, size: int) -> Iterator[Pooled]:
        count = min(math.ceil(self.rows / size), self.table.rows)
        shares = self._shares(count)
        for _ in range(count if count > 1 else 0):
            pieces: list[Piece] = []

            def prepare() -> Tensor:
                pieces.extend(map(self.piece, next(shares, ())))  # noqa: B023
                return torch.tensor([sum(piece.rows for piece in pieces)], dtype=torch.float64)  # noqa: B023

            if seen := int(self.ranks.total(prepare, 1)):
                yield Pooled(self.reference.plan, pieces.__iter__, self.by_row, self.rows, self.ranks, seen)

    def _shares(self, count: int) -> Iterator[Iterable[Chunk]]:
        """This rank's rows in up to `count` parts: drawn from all over an array, or as a stream gives them."""
        rows, source = self.table.counts[self.ranks.rank].rows, self.source
        if source.streamed or self.table.ragged or not rows:
            chunks = source.chunks(None if self.table.ragged else math.ceil(rows / count) or 1)
            for _, some in itertools.groupby(
                chunks, lambda chunk: (int(chunk.places[0]) - source.start) * count // rows
            ):
                yield some
            return
        (batch,), run = source.batches(), min(max(rows // count // _STRIPES, 1), _LONGEST_RUN)
        stripes = torch.arange(math.ceil(rows / run / count))
        shifts = torch.randint(count, stripes.shape)
        # Long strides spread each part of a stripe over the whole round, whose later minibatches weigh more.
        stride = next(step for step in itertools.count(round(0.618 * count)) if math.gcd(step, count) == 1)
        for turn in range(0, count * stride, stride):
            places = ((stripes * count + (shifts + turn) % count)[:, None] * run + torch.arange(run)).flatten()
            yield [batch.read(places[places < rows])] if places[0] < rows else []
