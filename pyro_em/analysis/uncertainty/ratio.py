"""The parametric bootstrap of a likelihood ratio, which between numbers of components is not chi-squared."""

import itertools
import numbers
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...em import search
from ...em.search import settled
from ...estimate import Estimate
from ...planning import make_plan
from ...program import Program, isolated
from ...progress import Progress
from ..criteria import same_values
from ..feedback import Feedback
from ..observations import data_sites, full_shape, observed
from ..weighting import repeated_rows, scaled_site, written_out
from .refitting import observing, simulations

_TOL = 1e-3  # nats; a replicate with a class too many crawls on for digits that no p-value needs


@dataclass(frozen=True)
class RatioTest:
    """Twice the gain in log-likelihood, and how often data from the smaller model gave as much."""

    statistic: float
    p_value: float  # (1 + replicates at least as large) / (1 + replicates)
    replicates: Tensor = field(repr=False)


def ratio_test(
    null: Estimate, alternative: Estimate, statistic: float, count: int, seed: int | None, progress: bool
) -> RatioTest:
    """Each replicate fits both models to simulated data, with the search that fitted them to the real data."""
    if not isinstance(count, numbers.Integral) or count < 1:
        raise ValueError(f"replicates={count!r}: give a whole number, at least 1")
    if null.inference != "em" or alternative.inference != "em":
        raise ValueError('the test compares exact maxima, so fit both models with inference="em"')
    found = []
    with isolated(seed), Progress("likelihood ratio", progress, count, "replicates") as bar:
        small, large = _unweighted(null), _unweighted(alternative)
        twins = _twins(small, large)
        ours, theirs = Feedback(small), Feedback(large)
        for drawn in itertools.islice(simulations(ours, null.params), count):
            below = _maximum(null, observing(ours, drawn))
            above = _maximum(alternative, observing(theirs, {twin: drawn[name] for name, twin in twins.items()}))
            found.append(2 * (above - below))
            bar.show(len(found))
    replicates = torch.tensor(found, dtype=torch.float64)
    # Two fits of one maximum differ by their tolerance, which must not break a tie.
    return RatioTest(statistic, (1 + int((replicates >= statistic - 4 * _TOL).sum())) / (1 + count), replicates)


def _unweighted(estimate: Estimate) -> Program:
    if name := scaled_site(estimate.program):
        raise ValueError(
            f"site {name!r} is under `poutine.scale`, and the test simulates each row once; "
            "pass frequencies to `fit` as `weights=` instead"
        )
    if estimate.options.weights is None:
        return estimate.program
    rows = repeated_rows(estimate)
    if rows is None or (program := written_out(estimate.program, rows)) is None:
        raise ValueError(
            "the test simulates each row on its own, so `weights` must be whole numbers, "
            "not for the groups of long data, and the model must take all its data as arguments"
        )
    return program


def _twins(small: Program, large: Program) -> dict[str, str]:
    """For each observed site of one model, that of the other: by name, or failing that in order."""
    ours, theirs = ({site.name: site for site in data_sites(program)} for program in (small, large))
    if not ours:
        raise ValueError("the test simulates data, and the model has no site with `obs=` to simulate")
    names = ours if ours.keys() == theirs.keys() else theirs
    shapes = [{name: full_shape(sites[name]) for name in order} for sites, order in ((ours, ours), (theirs, names))]
    if list(shapes[0].values()) != list(shapes[1].values()):
        raise ValueError(f"the two models must observe sites of the same shapes, but have {shapes[0]} and {shapes[1]}")
    twins = dict(zip(ours, names, strict=True))
    for name, twin in twins.items():
        # A simulated row goes into the same place in both models, where it must meet the same covariates and gaps.
        if not same_values(observed(ours[name]), observed(theirs[twin])):
            raise ValueError(
                f"site {name!r} of the null and site {twin!r} of the alternative hold their values in different "
                "places. Fit both models to the same rows, in the same order."
            )
    return twins


def _maximum(estimate: Estimate, program: Program) -> float:
    plan = make_plan(program)
    options = replace(estimate.options, weights=None, progress=False, tol=max(estimate.options.tol or 0, _TOL))
    plan, outcome = settled(plan, search(plan, options), options)
    return float(plan.pointwise(outcome.params).sum())
