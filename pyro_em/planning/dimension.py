"""The number of free dimensions of a model, at a generic interior point."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from ..families import REGRESSION
from ..posteriors import Engine
from ..program import Parameter, Program
from ..program.loading import reread
from ..program.sites import REACHES, base_constraint
from .closed import ClosedBlock
from .cost import seconds_a_pass
from .gradient_steps import gradient_of
from .packing import Packing
from .pieces import plan_like
from .plan import Part, Plan
from .sources import Density

MOST_FOR_SPAN = 2500  # coordinates, for a model with continuous latents
MOST_FOR_RANK = 500  # coordinates; a larger set, such as a network's weights, is counted as it stands
_WORTH_A_PLAN = 0.02  # seconds
_LOG_OF_NOTHING = -690.0  # an impossible state's logit is written as -700


def count_free(plan: Plan, fitted: Mapping[str, Tensor]) -> int:
    """Closed blocks are counted from their ties; the other parameters by the rank of the log-densities' Jacobian."""
    forbidden = _forbidden(plan.program, fitted)
    if plan.has_integrals:
        return _count_marginal(plan, fitted, forbidden)
    links = [link for block in plan.blocks for name, link in block.links.items() if name != "coef"]
    counted = sum(link.free for link in links)
    for source, _, entries in (run for link in links for run in link.runs if run[0].parameter in forbidden):
        counted -= int(forbidden[source.parameter or ""].flatten()[entries.unique()].sum())
    regressions = [block for block in plan.blocks if block.family is REGRESSION]
    coefficients = {source.parameter for block in regressions for source, _, _ in block.links["coef"].runs}
    ranked = {name: item for name, item in plan.program.free.items() if name in plan.reasons or name in coefficients}
    packing = _Allowed(ranked, forbidden)
    if not packing.size or packing.size > MOST_FOR_RANK:
        return counted + packing.nominal

    # Overflow or a coincidence can only lower the rank, so the highest at a few points is the generic one.
    generator, rank = torch.Generator().manual_seed(0), 0
    for values, reach in [({}, REACHES[0]), *((fitted, reach) for reach in REACHES[1:])]:
        free = plan.program.free.items()
        params = {name: item.nudged(values.get(name, item.value), generator, reach)[None] for name, item in free}
        rank = max(rank, _rank(plan, regressions, packing, params, generator))
        if rank == packing.nominal:
            break
    return counted + rank


def count_nominal(program: Program, fitted: Mapping[str, Tensor]) -> int:
    """The dimensions of the free parameters' constraints, for a model with no exact plan."""
    return _Allowed(program.free, _forbidden(program, fitted)).nominal


def _forbidden(program: Program, fitted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flags for the probabilities that the model starts at 0, and that the fit left there.

    The model is read again without `init=`, whose zeros may be an earlier fit's estimates.
    """

    def zeros(name: str, value: Tensor) -> Tensor:
        simplex = base_constraint(program.free[name].constraint) is constraints.simplex
        return (value.log() if simplex else value) < _LOG_OF_NOTHING

    found = {name: zeros(name, item.value) & zeros(name, fitted[name]) for name, item in program.free.items()}
    found = {name: flags for name, flags in found.items() if flags.any()}
    with suppress(ValueError), pyro.get_param_store().scope():  # a parameter may have no value but that in `init=`
        own = Program(program.call, replace(program.reading, parameters={})).parameters if found else {}
        found = {name: flags & zeros(name, own[name].value) for name, flags in found.items()}
    return found


class _Allowed(Packing):
    """Coordinates under which the forbidden entries stay impossible."""

    def __init__(self, parameters: Mapping[str, Parameter], forbidden: Mapping[str, Tensor]) -> None:
        super().__init__(parameters)
        self.forbidden = {name: flags for name, flags in forbidden.items() if name in parameters}
        self.simplexes = {
            name for name in self.forbidden if base_constraint(parameters[name].constraint) is constraints.simplex
        }
        self.nominal = sum(map(_nominal, parameters.values())) - sum(int(own.sum()) for own in self.forbidden.values())

    def unpack(self, free: Tensor) -> dict[str, Tensor]:
        params = super().unpack(free)
        for name, flags in self.forbidden.items():
            if name in self.simplexes:
                params[name] = params[name] / (params[name] * ~flags).sum(-1, keepdim=True)
            params[name] = params[name].masked_fill(flags, 0 if name in self.simplexes else -math.inf)
        return params


def _count_marginal(plan: Plan, fitted: Mapping[str, Tensor], forbidden: Mapping[str, Tensor]) -> int:
    """Integrating latents out can flatten more directions, such as a rotation of factors.

    What the likelihood can tell at one point is spanned by its gradients for many other sets of data.
    """
    packing, generator = _Allowed(plan.program.free, forbidden), torch.Generator().manual_seed(0)
    on_grid = any(site.grid for site in plan.view.latents)
    if not 0 < packing.size <= MOST_FOR_SPAN or (on_grid and plan.view.rows < 4 * packing.size):
        return packing.nominal
    rank, least, shorter = 0, 1e-4 if on_grid else 1e-8, _shorter(plan, packing.size)
    for values in [fitted, {}][: 1 + (packing.size <= MOST_FOR_RANK)]:  # at the fit, a variance may have vanished
        free = plan.program.free.items()
        params = {name: _generic(item, values.get(name, item.value), generator)[None] for name, item in free}
        gradients = partial(_gradients, packing=packing, params=params, generator=generator)
        found = _span(jacobian := gradients(shorter or plan, packing.size + 8), least)
        # The first rows tell all there is if a gradient from all the rows adds nothing to theirs.
        if shorter and found < packing.nominal and _span(torch.cat([jacobian, gradients(plan, 1)]), least) != found:
            found = _span(gradients(plan, packing.size + 8), least)
        if (rank := max(rank, found)) == packing.nominal:
            break
    return rank


def _shorter(plan: Plan, coordinates: int) -> Plan | None:
    """A plan for the first rows or steps, if that is worth making and the model allows it."""
    program, rows = plan.program, plan.view.rows
    shape = max((item.shape for item in program.call.args if isinstance(item, Tensor)), key=math.prod, default=())
    size = rows if rows > 1 and rows in shape else max(shape, default=0)
    count = 4 if size == rows and _only_jitters(plan) else 64 + 8 * coordinates
    if size > 4 * count and coordinates * seconds_a_pass(plan) > _WORTH_A_PLAN:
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
    large = scaled.shape[1] > MOST_FOR_RANK  # a column that the earlier ones span has next to nothing left in R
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


def _rank(
    plan: Plan, regressions: list[ClosedBlock], packing: Packing, params: dict[str, Tensor], generator: torch.Generator
) -> int:
    with torch.enable_grad():
        free = packing.pack(params, 1).requires_grad_()
        forms = plan.numeric.forms(params | packing.unpack(free), 1)[0]
        for block in regressions:
            tables = {name: link.table(params | packing.unpack(free), 1) for name, link in block.links.items()}
            forms[block.cells] = block.family.form(tables | {"scale": tables["scale"].detach()})
        terms = [term for part in plan.parts for term in part.engine.terms if term.cells in forms]
        # A table's form says it all; a density that differs by row is known only at the rows.
        outputs = [term.factor(forms).log_density.flatten() for term in terms]
        outputs += [forms[term.cells][0].flatten() for term in terms if term.codes is not None]  # type: ignore[index]
        # A density with fewer values than parameters, such as that of one long series, is known by its arguments.
        for source in plan.numeric.sources:
            if isinstance(source, Density) and source.terms[0].places.numel() < packing.size:
                arguments = list(plan.view.arguments(source.site).values())
                found = plan.view.over_states(source.site, arguments, params | packing.unpack(free))
                outputs += [value.flatten().double() for value in found]
        if not outputs:
            return 0
        values = torch.cat(outputs)
        # Rows far from a start would drown the others.
        size = torch.where(values.abs() < 1e150, 1 / (1 + values.detach().abs()), 0)
        probes = (
            torch.randn(values.shape, dtype=values.dtype, generator=generator) * size for _ in range(packing.size + 8)
        )
        jacobian = torch.cat([gradient_of(values * probe, free, retain_graph=True) for probe in probes])
    # An entry that a mask cancels has a gradient of mere rounding, which must not be scaled up to count.
    length = jacobian.norm(dim=0)
    noise = torch.cat([1e-13 * own.max().expand(len(own)) for own in length.split(packing.sizes) if len(own)])
    return int((torch.linalg.svdvals(jacobian / torch.where(length > noise, length, math.inf)) > 1e-11).sum())


def _nominal(parameter: Parameter) -> int:
    value, constraint = parameter.value, parameter.constraint
    try:
        return biject_to(constraint).inverse_shape(value.shape).numel()
    except NotImplementedError:  # triangular or symmetric matrices
        return value.numel() // value.shape[-1] * (value.shape[-1] + 1) // 2
