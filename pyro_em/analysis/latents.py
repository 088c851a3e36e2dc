"""What a fit says of its latents: from the exact posterior after EM, and from the guide after SVI."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..estimate import Estimate
from ..posteriors import Posterior
from ..program import Program, Role, Site
from ..program.drawing import whole_variables


def latent_sites(program: Program) -> list[Site]:
    """The sites that are summed or integrated out."""
    return [site for site in program.sites if site.role in (Role.SUMMED, Role.INTEGRATED)]


def _exact(estimate: Estimate, program: Program) -> Posterior:
    plan = estimate.plan_for(program)
    assert plan is not None
    return plan.posterior(estimate.params)


def marginals(estimate: Estimate, program: Program) -> dict[str, Any]:
    """Each latent's distribution."""
    fitted = estimate.outcome.approximation
    return _exact(estimate, program).marginals() if fitted is None else fitted.posterior(program)


def best(estimate: Estimate, program: Program) -> dict[str, Tensor]:
    """The jointly most probable values."""
    fitted = estimate.outcome.approximation
    return _exact(estimate, program).best() if fitted is None else fitted.predict(program)


def filtered(estimate: Estimate, program: Program) -> dict[str, Any]:
    """The distribution of each latent of a chain, given the steps so far."""
    plan = estimate.plan_for(program)
    if plan is None or not (found := plan.posterior(estimate.params).filtered()):
        raise ValueError("`filtered` needs a chain with an exact E-step; `pyro_em.explain` shows whether there is one")
    return found


def latent_draws(estimate: Estimate, program: Program, params: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """From the encoder if there is one; otherwise from the exact posterior under each draw of the parameters."""
    if estimate.outcome.approximation is not None:
        return estimate.outcome.approximation.draw(program, count)
    plan = estimate.plan_for(program)
    assert plan is not None
    if not params:
        return plan.posterior(estimate.params).draw(count)
    timelines, drawn = [unit.timeline for unit in plan.view.units if unit.timeline], []
    for theta in plan.encode(params):
        posterior = plan.posterior_at(theta[None])
        with whole_variables(timelines) as members:
            drawn.append(posterior.draw(1))
    found = {name: torch.cat([some[name] for some in drawn]) for name in drawn[0]}
    for name, own in members.items():
        whole = found.pop(name)
        found |= {site.name: whole[:, step] for site, step in own}
    return found
