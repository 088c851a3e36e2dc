"""Choose starts, race them, and report the winner."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..kernels import threads
from ..method import Checkpoint, Options, Outcome
from ..planning import Plan, diagnosis
from ..program import Role
from ..progress import Progress
from .direct import Direct
from .labels import relabelled
from .loop import DEFAULT_MAX_STEPS, DEFAULT_TOL, Climb, Climbs, Line, Rule
from .minibatches import Data, Held
from .race import Race, resumed, state_of
from .starts import central_start, data_starts
from .stepwise import online

MOST_STARTS, FEWEST_STARTS = 40, 8
_STARTS_WITHOUT_CLASSES = 3  # continuous latents alone seldom give several maxima
_FLAT = 1e-4  # nats that shrinking a spread may lose, if it is at the boundary
MOST_MINIBATCHES = 2000  # each costs a reading of the model, so small ones are not taken for a whole pass
_PASS_BUDGET = 4e-4  # seconds, for one pass of all the starts


def search(
    plan: Plan,
    options: Options,
    data: Data | None = None,
    checkpoint: Checkpoint | None = None,
    start: Mapping[str, Tensor] | None = None,
) -> Outcome:
    """Fit by EM from `start` or the model's own values and, unless `options.starts` is 1, from the data's starts."""
    rule = Rule(
        DEFAULT_TOL if options.tol is None else options.tol,
        DEFAULT_MAX_STEPS if options.max_steps is None else options.max_steps,
        options.accelerate,
    )
    if data is None:  # a search within another method, whose minibatches are its own
        data, options = Held(plan, options.weights), replace(options, batch_size=None)
    horizon = 15.0 if data.seconds_a_pass() < _PASS_BUDGET else 3.0  # a start may hope for this many times its gain
    shown = options.progress and not data.ranks.rank
    with torch.no_grad(), threads.borrowed(plan.all_in_kernel), Progress("EM", shown) as progress:
        initial = plan.encode(start)
        if checkpoint is not None and checkpoint.saved is not None:
            race = resumed(plan, checkpoint.saved, rule, horizon, options)
        else:
            theta, in_order = entrants(plan, initial, options, data)
            race = _begun(plan, theta, rule, horizon, in_order, options, data, progress)

        def snapshot() -> tuple[Outcome, dict[str, Any]]:
            return _outcome(plan, race.leader, running=True), state_of(race)

        def after_round(leader: Climb) -> None:
            progress.show(len(leader.lines) - 1 + race.rule.taken, leader.objective)
            if checkpoint is not None:
                checkpoint.offer(snapshot)

        try:
            race.run(after_round)
            state = state_of(race) if checkpoint is not None else {}
            winner = _in_order(race, initial)
            outcome = _outcome(plan, winner if options.starts == 1 else _off_the_boundary(race, winner, initial))
        except KeyboardInterrupt:
            race.leader.converged, race.leader.status = False, "interrupted"
            return replace(_outcome(plan, race.leader, running=True), interrupted=True)
        if checkpoint is not None:
            checkpoint.offer(lambda: (outcome, state), last=True)
        return outcome


def settled(plan: Plan, outcome: Outcome, options: Options) -> tuple[Plan, Outcome]:
    """If the fit has outgrown its grid, go on with a finer one. The history is that of the last grid."""
    while not outcome.interrupted and (finer := plan.accurate_at(outcome.params)) is not plan:
        plan, outcome = finer, replace(outcome, log_likelihood=None)
        if options.max_steps is None or outcome.converged:
            outcome = search(plan, replace(options, starts=1), start=outcome.params)
    return plan, replace(outcome, status="; by ".join(filter(None, [outcome.status, plan.approximation])))


def entrants(plan: Plan, initial: Tensor, options: Options, data: Data) -> tuple[Tensor, bool]:
    """The starts, of which the first is the model's own, and whether their labels may stay as they are."""
    if options.starts == 1 or not initial.numel():
        return initial, True
    central = central_start(plan, initial)
    if not any(site.num_states > 1 for part in plan.parts for site in part.latents):
        return initial if central is initial else torch.cat([initial, central]), True
    if (small := data.small_plan()) is not None:
        found = data.ranks.first(lambda: search(small, Options(options.starts, max_steps=40, tol=0.1)).params)
        return torch.cat([initial, plan.encode(found)]), True
    cost = data.seconds_a_pass()
    count = options.starts or min(max(int(_PASS_BUDGET / cost), FEWEST_STARTS if cost < 0.05 else 3), MOST_STARTS)
    if not options.starts and all(site.role is Role.INTEGRATED or site.grid for site in plan.view.latents):
        count = _STARTS_WITHOUT_CLASSES
    return torch.cat([initial, data.ranks.first(lambda: data_starts(plan, central, count - 1))]), False


def _begun(
    plan: Plan, theta: Tensor, rule: Rule, horizon: float, in_order: bool, options: Options, data: Data, shown: Progress
) -> Race:
    """With `batch_size`, each start first takes steps on minibatches, and goes on from there if that is higher."""
    lines: list[list[Line]] = [[] for _ in theta]
    if options.batch_size is not None and theta.numel():
        most = MOST_MINIBATCHES if options.max_steps is None else options.max_steps
        ahead, interrupted = online(islice(data.minibatches(options.batch_size), most), theta, shown, lines)
    if not lines[0]:
        return Race(plan, theta, rule, horizon, in_order)
    taken = len(lines[0])
    rule = replace(rule, taken=taken, max_steps=rule.max_steps + taken * (options.max_steps is None))
    race = Race(plan, torch.cat([ahead, theta]), rule, horizon, in_order)
    for climb, own in zip(race.batch.all, lines, strict=False):
        climb.earlier = own
    race.keep_better_halves()
    race.called_off = interrupted
    return race


def _in_order(race: Race, initial: Tensor) -> Climb:
    winner = race.leader
    if winner is race.own or race.in_order:
        return winner
    other = relabelled(race.plan, winner, initial, replace(race.rule, max_steps=DEFAULT_MAX_STEPS, accelerate=True))
    if other is not None:
        winner.update, winner.place = other.update, other.place
        winner.lines[-1] = Line(*other.lines[-1][:2], *winner.lines[-1][2:])
    return winner


def _vanished(plan: Plan, climb: Climb) -> list[tuple[str, list[int]]]:
    applies = climb.converged and plan.has_integrals and plan.program.free
    return Direct(plan, climb.theta).at_boundary(_FLAT) if applies else []


def _off_the_boundary(race: Race, winner: Climb, initial: Tensor) -> Climb:
    """A numerical step from a poor start can throw a parameter onto a plateau. So try its initial value once more."""
    plan = race.plan
    if not plan.reasons or not (names := {name for name, _ in _vanished(plan, winner)} & plan.reasons.keys()):
        return winner
    first = plan.decode(initial)
    climbs = Climbs(
        plan, plan.encode(plan.decode(winner.theta[None]) | {name: first[name] for name in names}), race.rule
    )
    (other,) = climbs.all
    while not other.status:
        climbs.advance([other])
    return other if other.collapsed <= winner.collapsed and other.objective > winner.objective + 10 * _FLAT else winner


def _outcome(plan: Plan, climb: Climb, running: bool = False) -> Outcome:
    """While the fit is `running`, nothing here may need a pass over the data."""
    theta = climb.theta[None]
    notes = [] if climb.converged else [f"the fit did not converge: {climb.status}"]
    if collapsed := diagnosis.describe_collapsed(plan, theta) or ["some rows"] * bool(climb.collapsed):
        notes.append(
            f"the fit is degenerate: the spread is held at its floor in {'; '.join(collapsed[:5])}. "
            "The likelihood has no maximum there. Use fewer components, tie or fix the spread, give it a prior, "
            "or drop constant columns."
        )
    if empty := [] if running else diagnosis.describe_empty(plan, theta):
        notes.append(f"{'; '.join(empty[:5])} are empty: no row belongs to them, so they keep their last values")
    vanished = [] if running else [f"{name}{index or ''}" for name, index in _vanished(plan, climb)]
    if vanished:
        notes.append(
            f"{', '.join(vanished[:8])} is at the boundary: the likelihood is highest where it is 0. "
            "The fit is the maximum all the same; a simpler model may fit as well."
        )
    status = climb.status or f"checkpointed after {len(climb.earlier) + len(climb.lines) - 1} steps, before convergence"
    status += "; degenerate" * bool(collapsed) + "".join(f"; {words} are empty" for words in empty[:5])
    status += f"; {', '.join(vanished[:8])} at the boundary" * bool(vanished)
    params = {name: value[0] for name, value in plan.decode(theta).items()}
    return Outcome(params, climb.converged, status, climb.history, notes, log_likelihood=climb.lines[-1].log_likelihood)
