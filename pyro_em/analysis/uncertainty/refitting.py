"""Fit again from an estimate: on the same rows under other weights, or on simulated data."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from pyro import poutine
from torch import Tensor

from ...em.loop import Climb, Climbs, Rule
from ...families.base import AT_FLOOR
from ...planning import Plan
from ...planning.newton import Newton
from ...program import Program, record
from ...program.drawing import under
from ..feedback import Feedback
from ..observations import require_simulable
from ..simulation.simulator import Simulator

_TOGETHER = 32


def climb_from(plan: Plan, params: Mapping[str, Tensor], rule: Rule | None = None) -> Climb:
    """EM from these values, until it stops."""
    with torch.no_grad():
        climbs = Climbs(plan, plan.encode(params), rule or Rule())
        (climb,) = climbs.all
        while not climb.status:
            climbs.advance([climb])
    return climb


def params_of(plan: Plan, climb: Climb) -> dict[str, Tensor]:
    """The free parameters where a climb stands."""
    return {name: value[0] for name, value in plan.decode(climb.theta[None]).items() if name in plan.program.free}


def count_collapsed(plan: Plan, params: Mapping[str, Tensor]) -> int:
    """The number of spreads at their floor."""
    with torch.no_grad():
        return int((plan.expect(plan.encode(params)).sharpness > AT_FLOOR).sum())


def reweighted(plan: Plan, factors: Tensor) -> Plan:
    """The plan with each row's weight multiplied. Only the engines hold weights, so nothing is planned again."""
    parts = []
    for part, own in zip(plan.parts, factors.split([part.unit.rows for part in plan.parts]), strict=True):
        weights = own if part.weights is None else own * part.weights
        parts.append(replace(part, engine=part.engine.reweighted(weights), weights=weights))
    numeric = copy.copy(plan.numeric)
    # A Hessian kept from other weights can stall the climb.
    numeric.newton = Newton(numeric.newton.logarithmic, numeric.newton.curvature)
    return replace(plan, parts=parts, numeric=numeric)


def simulations(feedback: Feedback, params: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Data sets from these values of the parameters. One run of a loop makes many."""
    require_simulable(feedback.program)
    simulator = Simulator(feedback.program, feedback)
    count = _TOGETHER if len(feedback.sites) > _TOGETHER // 4 else 1
    while True:
        drawn = simulator.data({name: value.expand(count, *value.shape) for name, value in params.items()}, count)
        yield from ({name: value[index] for name, value in drawn.items()} for index in range(count))


def observing(feedback: Feedback, data: Mapping[str, Tensor]) -> Program:
    """The model read with other values at its observed sites, and as their lags. What was missing stays missing."""
    values, program = {}, feedback.program
    for site in feedback.sites:
        value = data[site.name]
        values[site.name] = value if site.present is None else value.double().where(site.present, torch.nan)
    call = feedback.call_with(feedback.fed(feedback.flat(values)))
    return record(under(poutine.condition(data=values), call), program.reading)
