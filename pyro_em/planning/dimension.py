"""The number of free dimensions of a model, at a generic interior point."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import pyro
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from ..families import REGRESSION
from ..program import Parameter, Program
from ..program.sites import REACHES, base_constraint
from .closed import ClosedBlock
from .gradient_steps import gradient_of
from .independence import agree
from .packing import Packing
from .plan import Plan
from .sources import Density
from .span import count_spanned

MOST_FOR_RANK = 500  # coordinates; a larger set, such as a network's weights, is counted as it stands
_LOG_OF_NOTHING = -690.0  # an impossible state's logit is written as -700


def count_free(plan: Plan, fitted: Mapping[str, Tensor]) -> int:
    """Closed blocks are counted from their ties; the other parameters by the rank of the log-densities' Jacobian."""
    forbidden = _forbidden(plan.program, fitted, plan)
    if plan.has_integrals:
        every = _Allowed(plan.program.free, forbidden)
        return count_spanned(plan, fitted, every, every.nominal)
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
    return _Allowed(program.free, _forbidden(program, fitted, None)).nominal


def _forbidden(program: Program, fitted: Mapping[str, Tensor], plan: Plan | None) -> dict[str, Tensor]:
    """Flags for the probabilities that the model starts at 0, and that the fit left there.

    The model is read again without `init=`, whose zeros may be an earlier fit's estimates.
    """

    def zeros(name: str, value: Tensor) -> Tensor:
        return (value.log() if _is_simplex(program.free[name]) else value) < _LOG_OF_NOTHING

    def are_logarithms(name: str, flags: Tensor) -> bool:
        """A mean may be as far below 0, but lowering that changes the likelihood."""
        if plan is None:
            return bool(program.free[name].value[flags].isinf().all())
        lower = fitted[name].where(~flags, 1.5 * fitted[name])
        return agree(plan.pointwise(fitted), plan.pointwise({**fitted, name: lower}))

    found = {name: zeros(name, item.value) & zeros(name, fitted[name]) for name, item in program.free.items()}
    found = {
        name: flags
        for name, flags in found.items()
        if flags.any() and (_is_simplex(program.free[name]) or are_logarithms(name, flags))
    }
    with suppress(ValueError), pyro.get_param_store().scope():  # a parameter may have no value but that in `init=`
        own = Program(program.call, replace(program.reading, parameters={})).parameters if found else {}
        found = {name: flags & zeros(name, own[name].value) for name, flags in found.items()}
    return found


def _is_simplex(parameter: Parameter) -> bool:
    return base_constraint(parameter.constraint) is constraints.simplex


class _Allowed(Packing):
    """Coordinates under which the forbidden entries stay impossible."""

    def __init__(self, parameters: Mapping[str, Parameter], forbidden: Mapping[str, Tensor]) -> None:
        super().__init__(parameters)
        self.forbidden = {name: flags for name, flags in forbidden.items() if name in parameters}
        self.simplexes = {name for name in self.forbidden if _is_simplex(parameters[name])}
        self.nominal = sum(map(_nominal, parameters.values())) - sum(int(own.sum()) for own in self.forbidden.values())

    def unpack(self, free: Tensor) -> dict[str, Tensor]:
        params = super().unpack(free)
        for name, flags in self.forbidden.items():
            if name in self.simplexes:
                params[name] = params[name] / (params[name] * ~flags).sum(-1, keepdim=True)
            params[name] = params[name].masked_fill(flags, 0 if name in self.simplexes else -math.inf)
        return params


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
        jacobian = torch.cat([gradient_of(values * probe, free) for probe in probes])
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
