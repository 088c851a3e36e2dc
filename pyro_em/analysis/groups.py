"""The arrays that follow from draws of the parameters."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..estimate import Estimate
from ..planning import Plan
from ..program import Program, Role, Site, inputs_of
from ..program.drawing import mapped, whole_variables
from ..program.modules import module_mode
from .observations import full_shape
from .simulator import BLOCK
from .surface import over_draws
from .weighting import are_frequencies

Params = Mapping[str, Tensor]  # with a first dimension of draws


def fitted_modules(estimate: Estimate) -> AbstractContextManager:
    """The scope in which the model's modules act as they did at the end of the fit."""
    approximation = estimate.outcome.approximation
    return module_mode(False, estimate.program.call.model) if approximation is None else approximation.scope()


def latent_sites(program: Program) -> list[Site]:
    """The sites that are summed or integrated out."""
    return [site for site in program.sites if site.role in (Role.SUMMED, Role.INTEGRATED)]


def entries(sites: list[Site]) -> int:
    """The size of one draw of these sites."""
    return sum(math.prod(full_shape(site)) for site in sites)


def latent_draws(estimate: Estimate, program: Program, params: Params, count: int) -> dict[str, Tensor]:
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


def deterministic_names(program: Program, with_latents: bool, with_params: bool) -> list[str]:
    """The `pyro.deterministic` sites that the draws at hand determine and move."""
    latents, names = {site.name for site in latent_sites(program)}, []
    for name, value in program.deterministic.items():
        inputs = inputs_of(program.value(value)) | program.tape.escaped.keys()
        if with_latents if inputs & latents else with_params:
            names.append(name)
    return names


def deterministic_draws(
    estimate: Estimate, program: Program, names: list[str], params: Params, latents: Params
) -> dict[str, Tensor]:
    """Their values under each draw."""

    def one(values: dict[str, Tensor]) -> dict[str, Tensor]:
        run = program.run({name: values[name] for name in params}, {name: values[name] for name in latents})
        return {name: torch.as_tensor(run.deterministic[name]) for name in names}

    given = {**params, **latents}
    size, count = max(1, BLOCK // entries(program.sites)), len(next(iter(given.values())))
    with fitted_modules(estimate):
        blocks = [
            mapped(one, {name: value[start : start + size] for name, value in given.items()})
            for start in range(0, count, size)
        ]
    return {name: torch.cat([block[name] for block in blocks]) for name in names}


def log_likelihood(plan: Plan, params: Params, weights: Tensor | None) -> Tensor:
    """(draws, rows), with a row repeated as often as its frequency, or multiplied by any other kind of weight."""
    rows = over_draws(plan, plan.pointwise, params)
    if weights is None:
        return rows
    return (
        rows.repeat_interleave(weights.long(), 1)
        if are_frequencies(weights)
        else (rows * weights).where(weights > 0, 0)
    )
