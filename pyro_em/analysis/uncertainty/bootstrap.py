"""Draws that are refits to resampled data, with their labels put in the estimate's order."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ...em.labels import relabelled
from ...em.loop import Climb, Rule
from ...errors import IntractableError
from ...planning import Plan, make_plan
from ...program.sites import base_constraint
from ...progress import Progress
from ..feedback import Feedback
from ..weighting import are_frequencies, cluster_codes, is_lone_series
from .errors import Uncertainty, listed
from .laplace import Draws
from .refitting import climb_from, count_collapsed, observing, params_of, reweighted, simulations
from .surface import objective_at

_RULE = Rule(tol=1e-4)  # within about 0.01 standard errors of each maximum
_SOFTENING = 1e-3
_FEWEST_FOR_SPREAD = 10
_TOLERATED = 0.05  # the share of refits that may fail without a warning


def bootstrap_draws(uncertainty: Uncertainty, count: int, clusters: Any = None, progress: bool = True) -> Draws:
    """Rows or clusters are resampled. One long series has nothing to resample, so it is simulated from the fit."""
    plan, maximum = uncertainty.plan, uncertainty.maximum
    scheme, next_plan = _scheme(uncertainty, clusters)
    refits = _refits(plan, next_plan, maximum)
    kept: list[tuple[dict[str, Tensor], int]] = []
    failed = 0
    with torch.no_grad(), Progress("bootstrap", progress, count, "refits") as bar:
        while len(kept) < count:
            if (found := next(refits)) is not None:
                kept.append(found)
            elif (failed := failed + 1) > 20 + 4 * len(kept):
                raise IntractableError(
                    f"{failed} of {failed + len(kept)} bootstrap refits collapsed or did not converge. "
                    "Use fewer components, or give the spreads a prior."
                )
            bar.show(len(kept))
    params = {name: torch.stack([own[name] for own, _ in kept]) for name in plan.program.free}
    stats = {"lp": objective_at(plan, params), "n_steps": torch.tensor([steps for _, steps in kept])}
    attrs = {"method": "bootstrap", "draws": f"refits to {scheme}, with labels aligned", "failed_refits": failed}
    note = f"{failed} bootstrap refits collapsed or did not converge and were replaced, so the spread may be too narrow"
    return Draws(params, stats, attrs, [note] * (failed > _TOLERATED * count) + _cautions(uncertainty, params, count))


def _cautions(uncertainty: Uncertainty, params: dict[str, Tensor], count: int) -> list[str]:
    """Every refit starts at the estimate, so an entry that the data cannot move looks certain."""
    if uncertainty.obstacle:
        return uncertainty.cautions()
    enough = count >= _FEWEST_FOR_SPREAD
    spreads = {name: value.std(0) for name, value in params.items()} if enough else {}
    notes = uncertainty.cautions(loose="with a spread over the refits that means nothing", spreads=spreads)
    boundary = uncertainty.information.boundary
    stuck = {
        name: boundary[name] & (spread <= 1e-9 * params[name][0].abs() + 1e-12) for name, spread in spreads.items()
    }
    if names := listed(stuck, 6):
        notes.append(f"on a boundary or a kink, and left there by every refit, so with no measured spread: {names}")
    return notes


def _scheme(uncertainty: Uncertainty, clusters: Any) -> tuple[str, Callable[[], Plan]]:
    plan, weights = uncertainty.plan, uncertainty.weights
    used = (weights > 0).double()
    if clusters is not None:
        if is_lone_series(plan):
            raise ValueError("the steps of one series cannot be resampled; use method='sandwich' for its `clusters`")
        codes = cluster_codes(clusters, len(weights))
        present = torch.bincount(codes, used).sign()
        return "resampled clusters", lambda: reweighted(plan, _resampled(present)[codes])
    counts = weights if are_frequencies(weights) else used
    if counts.sum() > 1 and not (is_lone_series(plan) and counts.max() == 1):
        return "resampled rows", lambda: reweighted(plan, _resampled(counts) / counts.clamp(min=1))

    feedback = Feedback(plan.program)
    drawn = simulations(feedback, uncertainty.maximum)

    def replanned() -> Plan:
        return make_plan(observing(feedback, next(drawn)), uncertainty.estimate.options.weights).accurate_at(
            uncertainty.maximum
        )

    return "data simulated from the fit", replanned


def _resampled(counts: Tensor) -> Tensor:
    """A multinomial draw with these expected counts, at a cost that does not grow with their total."""
    generator = np.random.default_rng(int(torch.randint(2**62, ())))
    return torch.from_numpy(generator.multinomial(int(counts.sum()), (counts / counts.sum()).numpy())).double()


def _refits(
    plan: Plan, next_plan: Callable[[], Plan], maximum: dict[str, Tensor]
) -> Iterator[tuple[dict[str, Tensor], int] | None]:
    """Each refit's parameters and steps; None for one that failed."""
    start, collapsed = _softened(plan, maximum), count_collapsed(plan, maximum)
    while True:
        other = next_plan()
        climb = climb_from(other, start, _RULE)
        if climb.converged and climb.collapsed <= collapsed:
            yield params_of(other, aligned(other, climb, start)), len(climb.lines) - 1
        else:
            yield None


def aligned(plan: Plan, climb: Climb, reference: dict[str, Tensor]) -> Climb:
    """The same maximum, with the labels of `reference`."""
    if not plan.program.summed:
        return climb
    return relabelled(plan, climb, plan.encode(reference), _RULE) or climb


def _softened(plan: Plan, params: dict[str, Tensor]) -> dict[str, Tensor]:
    """Probabilities moved a little towards their initial values: EM could never leave an exact 0."""
    softened = dict(params)
    for name, item in plan.program.free.items():
        constraint = base_constraint(item.constraint)
        if constraint is constraints.simplex or hasattr(constraint, "upper_bound"):
            softened[name] = params[name].lerp(item.value, _SOFTENING)
    return softened
