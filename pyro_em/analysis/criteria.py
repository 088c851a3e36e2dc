"""What the information criteria need: the size of the sample, how sharply it is classified, and that it is shared."""

import math

import torch
from torch import Tensor

from ..errors import IntractableError
from ..estimate import Estimate
from ..program import Site, Unit, isolated, rolled
from ..program.statements import append_dims
from ..scale.chunks import same
from .observations import data_sites, observed
from .weighting import row_view, row_weights


def sample_size(estimate: Estimate) -> float:
    """The rows or groups that hold any data, with their weights. In a series, or a single row, the observations."""
    program, plan = estimate.program, estimate.plan
    sites, view = data_sites(program), plan.view if plan else rolled(program)
    if sites and (view.rows == 1 or (plan and plan.has_chains) or any(map(_in_series, program.sites))):
        return _observations(estimate, sites)
    if plan is None:
        return float(view.rows if estimate.options.weights is None else estimate.options.weights.sum())
    total = 0.0
    for part in plan.parts:
        unit = part.unit
        weights = torch.ones(unit.rows, dtype=torch.float64) if part.weights is None else part.weights
        total += float((weights if part.latents else weights * _row_scale(unit)).sum())
    return total


def _row_scale(unit: Unit) -> Tensor:
    """Each row's `poutine.scale`, which a plan counts among its weights only where the row has latents."""
    scales = []
    for site in unit.sites:
        scale = torch.as_tensor(site.scale, dtype=torch.float64).expand(site.shape)
        scale = scale if unit.plate is None else scale.movedim(site.axis(unit.plate), 0)
        scales.append(scale.reshape(unit.rows, -1).amax(1))
    return torch.stack(scales).amax(0)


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
    if (plan := estimate.plan) is None:
        if not estimate.program.summed:
            return 0.0
        raise IntractableError(
            "ICL needs the exact posterior of the discrete latents, and this model has none; use BIC"
        )
    with isolated(0), torch.no_grad():
        rows = [beliefs.certainty() for beliefs in plan.posterior(estimate.params).parts]
    weights = [part.weights for part in plan.parts if part.latents]
    return math.fsum(
        float(own.sum() if weight is None else own[weight > 0] @ weight[weight > 0])
        for own, weight in zip(rows, weights, strict=True)
    )


def same_data(first: Estimate, second: Estimate) -> bool:
    """Whether two fits saw the same observations, however their sites are cut and their rows ordered or weighted."""
    given = [[row_weights(own), *map(observed, data_sites(own.program))] for own in (first, second)]
    if same(*given):  # the usual case needs no sorting
        return True
    (ours, our_weights), (theirs, their_weights) = _sorted_values(first), _sorted_values(second)
    if not math.isclose(our_weights.sum(), their_weights.sum(), rel_tol=1e-7):
        return False
    if not len(ours):
        return True
    ranks = torch.cat([weights.cumsum(0) - weights / 2 for weights in (our_weights, their_weights)])
    return same_values(
        ours[torch.searchsorted(our_weights.cumsum(0)[:-1], ranks)],
        theirs[torch.searchsorted(their_weights.cumsum(0)[:-1], ranks)],
    )


def same_values(ours: Tensor, theirs: Tensor) -> bool:
    """Equal but for rounding, with the same gaps. The tolerance follows the spread, since an offset can be huge."""
    ours, theirs = ours.double(), theirs.double()
    if not torch.equal(seen := ~ours.isnan(), ~theirs.isnan()):
        return False
    ours, theirs = ours[seen], theirs[seen]
    single = any(torch.equal(values, values.float().double()) for values in (ours, theirs))
    spread = float(ours.nan_to_num(0, 0, 0).std(correction=0)) if len(ours) else 0.0
    return torch.allclose(ours, theirs, 1e-6 if single else 1e-12, 1e-6 * spread)


def _sorted_values(estimate: Estimate) -> tuple[Tensor, Tensor]:
    """Every number observed, in rising order, and the weight of its row."""
    program, sites = row_view(estimate), set(data_sites(estimate.program))
    values, counts = [torch.empty(0, dtype=torch.float64)], [torch.empty(0, dtype=torch.float64)]
    for unit, weights in zip(program.units, row_weights(estimate).split([u.rows for u in program.units]), strict=True):
        for site in (site for site in unit.sites if site in sites):
            value = observed(site).double()
            if isinstance(site.distribution, torch.distributions.OneHotCategorical):
                value = value @ torch.arange(value.shape[-1], dtype=value.dtype)
            own = (
                weights[0]
                if unit.plate is None
                else append_dims(unit.spread(site, weights), value.dim() - len(site.shape))
            )
            used = ~value.isnan() & (own > 0)
            values.append(value[used])
            counts.append(own.expand(value.shape)[used])
    ordered, order = torch.cat(values).sort()
    return ordered, torch.cat(counts)[order]
