"""The means of the observations under the posterior: of them all, and of the gaps given everything else."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as kinds

from ...estimate import Estimate
from ...families.forms import times
from ...posteriors.gaps import Gaps
from ...posteriors.listed import Listed
from ...program import Program, Site
from ...program.shapes import compact
from ...program.sites import JOINT_NORMALS
from ...program.statements import append_dims, peel
from ..observations import data_sites, observed
from .expectations import Expectations, mean_in_full
from .points import read_at

_DRAWS = 200  # from an encoder


def reconstruct(estimate: Estimate, program: Program) -> dict[str, Tensor]:
    """The expected observations given each row's posterior. For a Categorical site, each category's probability."""
    if (approximation := estimate.outcome.approximation) is not None:
        with approximation.on(program) as answers:
            return answers.reconstruct()
    plan, priors = estimate.plan_for(program), set(program.priors)
    assert plan is not None
    names = {site.name for site in data_sites(program) if site.label is None and site not in priors}
    return Expectations(plan, estimate.params).means(mean_in_full, names)


def impute(estimate: Estimate, program: Program) -> dict[str, Tensor]:
    """By observed site. It is exact wherever the model allows, whatever method fitted it."""
    sites = data_sites(program)
    data = {site.name: observed(site).clone() for site in sites}
    gappy = [site for site in sites if data[site.name].isnan().any()]
    means = _means(estimate, program, [site for site in gappy if site.label is None])
    if labels := [site for site in gappy if site.label is not None]:
        plan = estimate.plan_for(program)
        found = (
            plan.posterior(estimate.params).marginals() if plan else estimate.outcome.approximation.posterior(program)
        )
        means |= {site.name: _expected_label(site, found[site.name]) for site in labels}
    for site in gappy:
        given, mean = data[site.name], means[site.name]
        kind = _emission(site)
        if isinstance(kind, kinds.Categorical):
            data[site.name] = given.where(~given.isnan(), mean.argmax(-1).reshape(given.shape)).long()
            continue
        if isinstance(kind, kinds.OneHotCategorical):
            mean = torch.nn.functional.one_hot(mean.argmax(-1), mean.shape[-1])
        data[site.name] = given.where(~given.isnan(), mean.reshape(given.shape))
    return data


def _emission(site: Site) -> Any:
    return peel(getattr(site.distribution, "observation_dist", site.distribution), None, 0)[0]


def _means(estimate: Estimate, program: Program, sites: list[Site]) -> dict[str, Tensor]:
    if not sites:
        return {}
    plan, params = estimate.plan_for(program), estimate.params
    if plan is not None:
        return Expectations(plan, params).means(_given_the_rest, {site.name for site in sites})
    means = reconstruct(estimate, program)
    if reads := {site.name: _given_the_rest for site in sites if isinstance(site.distribution, JOINT_NORMALS)}:
        drawn = estimate.outcome.approximation.draw(program, _DRAWS)
        means |= dict.fromkeys(reads, torch.zeros(()))
        for index in range(_DRAWS):
            found = read_at(program, params, reads, {name: values[index] for name, values in drawn.items()})
            means |= {name: means[name] + value / _DRAWS for name, value in found.items()}
    return means


def _given_the_rest(site: Site) -> Tensor:
    """The site's mean. The missing coordinates of a multivariate Normal are regressed on those beside them."""
    mean = mean_in_full(site)
    if site.present is None or not isinstance(site.distribution, JOINT_NORMALS):
        return mean
    present = site.present if site.mask is None else site.present & append_dims(site.mask, 1)
    own = site if site.component is None else replace(site, component=compact(site.component))
    tril = own.pick(compact(site.distribution.scale_tril), 2)
    root = torch.linalg.solve_triangular(tril, torch.eye(mean.shape[-1], dtype=tril.dtype), upper=False)
    root = root[(None,) * (mean.dim() + 2 - root.dim())]
    residuals = torch.where(present, site.value - mean, 0)
    gaps = Gaps(~present.expand(mean.shape), root.shape[1:-2])
    return mean + gaps.fill(root, times(root, residuals[None])[..., None]).change[0, ..., 0]


def _expected_label(site: Site, marginal: Any) -> Tensor:
    """A partly known latent's mean, or for a Categorical each category's probability."""
    coded = isinstance(site.distribution, kinds.Categorical)
    if not isinstance(marginal, Listed):
        return marginal.probs if coded else marginal.mean
    states = torch.nn.functional.one_hot(marginal.states) if coded else marginal.states
    return torch.tensordot(marginal.probs, states.double(), 1)
