"""A plan whose E-step sums over pieces, which may come from a stream or lie on other ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields

import torch
from torch import Tensor

from ..families import Moments, Quadratic, Statistics, Totals
from ..families.base import EMPTY
from ..families.forms import TINY
from ..posteriors import Cells, Posterior
from ..ranks import Ranks
from .curvature import Curvature
from .numeric import NumericBlock
from .passes import Passes
from .pieces import Piece, added, numeric_cells, scaled
from .plan import Expectation, Plan
from .sources import Params

Sums = tuple[Tensor, dict[Cells, Statistics]]  # as `Piece.sums` gives them


class Deferred(dict[Cells, Statistics]):
    """Statistics that lack the numeric block's, which are as large as the data. `passes` go back to the rows.

    Without them, an M-step leaves that block as it is.
    """

    def __init__(self, statistics: Mapping[Cells, Statistics], passes: Passes | None) -> None:
        super().__init__(statistics)
        self.passes = passes


class Pooled(Plan):
    """θ, the priors and the M-step are the reference's. So are `program` and `parts`, which hold its rows only.

    The pieces stand for `rows` rows. Those of a minibatch hold only `seen` rows, each of which then counts for more.
    """

    def __init__(
        self,
        reference: Plan,
        pieces: Callable[[], Iterable[Piece]],
        by_row: bool,
        rows: int,
        ranks: Ranks,
        seen: int | None = None,
    ) -> None:
        super().__init__(**{field.name: getattr(reference, field.name) for field in fields(Plan)})
        self.reference, self.pieces, self.by_row = reference, pieces, by_row
        self.rows, self.seen, self.ranks = rows, seen or rows, ranks
        self.factor = rows / self.seen
        self.numeric = _PooledNumeric(reference.numeric)
        self._last: tuple[Tensor, Sums] | None = None

    def stepping(self) -> AbstractContextManager:
        return torch.no_grad()  # the last pass is kept, and may be used in a gradient

    def expect(self, theta: Tensor) -> Expectation:
        totals, statistics = self.sums(theta)
        log_likelihood, rounding, collapsed = totals.unbind(1)
        sharpness = torch.cat([self.forms_and_sharpness(theta)[1], collapsed.clamp(max=1)[:, None]], 1)
        return Expectation(
            self.with_prior(theta, log_likelihood), log_likelihood, statistics, float(rounding.max()), sharpness
        )

    def sums(self, theta: Tensor) -> Sums:
        """One pass, unless this is one θ of the last."""
        known = (self._last[0] == theta).all(1).nonzero() if self._last and len(theta) == 1 else theta[:0]
        if self._last and len(known):
            line, (totals, statistics) = known[0], self._last[1]
            totals, statistics = totals[line], {c: type(s)(*(part[line] for part in s)) for c, s in statistics.items()}
        else:
            totals, statistics = self._local(theta) if self.ranks.size == 1 else self._over_ranks(theta)
            if self.factor != 1:
                totals, statistics = totals * self.factor, scaled(statistics, self.factor)
            self._last = theta.clone(), (totals, statistics)
        if self.by_row:
            statistics = Deferred(
                statistics, Passes(self.pieces, theta, self.ranks, self.factor, Curvature(self.numeric.packing))
            )
        return totals, statistics

    def _local(self, theta: Tensor) -> Sums:
        totals, statistics = theta.new_zeros(len(theta), 3), dict[Cells, Statistics]()
        for piece in self.pieces():
            more, found = piece.sums(theta)
            totals, statistics = totals + more, added(statistics, found)
            del piece  # or it would stay while the next is made
        return totals, statistics

    def _over_ranks(self, theta: Tensor) -> Sums:
        """Centred sums do not add, and raw ones lose digits. So they are sent about a centre that all ranks know.

        That is the cell's location, or its last mean. If the new mean lies too far from there, they are sent again.
        """
        forms, local = self.forms(theta), functools.cache(lambda: self._local(theta))
        every = [*(block.cells for block in self.blocks), *([] if self.by_row else numeric_cells(self))]
        last = self._last[1][1] if self._last else {}
        centres = {cells: _centre(forms[cells], last.get(cells)) for cells in every if cells.quadratic}  # type: ignore[arg-type]
        totals, statistics = self._exchanged(local, len(theta), every, centres)
        if any(_has_lost_digits(statistics[cells], centre) for cells, centre in centres.items()):  # type: ignore[arg-type]
            centres = {cells: statistics[cells][1].nan_to_num(0, 0, 0) for cells in centres}  # type: ignore[misc]
            return self._exchanged(local, len(theta), every, centres)
        return totals, statistics

    def _exchanged(
        self, local: Callable[[], Sums], starts: int, every: list[Cells], centres: Mapping[Cells, Tensor]
    ) -> Sums:
        shapes = [torch.Size((starts, 3))]
        for cells in every:
            tails = [(), (cells.width,), (cells.width, cells.width)] if cells.quadratic else [(cells.width,)]
            shapes += [torch.Size((starts, *cells.shape, *tail)) for tail in tails]
        sizes = [shape.numel() for shape in shapes]

        def work() -> Tensor:
            totals, statistics = local()
            if not statistics:
                return torch.cat([totals.flatten(), totals.new_zeros(sum(sizes[1:]))])
            parts = [part for cells in every for part in _about(statistics[cells], centres.get(cells))]
            return torch.cat([part.flatten() for part in (totals, *parts)])

        flat = self.ranks.total(work, sum(sizes)).split(sizes)
        parts = iter(part.view(shape) for part, shape in zip(flat, shapes, strict=True))
        return next(parts), {cells: _restored(parts, centres.get(cells)) for cells in every}

    def metric(self) -> Tensor:
        metric = self.reference.metric().clone()
        if self.numeric.newton.lengths is not None:
            metric[self.size - self.numeric.packing.size :] *= (self.program.rows / self.rows) ** 0.5
        return metric

    def posterior_at(self, theta: Tensor) -> Posterior:
        return self.reference.posterior_at(theta)

    def pointwise(self, params: Mapping[str, Tensor]) -> Tensor:
        raise ValueError("this needs a figure for each row at once, and the rows are not all in this process's memory")


def _centre(form: Quadratic, last: Moments | None) -> Tensor:
    if form.root.shape[-1] == form.root.shape[-2]:
        return torch.linalg.solve_ex(form.root, form.target[..., None])[0][..., 0].nan_to_num(0, 0, 0)
    return form.root.new_zeros(()) if last is None else last.mean[:1].nan_to_num(0, 0, 0)


def _has_lost_digits(moments: Moments, centre: Tensor) -> bool:
    offset = (moments.mean - centre).abs()
    far = moments.weight[..., None] * offset.square() > 1e4 * moments.scatter.diagonal(0, -2, -1) + EMPTY
    return bool((far & (offset > 1e-12 * centre.abs())).any())


def _about(statistics: Statistics, centre: Tensor | None) -> Sequence[Tensor]:
    if centre is None:
        return statistics
    assert isinstance(statistics, Moments)
    return statistics.weight, statistics.weight[..., None] * (statistics.mean - centre), statistics.about(centre)


def _restored(parts: Iterator[Tensor], centre: Tensor | None) -> Statistics:
    if centre is None:
        return Totals(next(parts))
    weight, first, second = next(parts), next(parts), next(parts)
    offset = first / weight.clamp(min=TINY)[..., None]
    return Moments(weight, centre + offset, second - first[..., None] * offset[..., None, :])


class _PooledNumeric(NumericBlock):
    """The reference's block, which also takes `Deferred` statistics."""

    def __init__(self, block: NumericBlock) -> None:
        vars(self).update(vars(block))

    def expected(self, params: Params, statistics: Mapping[Cells, Statistics], starts: int) -> tuple[Tensor, Tensor]:
        if not isinstance(statistics, Deferred):
            return super().expected(params, statistics, starts)
        assert statistics.passes is not None
        total = statistics.passes.value(self.packing.pack(params, starts), climbing=False)
        return total if self.log_prior is None else total + self.log_prior(params), torch.zeros(starts)

    def maximise(
        self, free: Tensor, statistics: Mapping[Cells, Statistics], thorough: bool, lanes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        if isinstance(statistics, Deferred) and statistics.passes is None:
            return free, free.new_zeros(len(free))
        return super().maximise(free, statistics, thorough, lanes)

    def objective(
        self, statistics: Mapping[Cells, Statistics], limit: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        if not isinstance(statistics, Deferred):
            return super().objective(statistics, limit)

        def objective(point: Tensor) -> Tensor:
            assert statistics.passes is not None
            total = statistics.passes.value(point, climbing=True)
            return total if self.log_prior is None else total + self.log_prior(self.packing.unpack(point))

        return objective
