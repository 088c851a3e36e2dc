"""The number of free dimensions once continuous latents are integrated out, which can flatten more directions."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..posteriors import Engine
from ..program import Parameter
from ..program.loading import reread
from ..program.sites import base_constraint
from .cost import seconds_a_pass
from .gradient_steps import gradient_of
from .packing import Packing
from .pieces import plan_like
from .plan import Part, Plan

MOST_COORDINATES = 2500  # a larger set is counted as it stands
WORTH_A_PLAN = 0.02  # seconds
_MANY = 500  # coordinates


def count_spanned(plan: Plan, fitted: Mapping[str, Tensor], packing: Packing, nominal: int) -> int:
    """What the likelihood can tell at one point is spanned by its gradients for many other sets of data.

    A rotation of factors is outside that span. `nominal` is the count if nothing is.
    """
    generator = torch.Generator().manual_seed(0)
    on_grid = any(site.grid for site in plan.view.latents)
    if not 0 < packing.size <= MOST_COORDINATES or (on_grid and plan.view.rows < 4 * packing.size):
        return nominal
    rank, least, shorter = 0, 1e-4 if on_grid else 1e-8, _shorter(plan, packing.size)
    for values in [fitted, {}][: 1 + (packing.size <= _MANY)]:  # at the fit, a variance may have vanished
        free = plan.program.free.items()
        params = {name: _generic(item, values.get(name, item.value), generator)[None] for name, item in free}
        gradients = partial(_gradients, packing=packing, params=params, generator=generator)
        found = _span(jacobian := gradients(shorter or plan, packing.size + 8), least)
        # The first rows tell all there is if a gradient from all the rows adds nothing to theirs.
        if shorter and found < nominal and _span(torch.cat([jacobian, gradients(plan, 1)]), least) != found:
            found = _span(gradients(plan, packing.size + 8), least)
        if (rank := max(rank, found)) == nominal:
            break
    return rank


def _shorter(plan: Plan, coordinates: int) -> Plan | None:
    """A plan for the first rows or steps, if that is worth making and the model allows it."""
    program, rows = plan.program, plan.view.rows
    shape = max((item.shape for item in program.call.args if isinstance(item, Tensor)), key=math.prod, default=())
    size = rows if rows > 1 and rows in shape else max(shape, default=0)
    count = 4 if size == rows and _only_jitters(plan) else 64 + 8 * coordinates
    if size > 4 * count and coordinates * seconds_a_pass(plan) > WORTH_A_PLAN:
        with suppress(ValueError, RuntimeError, IndexError):
            return plan_like(plan, reread(program, program.take(slice(count), size)), None)
    return None


def _only_jitters(plan: Plan) -> bool:
    """Whether other data is made by moving the observations, which each start does in its own way."""
    return not plan.view.summed and all(hasattr(part.engine, "jittered") for part in plan.parts)


def _gradients(
    plan: Plan, count: int, packing: Packing, params: dict[str, Tensor], generator: torch.Generator
) -> Tensor:
    """Of the log-likelihood, for at least so many sets of data."""
    free, gradients = packing.pack(params, 1), list[Tensor]()
    batch = max(min(int(0.05 / seconds_a_pass(plan)), 64, count), 1) if _only_jitters(plan) else 1
    while len(gradients) * batch < count:
        parts = [replace(part, engine=_on_other_data(part, generator)) for part in plan.parts]
        points = free.expand(batch, -1).clone().requires_grad_()
        with torch.no_grad():
            statistics = replace(plan, parts=parts).expect(plan.encode(packing.unpack(points))).statistics
        with torch.enable_grad():
            total = plan.expected(packing.unpack(points), statistics)
            if plan.program.priors:  # they identify nothing
                total = total - plan.prior_at(packing.unpack(points))
            gradients.append(gradient_of(total, points))
    return torch.cat(gradients)


def _span(gradients: Tensor, least: float) -> int:
    gradients = torch.nn.functional.normalize(gradients, dim=1)  # or one from more rows would drown the others
    length = gradients.norm(dim=0)
    scaled = gradients / torch.where(length > 1e-14 * length.median(), length, math.inf)
    large = scaled.shape[1] > _MANY  # a column that the earlier ones span has next to nothing left in R
    values = torch.geqrf(scaled).a.diagonal().abs() if large else torch.linalg.svdvals(scaled)
    return int((values > least * values.max()).sum())


def _on_other_data(part: Part, generator: torch.Generator) -> Engine:
    """With the rows weighted at random; or with the observations moved, if they are all that there is."""
    weights = torch.rand(part.unit.rows, dtype=torch.float64, generator=generator) ** 8
    engine: Any = part.engine
    if getattr(engine, "others", True) or not hasattr(engine, "jittered"):
        engine = engine.reweighted(weights if part.weights is None else weights * part.weights)
    return engine.jittered(generator) if hasattr(engine, "jittered") else engine


def _generic(parameter: Parameter, value: Tensor, generator: torch.Generator) -> Tensor:
    """Near the fit, whose scale suits the data. A spread that has vanished takes the size of its fellows."""
    if base_constraint(parameter.constraint) is constraints.real:
        noise = torch.rand(value.shape, dtype=value.dtype, generator=generator)
        return value + 0.01 * noise * (float(value.std(correction=0)) or float(value.abs().max()) or 1.0)
    if base_constraint(parameter.constraint) is constraints.positive:
        value = value.clamp(min=0.05 * float(value.median()))
    return parameter.nudged(value, generator)
