"""A race between starts, and its state for a checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..method import Options
from ..planning import Plan, diagnosis
from .loop import Climb, Climbs, Rule

_LEAST_STEPS = 4  # before a start can be parked
_MARGIN = 1e-3  # nats; a start that cannot hope to lead by this much is parked


class Race:
    """Climbs, of which only the leader and those that may yet pass it advance. The first is the model's own start."""

    def __init__(self, plan: Plan, theta: Tensor, rule: Rule, horizon: float, in_order: bool) -> None:
        self.plan, self.rule, self.horizon, self.in_order = plan, rule, horizon, in_order
        self.batch = Climbs(plan, theta, rule)
        self.climbs = [climb for climb in self.batch.all if math.isfinite(climb.objective)]
        self.own = self.batch.all[0]
        self.called_off = False  # by Ctrl-C, before the race began
        self._structureless: dict[Climb, bool] = {}
        if not self.climbs:
            diagnosis.raise_for_start(plan, theta[:1])

    def _rank(self, climb: Climb, hope: float = 0.0) -> tuple[bool, int, float]:
        """A collapsed run ranks below any sound one, unless that one is stuck where all components are alike."""
        return not self._structureless.get(climb), -climb.collapsed, climb.objective + hope

    @property
    def leader(self) -> Climb:
        """The best so far. A tie goes to the first, so that the model's own start keeps its labels."""
        best = max(self.climbs, key=self._rank)
        bar, slack = self._rank(best), 3 * self.rule.tol + best.rounding
        tied = (climb for climb in self.climbs if self._rank(climb, slack) >= bar)
        return next(climb for climb in tied if climb.converged or not best.converged)

    def keep_better_halves(self) -> None:
        """Of the climbs in the same place in each half of the batch, only the higher goes on."""
        half = len(self.batch.all) // 2
        pairs = [[climb for climb in self.batch.all[place::half] if climb in self.climbs] for place in range(half)]
        self.climbs = [max(pair, key=self._rank) for pair in pairs if pair]
        self.own = self.climbs[0] if pairs[0] else self.own

    def run(self, after_round: Callable[[Climb], None]) -> None:
        """Advance until the leader has stopped and no other can pass it."""
        if self.called_off:
            raise KeyboardInterrupt
        leader = self.leader
        while True:
            if active := self._contenders(leader):
                self.batch.advance(active)
                after_round(leader := self.leader)
            elif leader not in self._structureless and any(other.collapsed > leader.collapsed for other in self.climbs):
                self._structureless[leader] = diagnosis.is_structureless(self.plan, leader.theta[None])
                leader = self.leader
            else:
                return

    def _contenders(self, leader: Climb) -> list[Climb]:
        """The running climbs that would pass the leader if their recent gain went on for a while."""
        bar = self._rank(leader)
        horizon = self.horizon * (1 if self.rule.accelerate else 10)
        return [
            climb
            for climb in self.climbs
            if not climb.status
            if climb is leader
            or len(climb.lines) <= _LEAST_STEPS
            or self._rank(climb, horizon * climb.pace - _MARGIN * (climb is not self.own)) >= bar
        ]


def state_of(race: Race) -> dict[str, Any]:
    """Tensors and plain data."""
    theta = torch.stack([climb.theta for climb in race.batch.all])
    return {
        "theta": theta,
        "params": race.plan.decode(theta),
        "objectives": [climb.objective for climb in race.batch.all],
        "racing": [climb.lane for climb in race.climbs],
        "own": race.own.lane,
        "in_order": race.in_order,
        "free": sorted(race.plan.program.free),
        "taken": race.rule.taken,
        "batch": race.batch.state(),
    }


def resumed(plan: Plan, state: Mapping[str, Any], rule: Rule, horizon: float, options: Options) -> Race:
    """The race that gave `state`. Its objectives are computed again, which shows any change of model or data."""
    shapes = {name: value.shape[1:] for name, value in state["params"].items()}
    other = ValueError(
        "the checkpoint holds a fit of another model, or of other data, weights or fixed values. "
        "Delete it to start afresh, or give another file's name."
    )
    ours = {name: item.value.shape for name, item in plan.program.parameters.items()}
    if shapes != ours or state["free"] != sorted(plan.program.free):
        raise other
    theta = state["theta"]
    same_layout = theta.shape[1] == plan.size and all(
        torch.allclose(value, state["params"][name], 1e-12, 0, equal_nan=True)
        for name, value in plan.decode(theta).items()
    )
    taken = state["taken"]
    rule = replace(rule, taken=taken, max_steps=rule.max_steps + taken * (options.max_steps is None))
    race = Race(plan, theta if same_layout else plan.encode(state["params"]), rule, horizon, state["in_order"])
    race.climbs, race.own = [race.batch.all[lane] for lane in state["racing"]], race.batch.all[state["own"]]
    leader = race.leader
    if not abs(leader.objective - state["objectives"][leader.lane]) <= 100 * leader.rounding + 1e-9:
        raise other
    race.batch.restore(state["batch"], same_layout)
    return race
