"""The loop: steps in rounds, a rate that falls when a round gains nothing, and a return to the best point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .optimisers import Optimiser
from .weights import Weights

# A round is at least this long once the fit is under way, and at least this share of all steps so far. So a slow
# crawl is judged over a long stretch, and judging takes little of the time.
ROUND, ROUND_SHARE = 100, 0.15
CUT = 0.4
# After this many failed steps in a row, the fit goes back to its best point.
MOST_FAILURES = 10


@dataclass(frozen=True)
class Schedule:
    """When an ascent ends. With no `judge` it takes all its steps."""

    max_steps: int
    judge: Callable[[], float] | None = None
    tol: float = 0.0  # a round that gains no more is idle; 0 never stops
    idle_rounds: int = 6  # each cuts the rate, and the last one ends the ascent
    grace: int = 0  # steps before any round counts as idle
    slump: float = math.inf  # a round that loses more is undone
    rate: float = 1.0
    taper: float = 0.3  # the last share of `max_steps`, over which the rate falls to 0


class Ascent:
    """`step(rate)` updates the weights, and says whether it could."""

    def __init__(
        self, step: Callable[[float], bool], optimisers: Sequence[Optimiser], weights: Weights, schedule: Schedule
    ) -> None:
        self.step, self.optimisers, self.weights, self.schedule = step, optimisers, weights, schedule
        self.steps = self.best_step = self._round_end = self._failures = self._idle = self._retreats = 0
        self.rate, self.stopped, self.settled, self.diverged = schedule.rate, False, False, False
        self.score = self.best_score = self._mark = schedule.judge() if schedule.judge else -math.inf
        self._best = weights.snapshot()

    def run(self, limit: int | None = None) -> None:
        """Go on until the schedule ends, `stopped` is set, or `limit` steps have been taken in all."""
        schedule = self.schedule
        limit = schedule.max_steps if limit is None else min(limit, schedule.max_steps)
        while self.steps < limit and not (self.stopped or self.settled or self.diverged):
            if self.steps >= self._round_end:
                self._begin_round()
            taper = min(1.0, (1 - self.steps / schedule.max_steps) / schedule.taper)
            self.steps += 1
            self._failures = 0 if self.step(self.rate * taper) else self._failures + 1
            if self._failures == MOST_FAILURES:
                self._retreat()
            elif self.steps == self._round_end or self.steps == limit or self.stopped:
                self._end_round()

    def finish(self, at_best: bool = True) -> None:
        """Leave the weights at the best point that was judged. One that was cut short is judged first."""
        if self.schedule.judge is not None:
            self._keep_if_best(self.schedule.judge())
            if at_best or self.score == -math.inf:
                self.weights.restore(self._best)

    def _begin_round(self) -> None:
        # Early rounds are short, since the scales change fast.
        self._round_end = self.steps + max(min(ROUND, 20 + self.steps // 4), int(ROUND_SHARE * self.steps))
        for optimiser in self.optimisers:
            optimiser.refresh()

    def _end_round(self) -> None:
        schedule = self.schedule
        if schedule.judge is None:
            self._best = self._best if self._failures else self.weights.snapshot()
            return
        self._keep_if_best(schedule.judge())
        if self.steps <= schedule.grace:
            self._mark = self.best_score = self.score if self.score > -math.inf else self.best_score
        elif self.score < self.best_score - schedule.slump - abs(self.best_score) / 2:
            self._retreat()
        elif self.steps == self._round_end and schedule.tol:
            if not self.best_score > self._mark + schedule.tol and self.steps >= ROUND:
                self._idle, self.rate = self._idle + 1, self.rate * CUT
                self.settled = self._idle >= schedule.idle_rounds
            self._mark = self.best_score

    def _keep_if_best(self, score: float) -> None:
        self.score = score
        if score >= self.best_score or (self.steps <= self.schedule.grace and score > -math.inf):
            self.best_score, self.best_step, self._best = score, self.steps, self.weights.snapshot()

    def _retreat(self) -> None:
        self.weights.restore(self._best)
        self._retreats, self._failures, self._round_end = self._retreats + 1, 0, self.steps
        self.rate *= CUT
        self.diverged = self._retreats > 6
