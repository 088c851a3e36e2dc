"""What the information criteria need: the size of the sample, how sharply it is classified, and that it is shared."""

import math

import torch
from torch import Tensor

from ..errors import IntractableError
from ..estimate import Estimate
from ..program import Site, isolated
from .observations import data_sites, observed
from .weighting import row_weights


def sample_size(estimate: Estimate) -> float:
    """The rows that hold any data, with their weights. In a series it is the observations that count."""
    program = estimate.program
    sites = data_sites(program)
    if sites and (program.rows == 1 or any(map(_in_series, program.sites))):
        return _observations(estimate, sites)
    if estimate.plan is None:
        return float(row_weights(estimate).sum())
    units = zip(estimate.plan.parts, program.units, strict=True)
    return sum(unit.rows if part.weights is None else float(part.weights.sum()) for part, unit in units)


def _in_series(site: Site) -> bool:
    return site.in_markov or hasattr(site.distribution, "duration")


def _observations(estimate: Estimate, sites: list[Site]) -> float:
    plate, weights, total = estimate.program.row_plate, row_weights(estimate), 0.0
    for site in sites:
        seen = ~observed(site).isnan()
        own = len(site.distribution.event_shape) - hasattr(site.distribution, "duration")
        seen = seen.flatten(-own).any(-1) if own > 0 else seen
        if plate is not None and plate in site.plates:
            total += float((seen.movedim(site.axis(plate), -1) * weights).sum())
        else:
            total += float(seen.sum() * weights.mean())
    return total


def log_certainty(estimate: Estimate) -> float:
    """The log posterior probability of the jointly likeliest discrete states, with the rows' weights."""
    if not estimate.program.summed:
        return 0.0
    if (plan := estimate.plan) is None:
        raise IntractableError(
            "ICL needs the exact posterior of the discrete latents, and this model has none; use BIC"
        )
    parts = {latent: part for part in plan.parts for latent in part.latents}
    terms: list[float] = []

    def follow(latent: Site, logits: Tensor) -> Tensor:
        part, states = parts[latent], best[latent]
        chosen = logits.log_softmax(-1).expand(*states.shape, -1).gather(-1, states[..., None])[..., 0]
        if part.weights is not None:
            chosen = chosen if part.plate is None else chosen.movedim(latent.plates.index(part.plate), -1)
            chosen = torch.where(part.weights > 0, chosen * part.weights, 0)
        terms.append(float(chosen.sum()))
        return states

    with isolated(0), torch.no_grad():
        posterior = plan.posterior(estimate.params)
        best = posterior.walk(lambda _, logits: logits.argmax(-1), maximise=True)
        posterior.walk(follow)
    return math.fsum(terms)


def same_data(first: Estimate, second: Estimate) -> bool:
    """Whether two fits saw the same observations, however their sites are cut and their rows ordered or weighted."""
    return torch.allclose(_moments(first), _moments(second), 1e-6, 0)


def _moments(estimate: Estimate) -> Tensor:
    program, total = estimate.program, torch.zeros(3, dtype=torch.float64)
    for unit, weights in zip(program.units, row_weights(estimate).split([u.rows for u in program.units]), strict=True):
        for site in (site for site in data_sites(program) if site in unit.sites):
            value = observed(site).double()
            if isinstance(site.distribution, torch.distributions.OneHotCategorical):
                value = value @ torch.arange(value.shape[-1], dtype=value.dtype)
            value = value if unit.plate is None else value.movedim(site.axis(unit.plate), -1)
            total += torch.stack([(some * weights).nansum() for some in (~value.isnan(), value.abs(), value.square())])
    return total
