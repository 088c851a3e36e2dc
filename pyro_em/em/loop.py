"""The one fitting loop. In each round, every climb of a batch takes an EM step, or a jump that is kept if it gains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..families.base import AT_FLOOR
from ..planning import Plan
from .acceleration import Anderson
from .direct import Direct

DEFAULT_TOL = 1e-6
DEFAULT_MAX_STEPS = 5000
# The slowest direction may not have shown itself yet, so at least this many steps are assumed to remain.
_LEAST_REMAINING = 50
_LEAP_EVERY, _MOST_CRAWLS = 20, 8
_LARGE_STATE = 2048  # beyond this many numbers, statistics are not kept for the history's sake
_COUNTERS = "converged", "slowest", "plain_steps", "failures", "revival"


@dataclass(frozen=True)
class Rule:
    """How to step, and when to stop."""

    tol: float = DEFAULT_TOL
    max_steps: int = DEFAULT_MAX_STEPS
    accelerate: bool = True
    taken: int = 0  # steps on minibatches, before the climb began


class Update:
    """One E-step and one M-step, for a batch of θ."""

    def __init__(self, plan: Plan, theta: Tensor, thorough: bool, lanes: Sequence[int]) -> None:
        found = plan.expect(theta)
        self.theta, (self.proposal, numeric_gain) = theta, plan.maximise(theta, found.statistics, thorough, lanes)
        self.objective: list[float] = found.objective.tolist()
        self.log_likelihood: list[float] = found.log_likelihood.tolist()
        self.rounding = found.rounding
        sharpness = found.sharpness.numpy()
        self.collapsed: list[int] = (sharpness > AT_FLOOR).sum(1).tolist()
        self.below_floor = (sharpness > 1 + 1e-9).sum(1).tolist()
        closed = {block.cells: found.statistics[block.cells] for block in plan.blocks}
        self.bound = Bound(plan, theta, self.proposal, closed, found.objective + numeric_gain)
        self.points, images = plan.chart(torch.cat([theta, self.proposal])).numpy().reshape(2, *theta.shape)
        self.residuals = images - self.points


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
    bound: Bound | float = math.nan
    place: int = 0


@dataclass(eq=False)
class Climb:
    """One start on its way up."""

    lane: int
    update: Update  # the batch in which its θ was evaluated
    place: int  # in that batch
    lines: list[Line] = field(default_factory=list)
    earlier: list[Line] = field(default_factory=list)  # the steps on minibatches, before those
    status: str = ""  # empty while it runs
    converged: bool = False
    slowest: float = _LEAST_REMAINING  # 1 / (1 − the slowest rate of convergence seen)
    plain_steps: int = 1  # to take before the next jump
    failures: int = 0  # of jumps, in a row
    crawls: int = 0  # see `Direct.crawled`
    revival: Tensor | None = None  # a θ to try before stopping

    @property
    def objective(self) -> float:
        return self.update.objective[self.place]

    @property
    def theta(self) -> Tensor:
        return self.update.theta[self.place]

    @property
    def collapsed(self) -> int:
        """The number of cells at their floor."""
        return self.update.collapsed[self.place]

    @property
    def rounding(self) -> float:
        return self.update.rounding + 2e-15 * (abs(self.objective) + 1)

    @property
    def pace(self) -> float:
        """The gain of its last four steps."""
        return self.objective - self.lines[max(len(self.lines) - 5, 0)].objective

    def move(self, update: Update, place: int, bound: Bound | None) -> None:
        """Take one θ of an update."""
        if bound is not None and update.theta.numel() > _LARGE_STATE:
            bound.values  # noqa: B018  # frees the statistics
        self.lines.append(Line(update.objective[place], update.log_likelihood[place], bound or math.nan, self.place))
        self.update, self.place = update, place

    def history(self) -> dict[str, list[float]]:
        """The columns of `Fit.history`."""
        lines = [*self.earlier, *self.lines]
        with torch.no_grad():
            bounds = [line.bound.values[line.place] if isinstance(line.bound, Bound) else line.bound for line in lines]
        objective, log_likelihood, *_ = map(list, zip(*lines, strict=True))
        return {"objective": objective, "log_likelihood": log_likelihood, "elbo": bounds}


class Climbs:
    """A climb from each line of θ. Any of them can advance together, at the cost of one pass over the data."""

    def __init__(self, plan: Plan, theta: Tensor, rule: Rule) -> None:
        self.plan, self.rule = plan, rule
        with np.errstate(all="ignore"):
            update = Update(plan, theta, not rule.accelerate, range(len(theta)))
        self.all = [Climb(lane, update, lane) for lane in range(len(theta))]
        self._memory = Anderson(update.points, update.residuals)
        for climb in self.all:
            climb.move(update, climb.place, None)
            climb.status = (
                self._limit(climb) if math.isfinite(climb.objective) else "the objective is not finite at the start"
            )

    def state(self) -> dict[str, Any]:
        """What `restore` needs besides θ, as tensors and plain data."""
        memory = {name: torch.from_numpy(getattr(self._memory, name).copy()) for name in ("changes", "damping")}
        climbs = [
            {name: getattr(climb, name) for name in _COUNTERS} | climb.history() | {"earlier": len(climb.earlier)}
            for climb in self.all
        ]
        return {"memory": memory, "climbs": climbs, "tol": self.rule.tol}

    def restore(self, state: Mapping[str, Any], same_layout: bool) -> None:
        """Go on as the climbs that gave `state` would have. Their steps are of use only in the same layout of θ."""
        for name, array in state["memory"].items() if same_layout else ():
            setattr(self._memory, name, array.numpy().copy())
        for climb, saved in zip(self.all, state["climbs"], strict=True):
            vars(climb).update({name: saved[name] for name in _COUNTERS})
            lines = list(map(Line, saved["objective"], saved["log_likelihood"], saved["elbo"]))
            climb.earlier, climb.lines = lines[: saved["earlier"]], lines[saved["earlier"] :]
            climb.revival = climb.revival if same_layout else None
            if climb.converged and state["tol"] <= self.rule.tol:
                self._converge(climb)
            elif math.isfinite(climb.objective):
                climb.converged, climb.status = False, self._limit(climb)

    def advance(self, climbs: Sequence[Climb]) -> None:
        """One round."""
        with np.errstate(all="ignore"):  # a wild jump may overflow; its objective then rejects it
            metric = self.plan.metric().numpy()
            lanes = np.array([climb.lane for climb in climbs])
            jumping = [self.rule.accelerate and not climb.plain_steps for climb in climbs]
            try:
                candidates = self._candidates(climbs, lanes, jumping, metric)
                with self.plan.stepping():
                    update = Update(self.plan, candidates, not self.rule.accelerate, lanes.tolist())
            except torch.linalg.LinAlgError:  # the model's own Cholesky refused a jump
                if not any(jumping):
                    raise
                for climb in climbs:
                    climb.plain_steps = 2
                return
            gains = [update.objective[place] - climb.objective for place, climb in enumerate(climbs)]
            take = (self._step, self._jump)
            moved = [
                place for place, climb in enumerate(climbs) if take[jumping[place]](climb, update, place, gains[place])
            ]
            lengths = self._memory.remember(lanes[moved], update.points[moved], update.residuals[moved], metric)
        for place, length in zip(moved, lengths.tolist(), strict=True):
            climb = climbs[place]
            climb.slowest = max(length, climb.slowest if self.rule.accelerate else _LEAST_REMAINING)
            climb.status = self._limit(climb)
            if not climb.status and not jumping[place]:
                self._consider_stopping(climb, gains[place])
            steps = len(climb.lines)
            if self.rule.accelerate and not climb.status and climb.revival is None and steps % _LEAP_EVERY == 0:
                climb.revival = self._leap(
                    climb, always=steps >= 4 * _LEAP_EVERY and (steps > 10 * _LEAP_EVERY or climb.pace > 1e-2)
                )
                climb.plain_steps *= climb.revival is None

    def _leap(self, climb: Climb, always: bool) -> Tensor | None:
        if not self.plan.has_integrals or not self.plan.program.free:
            return None
        direct = Direct(self.plan, climb.theta)
        theta = direct.leap(max(self.rule.tol, 10 * climb.rounding), always)
        climb.crawls += direct.crawled * (self.rule.tol > 0)
        return theta

    def _candidates(
        self, climbs: Sequence[Climb], lanes: np.ndarray, jumping: list[bool], metric: np.ndarray
    ) -> Tensor:
        candidates = np.stack([climb.update.proposal.numpy()[climb.place] for climb in climbs])
        if any(jumping):
            memory, some = self._memory, lanes[jumping]
            extra = memory.jump(some, metric)
            target = self.plan.chart(torch.from_numpy(memory.point[some] + memory.residual[some] + extra), back=True)
            # Constants and exact zeros must not pick up the chart's rounding.
            candidates[jumping] = np.where(extra == 0, candidates[jumping], target.numpy())
        for place, climb in enumerate(climbs):
            if climb.revival is not None:
                candidates[place] = climb.revival.numpy()
        return torch.from_numpy(candidates)

    def _jump(self, climb: Climb, update: Update, place: int, gain: float) -> bool:
        # The sign of a change within rounding would make the path depend on the order of the sums.
        least = 0 if climb.revival is not None else -min(4 * climb.rounding, 1e-14 * abs(climb.objective))
        gained = least <= gain < math.inf and not update.below_floor[place]
        if climb.revival is not None and not gained:
            self._converge(climb)
        climb.revival, climb.failures = None, 0 if gained else climb.failures + 1
        self._memory.judge(climb.lane, gained)
        # Only a plain step can show convergence.
        climb.plain_steps = (
            int(gain <= max(self.rule.tol / 10, climb.rounding)) if gained else max(climb.failures - 2, 1)
        )
        if gained:
            climb.move(update, place, None)
        return gained

    def _step(self, climb: Climb, update: Update, place: int, gain: float) -> bool:
        slack = max(8 * (climb.rounding + update.rounding), 1e-12 * abs(climb.objective))
        if not (gain < math.inf and (gain >= -slack or gain >= -8 * self.plan.cancellation(climb.theta[None]))):
            climb.status = (
                f"stopped: the next step would change the objective by {gain:.3g}, which EM cannot do exactly"
            )
            return False
        climb.move(update, place, climb.update.bound)
        climb.plain_steps = max(climb.plain_steps - 1, 0)
        return True

    def _consider_stopping(self, climb: Climb, gain: float) -> None:
        """A direction that converges at rate λ has gain / (1 − λ²) left, which is below gain / (1 − λ)."""
        tol, accelerate = self.rule.tol, self.rule.accelerate
        near = gain * climb.slowest <= tol and (climb.pace <= 10 * tol or gain <= 1e-4 * tol or not accelerate)
        if tol == 0 or not (near or gain <= climb.rounding):
            return
        # A probability that has all but vanished, and is now growing, gains nothing for a long time and then a lot.
        revival = self.plan.revived(climb.theta[None], climb.update.proposal[climb.place, None])
        revival = self._leap(climb, always=False) if revival is None else revival[0]
        if revival is None:
            self._converge(climb)
        elif accelerate:
            climb.revival, climb.plain_steps = revival, 0

    def _converge(self, climb: Climb) -> None:
        climb.converged = True
        before = f"{self.rule.taken} steps on minibatches and " * bool(self.rule.taken)
        climb.status = f"converged in {before}{len(climb.lines) - 1} steps, to within {self.rule.tol:g} nats"

    def _limit(self, climb: Climb) -> str:
        if climb.crawls >= _MOST_CRAWLS:
            return (
                "stopped on a ridge, which rises ever more slowly and may have no top. The data hardly identify some "
                "parameters: give each latent a scale, by fixing a variance or a loading"
            )
        reached = len(climb.lines) + self.rule.taken > self.rule.max_steps
        return f"stopped at max_steps={self.rule.max_steps}, before convergence" if reached else ""
