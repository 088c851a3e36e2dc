"""Compare a plan with the model's own `log_prob`, at a random assignment and at parameters other than the initial."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..families.forms import support_only
from ..posteriors import Factor
from ..posteriors.elimination import Tables
from ..posteriors.listed import look_up, sample_states, values_of
from ..posteriors.schedule import Layout
from ..program import Call, Plate, Site
from ..program.hidden import duration, hides_chain
from ..program.scope import uncollected
from .entry_check import Path, Trial, agree
from .independence import probe
from .plan import Part, Plan
from .priors import log_prior_of

_ROWS = 256  # of big data, compared first; the model is run whole only if those disagree
_MOST_TURNS = 6


def disagreement(plan: Plan) -> str | None:
    """The name of a site near which the plan and the model differ, or None if they agree."""
    program = plan.program
    # Only a numerical form can overflow, and finding that out takes a pass.
    params = probe(plan)[0] if plan.numeric.sources else program.nudged(torch.Generator().manual_seed(0))
    rows = _ROWS if program.row_plate is not None and program.rows > 2 * _ROWS else None
    call = program.call if rows is None else program.take(slice(rows))
    opened = [site for site in program.sites if hides_chain(site)] if plan.has_chains else []
    if len(opened) == 1 and duration(opened[0]) > 2 * _ROWS:
        call = program.take(slice(_ROWS), duration(opened[0]), call)
    cast = program.tape.was_needed or bool(program.tape.escaped)
    if call is not program.call or not cast:
        # The model may hold sizes or data of its own, and a `log_prob` that was not recorded may need a cast.
        with suppress(RuntimeError, ValueError, IndexError, TypeError):
            if _compare(plan, params, rows, call, cast) is None:
                return None
    return _compare(plan, params, None, program.call, cast=True)


@uncollected()
def _compare(plan: Plan, params: Mapping[str, Tensor], rows: int | None, call: Call, cast: bool) -> str | None:
    forms = plan.forms(plan.encode(params))
    parts: list[Any] = [part for part in plan.parts if hasattr(part.engine, "factors") and not part.unit.picks]
    paths = [
        (Path if part.unit.timeline else Trial)(part, rows)
        for part in plan.parts
        if all(part is not own for own in parts)
    ]
    factors = [[_first_rows(factor, part.plate, rows) for factor in part.engine.factors(forms, rows)] for part in parts]
    # A latent with few places needs several assignments before it has been in each of its states.
    scarce = [len(s.states) for part in parts for s in part.latents if math.prod(s.shape) < 4 * len(s.states)]
    for turn in range(min(max(scarce, default=1), _MOST_TURNS)):
        states: dict[Site, Tensor] = {}
        for part, some in zip(parts, factors, strict=True):
            states |= _assignment(part, some, turn, rows)
        latents = values_of(states) | {name: value for path in paths for name, value in path.latents.items()}
        run = plan.program.run(params, latents, call, cast)
        theirs, ours = ([site.name for site in sites] for sites in (run.sites, plan.program.sites))
        if theirs != ours:
            return min({*theirs} ^ {*ours}, default=ours[0])
        twins = dict(zip(plan.program.sites, run.sites, strict=True))
        with run.mode:
            names = [path.disagreement(forms, twins) for path in paths]
            names += [_in_rows(part, some, states, twins, rows) for part, some in zip(parts, factors, strict=True)]
            priors = [log_prior_of(twins[site]).expand(site.shape).sum() for site in plan.program.priors]
        if priors and not agree(torch.tensor(plan.log_prior(params)), priors):
            names.append(plan.program.priors[0].name)
        if name := next(filter(None, names), None):
            return name
    return None


def _in_rows(
    part: Part, factors: list[Factor], states: dict[Site, Tensor], twins: Mapping[Site, Site], rows: int | None
) -> str | None:
    plate, sites = part.plate, part.unit.sites
    axes = [None if plate is None else site.axis(plate) for site in sites]
    densities = [twins[site].weighted_log_prob().expand(twins[site].shape) for site in sites]
    with torch._C.DisableTorchFunction():
        theirs = list(map(_by_row, densities, axes))
        ours = torch.as_tensor(sum(_at(factor, plate, states) for factor in factors))
        scale = part.scale[:rows] if isinstance(part.scale, Tensor) else part.scale
        return None if agree(ours * scale, theirs) else sites[-1].name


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
        return Tables(flat, part.latents, plate).walk(lambda _, logits: sample_states(logits, generator))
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
