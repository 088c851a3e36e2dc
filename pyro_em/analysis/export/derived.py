"""The arrays that follow from draws of the parameters."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...estimate import Estimate
from ...planning import Plan
from ...program import Program, inputs_of
from ...program.mapping import mapped
from ..latents import latent_sites
from ..observations import entries
from ..simulation.simulator import BLOCK
from ..uncertainty.surface import over_draws
from ..weighting import are_frequencies

Params = Mapping[str, Tensor]  # with a first dimension of draws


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
    with estimate.modules():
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
