"""Compare a plan with the model's own `log_prob`, at a random assignment and at parameters other than the initial."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..families.forms import is_impossible, support_only
from ..posteriors import Factor, Posterior
from ..posteriors.posterior import in_site_shape, look_up, sample_states
from ..posteriors.schedule import Layout
from ..program import Plate, Site
from ..program.sites import REACHES
from .plan import Part, Plan
from .priors import log_prior_of

_ROWS = 256  # of big data, compared first; the model is run whole only if those disagree
_MOST_TURNS = 6


def disagreement(plan: Plan) -> str | None:
    """The name of a site near which the plan and the model differ, or None if they agree."""
    generator = torch.Generator().manual_seed(0)
    for reach in REACHES:  # a comparison of overflows would show nothing
        params = {name: item.nudged(item.value, generator, reach) for name, item in plan.program.free.items()}
        if not plan.numeric.sources or (plan.pointwise(params).abs() < 1e30).all():
            break
    if plan.program.row_plate is not None and plan.program.rows > 2 * _ROWS:
        with suppress(RuntimeError, ValueError, IndexError):  # the model holds sizes or data of its own
            if _compare(plan, params, _ROWS) is None:
                return None
    return _compare(plan, params, None)


def _compare(plan: Plan, params: Mapping[str, Tensor], rows: int | None) -> str | None:
    forms = plan.forms(plan.encode(params))
    factors = [
        [_first_rows(factor, part.plate, rows) for factor in part.engine.factors(forms, rows)] for part in plan.parts
    ]
    # A latent with few places needs several assignments before it has been in each of its states.
    scarce = [len(site.states) for site in plan.program.summed if math.prod(site.shape) < 4 * len(site.states)]
    for turn in range(min(max(scarce, default=1), _MOST_TURNS)):
        states: dict[Site, Tensor] = {}
        for part, some in zip(plan.parts, factors, strict=True):
            states |= _assignment(part, some, turn, rows)
        if (name := _compare_at(plan, params, factors, states, rows)) is not None:
            return name
    return None


def _compare_at(
    plan: Plan, params: Mapping[str, Tensor], factors: list[list[Factor]], states: dict[Site, Tensor], rows: int | None
) -> str | None:
    program = plan.program
    latents = {site.name: site.states[in_site_shape(site, chosen)] for site, chosen in states.items()}
    run = program.run(params, latents, None if rows is None else program.take(slice(rows)))
    if [site.name for site in run.sites] != [site.name for site in program.sites]:
        return min(
            {site.name for site in run.sites} ^ {site.name for site in program.sites}, default=program.sites[0].name
        )
    twins = dict(zip(program.sites, run.sites, strict=True))
    with run.mode:
        densities = {
            site: twins[site].weighted_log_prob().expand(twins[site].shape)
            for unit in program.units
            for site in unit.sites
        }
        priors = [log_prior_of(twins[site]).expand(site.shape).sum() for site in program.priors]

    for unit, part, some in zip(program.units, plan.parts, factors, strict=True):
        theirs = [
            _by_row(densities[site], None if unit.plate is None else site.axis(unit.plate)) for site in unit.sites
        ]
        ours = sum(_at(factor, unit.plate, states) for factor in some)
        scale = part.scale[:rows] if isinstance(part.scale, Tensor) else part.scale
        if not _agree(torch.as_tensor(ours) * scale, theirs):
            return unit.sites[-1].name
    return program.priors[0].name if priors and not _agree(torch.tensor(plan.log_prior(params)), priors) else None


def _first_rows(factor: Factor, plate: Plate | None, rows: int | None) -> Factor:
    """The factor on a shorter plate."""
    if rows is None or plate is None:
        return factor
    axis = [own.dim for own in factor.plates].index(plate.dim)
    log_density = factor.log_density[(slice(None),) * (1 + len(factor.scope) + axis) + (slice(rows),)]
    return Factor(
        factor.scope, (*factor.plates[:axis], replace(plate, size=rows), *factor.plates[axis + 1 :]), log_density
    )


def _assignment(part: Part, factors: list[Factor], turn: int, rows: int | None) -> dict[Site, Tensor]:
    """States spread evenly over the possible ones. torch clamps a probability of 0, so others cannot be compared."""
    flat = [factor._replace(log_density=support_only(factor.log_density)) for factor in factors]
    if any(factor.log_density.any() for factor in flat):
        plate = part.plate if rows is None or part.plate is None else replace(part.plate, size=rows)
        generator = torch.Generator().manual_seed(turn)
        return Posterior([(flat, part.latents, plate)]).walk(lambda _, logits: sample_states(logits, generator))
    generator, states = torch.Generator().manual_seed(0), {}
    for site in part.latents:
        shape = [rows if rows and own == part.plate else own.size for own in site.plates]
        first = torch.randint(len(site.states), (), generator=generator)
        states[site] = (torch.randperm(math.prod(shape), generator=generator).view(shape) + first + turn) % len(
            site.states
        )
    return states


def _at(factor: Factor, plate: Plate | None, states: dict[Site, Tensor]) -> Tensor:
    table = factor.log_density[0].expand(Layout(factor.scope, factor.plates).sizes)
    axis = None if plate is None else [own.dim for own in factor.plates].index(plate.dim)
    return _by_row(look_up(table, factor.scope, factor.plates, states), axis)


def _by_row(entries: Tensor, axis: int | None) -> Tensor:
    return entries.sum() if axis is None else entries.movedim(axis, 0).reshape(entries.shape[axis], -1).sum(1)


def _agree(ours: Tensor, theirs: list[Tensor]) -> bool:
    total, size = sum(theirs), sum(part.abs() for part in theirs)
    close = (ours - total).abs() <= 1e-8 * size + 1e-6 * len(theirs)
    return bool((close | is_impossible(ours) | (ours.isnan() & torch.as_tensor(total).isnan())).all())
