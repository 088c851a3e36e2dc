"""Race several starts, and report the winner."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import threads
from ..method import Options, Outcome
from ..planning import Plan, diagnosis
from ..planning.cost import seconds_a_pass
from ..progress import Progress
from .labels import relabelled
from .loop import DEFAULT_MAX_STEPS, DEFAULT_TOL, Climb, Climbs, Line, Rule
from .starts import central_start, data_starts
from .subset import small_plan

MOST_STARTS, FEWEST_STARTS = 40, 8
_PASS_BUDGET = 4e-4  # seconds, for one pass of all the starts
_LEAST_STEPS = 4  # before a start can be parked
_MARGIN = 1e-3  # nats; a start that cannot hope to lead by this much is parked


class Race:
    """Climbs, of which only the leader and those that may yet pass it advance. The first is the model's own start."""

    def __init__(self, plan: Plan, theta: Tensor, rule: Rule, horizon: float, in_order: bool) -> None:
        self.plan, self.rule, self.horizon, self.in_order = plan, rule, horizon, in_order
        self._batch = Climbs(plan, theta, rule)
        self.climbs = [climb for climb in self._batch.all if math.isfinite(climb.objective)]
        self.own = self._batch.all[0]
        self._structureless: dict[Climb, bool] = {}
        if not self.climbs:
            diagnosis.raise_for_start(plan, theta[:1])

    def _rank(self, climb: Climb, hope: float = 0.0) -> tuple[bool, int, float]:
        """A collapsed run ranks below any sound one, unless that one is stuck where all components are alike."""
        return not self._structureless.get(climb), -climb.collapsed, climb.objective + hope

    @property
    def leader(self) -> Climb:
        """The best so far. The model's own start wins a tie, which keeps its labels."""
        own, best = self.own, max(self.climbs, key=self._rank)
        tied = own in self.climbs and self._rank(own, 3 * self.rule.tol + own.rounding) >= self._rank(best)
        return own if tied and (own.converged or not best.converged) else best

    def run(self, progress: Progress) -> None:
        """Advance until the leader has stopped and no other can pass it."""
        while True:
            leader = self.leader
            if active := self._contenders(leader):
                self._batch.advance(active)
                progress.show(len(leader.lines) - 1, leader.objective)
            elif leader not in self._structureless and any(other.collapsed > leader.collapsed for other in self.climbs):
                self._structureless[leader] = diagnosis.is_structureless(self.plan, leader.theta[None])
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


def search(plan: Plan, options: Options) -> Outcome:
    """Fit by EM from the model's own values and, unless `options.starts` is 1, from starts found in the data."""
    rule = Rule(
        DEFAULT_TOL if options.tol is None else options.tol,
        DEFAULT_MAX_STEPS if options.max_steps is None else options.max_steps,
        options.accelerate,
    )
    with torch.no_grad(), threads.borrowed(plan.all_in_kernel), Progress("EM", options.progress) as progress:
        initial = plan.encode()
        race = _entrants(plan, initial, rule, options)
        try:
            race.run(progress)
            winner = _in_order(race, initial)
        except KeyboardInterrupt:
            race.leader.converged, race.leader.status = False, "interrupted"
            return replace(_outcome(plan, race.leader), interrupted=True)
        return _outcome(plan, winner)


def _entrants(plan: Plan, initial: Tensor, rule: Rule, options: Options) -> Race:
    cost = seconds_a_pass(plan)
    horizon = 15.0 if cost < _PASS_BUDGET else 3.0  # a start may hope for this many times its recent gain
    if options.starts == 1 or not initial.numel():
        return Race(plan, initial, rule, horizon, in_order=True)
    central = central_start(plan, initial)
    if not any(site.num_states > 1 for part in plan.parts for site in part.latents):
        return Race(
            plan, initial if central is initial else torch.cat([initial, central]), rule, horizon, in_order=True
        )
    if (small := small_plan(plan, options.weights)) is not None:
        found = plan.encode(search(small, Options(options.starts, max_steps=40, tol=0.1)).params)
        return Race(plan, torch.cat([initial, found]), rule, horizon, in_order=True)
    count = options.starts or min(max(int(_PASS_BUDGET / cost), FEWEST_STARTS if cost < 0.05 else 3), MOST_STARTS)
    return Race(plan, torch.cat([initial, data_starts(plan, central, count - 1)]), rule, horizon, in_order=False)


def _in_order(race: Race, initial: Tensor) -> Climb:
    winner = race.leader
    if winner is race.own or race.in_order:
        return winner
    other = relabelled(race.plan, winner, initial, replace(race.rule, max_steps=DEFAULT_MAX_STEPS, accelerate=True))
    if other is not None:
        winner.update, winner.place = other.update, other.place
        winner.lines[-1] = Line(*other.lines[-1][:2], *winner.lines[-1][2:])
    return winner


def _outcome(plan: Plan, climb: Climb) -> Outcome:
    theta = climb.theta[None]
    notes = [] if climb.converged else [f"the fit did not converge: {climb.status}"]
    if collapsed := diagnosis.describe_collapsed(plan, theta):
        notes.append(
            f"the fit is degenerate: the spread is held at its floor in {'; '.join(collapsed[:5])}. "
            "The likelihood has no maximum there. Use fewer components, tie or fix the spread, give it a prior, "
            "or drop constant columns."
        )
    if empty := diagnosis.describe_empty(plan, theta):
        notes.append(f"{'; '.join(empty[:5])} are empty: no row belongs to them, so they keep their last values")
    status = climb.status + "; degenerate" * bool(collapsed) + "".join(f"; {words} are empty" for words in empty[:5])
    params = {name: value[0] for name, value in plan.decode(theta).items()}
    return Outcome(params, climb.converged, status, climb.history, notes)
