"""The one fitting loop: a batch of climbs takes an EM step, and then a jump that is kept only if it gains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning import Plan
from .acceleration import jump, trend_of

DEFAULT_TOL = 1e-6
DEFAULT_MAX_STEPS = 5000
# The slowest direction may not have shown itself yet, so at least this many steps are assumed to remain.
_LEAST_REMAINING = 50
_LARGE_STATE = 4096  # beyond this many numbers, statistics are not kept for the history's sake


@dataclass(frozen=True)
class Rule:
    """How to step, and when to stop."""

    tol: float = DEFAULT_TOL
    max_steps: int = DEFAULT_MAX_STEPS
    accelerate: bool = True


class Update:
    """One E-step and one M-step, for a batch of θ."""

    def __init__(self, plan: Plan, theta: Tensor, thorough: bool) -> None:
        found = plan.expect(theta)
        self.theta, (self.proposal, numeric_gain) = theta, plan.maximise(theta, found.statistics, thorough)
        self.objective: list[float] = found.objective.tolist()
        self.log_likelihood: list[float] = found.log_likelihood.tolist()
        self.rounding = found.rounding
        closed = {block.cells: found.statistics[block.cells] for block in plan.blocks}
        self.bound = Bound(plan, theta, self.proposal, closed, found.objective + numeric_gain)


class Bound:
    """The ELBO after an update, worked out only if the history is read."""

    def __init__(self, plan: Plan, before: Tensor, after: Tensor, statistics: dict, rest: Tensor) -> None:
        self._inputs: tuple | None = plan, before, after, statistics, rest

    @cached_property
    def values(self) -> list[float]:
        assert self._inputs is not None
        (plan, before, after, statistics, rest), self._inputs = self._inputs, None
        return (rest + (plan.closed_expected(after, statistics) - plan.closed_expected(before, statistics))).tolist()


class Line(NamedTuple):
    """One line of the history."""

    objective: float
    log_likelihood: float
    bound: Bound | None = None
    lane: int = 0


@dataclass(eq=False)
class Climb:
    """One start on its way up."""

    update: Update  # the batch in which its θ was last evaluated
    lane: int
    lines: list[Line] = field(default_factory=list)
    status: str = ""  # empty while it runs
    converged: bool = False
    pace: float = math.inf  # the gain of its last round
    slowest: float = 1.0  # the longest trend seen
    reach: float = 4.0  # the longest jump allowed

    @property
    def objective(self) -> float:
        return self.update.objective[self.lane]

    @property
    def theta(self) -> Tensor:
        return self.update.theta[self.lane]

    @property
    def proposal(self) -> Tensor:
        return self.update.proposal[self.lane]

    @property
    def rounding(self) -> float:
        return self.update.rounding + 2e-15 * (abs(self.objective) + 1)

    def move(self, update: Update, lane: int, bound: Bound | None, rule: Rule) -> None:
        """Take the θ in a lane of an update."""
        if bound is not None and update.theta.shape[1] > _LARGE_STATE:
            bound.values  # noqa: B018  # frees the statistics
        line = Line(update.objective[lane], update.log_likelihood[lane], bound, self.lane)
        self.update, self.lane = update, lane
        self.lines.append(line)
        if len(self.lines) > rule.max_steps:
            self.status = f"stopped at max_steps={rule.max_steps}, before convergence"

    def history(self) -> dict[str, list[float]]:
        """The columns of `Fit.history`."""
        with torch.no_grad():
            bounds = [math.nan if line.bound is None else line.bound.values[line.lane] for line in self.lines]
        objective, log_likelihood, *_ = map(list, zip(*self.lines, strict=True))
        return {"objective": objective, "log_likelihood": log_likelihood, "elbo": bounds}


def begin(plan: Plan, theta: Tensor, rule: Rule) -> list[Climb]:
    """A climb from each line of θ."""
    update = Update(plan, theta, not rule.accelerate)
    climbs = [Climb(update, lane) for lane in range(len(theta))]
    for climb in climbs:
        climb.move(update, climb.lane, None, rule)
        if not math.isfinite(climb.objective):
            climb.status = "the objective is not finite at the start"
    return climbs


def advance(plan: Plan, climbs: Sequence[Climb], rule: Rule) -> None:
    """One round for each climb: an EM step, the stopping rule, and a jump."""
    origins = [climb.objective for climb in climbs]
    before = torch.stack([climb.theta for climb in climbs])
    plain = Update(plan, torch.stack([climb.proposal for climb in climbs]), not rule.accelerate)
    trend = trend_of(plan, before, plain.theta, plain.proposal)
    for lane, climb in enumerate(climbs):
        _step(climb, plain, lane, trend.lengths[lane], rule)

    if rule.accelerate and not all(climb.status for climb in climbs):
        lengths = [min(length, climb.reach) for length, climb in zip(trend.lengths, climbs, strict=True)]
        landed = Update(plan, jump(plan, trend, lengths, plain.proposal), thorough=False)
        # The M-step after a jump restores what the jump may break: floors, bounds and ties.
        settled = Update(plan, landed.proposal, thorough=False)
        for lane, climb in enumerate(climbs):
            if climb.status:
                continue
            if math.isfinite(landed.objective[lane]) and climb.objective <= settled.objective[lane] < math.inf:
                climb.move(settled, lane, None, rule)
                climb.slowest = max(climb.slowest, lengths[lane])
                climb.reach *= 4 if lengths[lane] == climb.reach else 1
            else:
                climb.reach = max(lengths[lane] / 4, 2.0)
    for climb, origin in zip(climbs, origins, strict=True):
        climb.pace = climb.objective - origin


def _step(climb: Climb, update: Update, lane: int, length: float, rule: Rule) -> None:
    gain = update.objective[lane] - climb.objective
    rounding = climb.rounding + update.rounding
    if not -max(8 * rounding, 1e-12 * abs(climb.objective)) <= gain < math.inf:
        climb.status = f"stopped: the next step would change the objective by {gain:.3g}, which EM cannot do exactly"
        return
    climb.move(update, lane, climb.update.bound, rule)
    # A direction that converges at rate λ has gain / (1 − λ²) left, and its trend has length 1 / (1 − λ).
    remaining = gain * max(length, climb.slowest, _LEAST_REMAINING) if gain > rounding else 0.0
    calm = not rule.accelerate or climb.pace <= 1000 * max(rule.tol, rounding) or gain <= rounding
    if rule.tol > 0 and remaining <= rule.tol and calm and not climb.status:
        climb.converged, climb.status = True, f"converged in {len(climb.lines) - 1} steps, to within {rule.tol:g} nats"
