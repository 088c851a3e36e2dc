"""Online EM: each minibatch moves running statistics part of the way, and the M-step is taken on those.

    s ← (1 − γ) s + γ s(minibatch)        θ ← M(s)

γ falls as a power of the step, so that the noise dies away while the sum of the steps does not.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..families import Statistics
from ..planning.pieces import added, scaled
from ..planning.pooled import Deferred, Pooled
from ..posteriors import Cells
from ..progress import Progress
from .loop import Line

_DECAY = 0.6  # γ is about (step / delay) ** -decay
# Where the iterates are averaged, their noise does little harm, and long steps get through a slow crawl.
_DELAY, _DELAY_IF_AVERAGED, _LEAST_MEMORY = 2, 200, 0.25
_ROWS_AN_ENTRY = 10  # the running statistics remember at least this many rows for each entry of θ


class Stepwise:
    """The running statistics. They begin empty: until they have filled, the start holds the rest of the weight."""

    def __init__(self, start: Tensor, steps: int = 0, delay: int = _DELAY) -> None:
        self._delay = delay
        self.steps, self._start, self._unfilled = steps, start, 1.0
        self._statistics: dict[Cells, Statistics] = {}  # for one row
        self._curvature: Tensor | None = None

    def update(self, batch: Pooled, theta: Tensor, statistics: Mapping[Cells, Statistics]) -> Tensor:
        """The next θ, from a minibatch's statistics at this one."""
        self.steps += 1
        memory = max(_ROWS_AN_ENTRY * batch.size / batch.seen, (self.steps / self._delay) ** _DECAY, _LEAST_MEMORY)
        rate = 1 / (1 + memory)
        self._unfilled *= 1 - rate
        share = rate / (1 - self._unfilled)
        earlier = {cells: own for cells, own in self._statistics.items() if cells in statistics}
        self._statistics = added(scaled(earlier, 1 - share), scaled(statistics, share / batch.rows))
        running = scaled(self._statistics, batch.rows)  # so that a prior weighs what it does against all the data
        if not isinstance(statistics, Deferred):
            return self.held_back(batch, batch.maximise(theta, running, False, range(len(theta)))[0])
        # Terms that differ by row have no statistics to keep, but their curvature can be kept.
        free, numeric = batch.split(theta)[1], batch.numeric
        free, self._curvature = numeric.newton.approach(
            numeric.objective(statistics), free, self._curvature, share, rate
        )
        closed = self.held_back(batch, batch.maximise(theta, Deferred(running, None), False)[0])
        return torch.cat([closed[:, : batch.size - free.shape[1]], free], 1)

    def held_back(self, plan: Pooled, theta: Tensor) -> Tensor:
        """A few rows can put a deviation or a probability at 0. A plain mean holds one, and the chart's the other."""
        start = self._start
        plain = theta.lerp(start, self._unfilled)
        charted = plan.chart(plan.chart(theta).lerp(plan.chart(start), self._unfilled), back=True)
        return torch.where((plain - start).abs() <= (charted - start).abs(), plain, charted)


class Average:
    """The M-step on the mean statistics of all the minibatches, which has far less noise than the last iterate."""

    def __init__(self, theta: Tensor) -> None:
        self._theta, self._steps, self._mass = theta, 0, 0.0
        self._statistics: dict[Cells, Statistics] = {}  # for one row
        self.last: Pooled | None = None

    def add(self, batch: Pooled, theta: Tensor, statistics: Mapping[Cells, Statistics]) -> None:
        """Note a minibatch's statistics, and the θ that they led to."""
        # Early iterates are still on their way, yet weights that rise faster would waste the early rows.
        self._steps += 1
        self._mass += (weight := batch.seen * self._steps)
        share, first = weight / self._mass, batch.size - batch.numeric.packing.size
        self._statistics = added(scaled(self._statistics, 1 - share), scaled(statistics, share / batch.rows))
        self._theta = torch.cat([theta[:, :first], self._theta[:, first:].lerp(theta[:, first:], share)], 1)
        self.last = batch

    def theta(self) -> Tensor:
        """Parameters that are fitted row by row have no statistics, and take the mean of their iterates."""
        batch = self.last
        assert batch is not None
        statistics = scaled(self._statistics, batch.rows)
        return batch.maximise(self._theta, Deferred(statistics, None) if batch.by_row else statistics, True)[0]


def online(
    batches: Iterable[Pooled], theta: Tensor, progress: Progress, lines: list[list[Line]]
) -> tuple[Tensor, bool]:
    """Where these minibatches lead, and whether Ctrl-C cut them short. Each start's steps are added to its `lines`."""
    stepwise, average, interrupted = Stepwise(theta, 0, _DELAY_IF_AVERAGED), Average(theta), False
    try:
        for batch in batches:
            totals, statistics = batch.sums(theta)
            objective = batch.with_prior(theta, totals[:, 0])
            after = stepwise.update(batch, theta, statistics)
            theta = torch.where(after.isnan().any(1, keepdim=True), theta, after)
            average.add(batch, theta, statistics)
            for own, figures in zip(lines, zip(objective.tolist(), totals[:, 0].tolist(), strict=True), strict=True):
                own.append(Line(*figures))
            progress.show(stepwise.steps, float(objective.nan_to_num(-math.inf).max()))
    except KeyboardInterrupt:
        interrupted = True
    return stepwise.held_back(average.last, average.theta()) if average.last else theta, interrupted
