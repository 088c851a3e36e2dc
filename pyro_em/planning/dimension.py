"""The number of free dimensions of a model, at a generic interior point."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import biject_to

from ..families import REGRESSION
from ..program import Parameter, Program
from ..program.sites import REACHES
from .closed import ClosedBlock
from .gradient_steps import gradient_of
from .packing import Packing
from .plan import Plan
from .sources import Density

MOST_FOR_RANK = 500  # coordinates; a larger set, such as a network's weights, is counted as it stands


def count_free(plan: Plan, fitted: Mapping[str, Tensor]) -> int:
    """Closed blocks are counted from their ties; the other parameters by the rank of the log-densities' Jacobian."""
    links = [(block, name, link) for block in plan.blocks for name, link in block.links.items()]
    counted = sum(link.free for block, name, link in links if name != "coef")
    regressions = [block for block in plan.blocks if block.family is REGRESSION]
    coefficients = {source.parameter for block in regressions for source, _, _ in block.links["coef"].runs}
    ranked = {name: item for name, item in plan.program.free.items() if name in plan.reasons or name in coefficients}
    packing = Packing(ranked)
    if not packing.size or packing.size > MOST_FOR_RANK:
        return counted + sum(map(_nominal, ranked.values()))

    # Overflow or a coincidence can only lower the rank, so the highest at a few points is the generic one.
    generator, rank = torch.Generator().manual_seed(0), 0
    for values, reach in [({}, REACHES[0]), *((fitted, reach) for reach in REACHES[1:])]:
        free = plan.program.free.items()
        params = {name: item.nudged(values.get(name, item.value), generator, reach)[None] for name, item in free}
        rank = max(rank, _rank(plan, regressions, packing, params, generator))
        if rank == packing.size:
            break
    return counted + rank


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
    length = jacobian.norm(dim=0)
    return int((torch.linalg.svdvals(jacobian / torch.where(length > 0, length, 1)) > 1e-11).sum())


def count_nominal(program: Program) -> int:
    """The dimensions of the free parameters' constraints, for a model with no exact plan."""
    return sum(map(_nominal, program.free.values()))


def _nominal(parameter: Parameter) -> int:
    value, constraint = parameter.value, parameter.constraint
    try:
        return biject_to(constraint).inverse_shape(value.shape).numel()
    except NotImplementedError:  # triangular or symmetric matrices
        return value.numel() // value.shape[-1] * (value.shape[-1] + 1) // 2
