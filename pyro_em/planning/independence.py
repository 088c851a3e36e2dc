"""Check that taking rows apart has kept the model's meaning: each row has one density, whatever its company."""

import torch
from torch import Tensor

from ..errors import DataError
from ..program import Program
from ..program.sites import REACHES
from .plan import Plan
from .priors import Priors


def probe(plan: Plan) -> tuple[dict[str, Tensor], Tensor]:
    """Parameters at which no coincidence holds, such as a slope of 0, and each row's log-likelihood there."""
    generator = torch.Generator().manual_seed(0)
    for reach in REACHES:  # a comparison of overflows would show nothing
        params = plan.program.nudged(generator, reach)
        if ((rows := plan.pointwise(params)[0]).abs() < 1e30).all():
            break
    return params, rows


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two lists of log-densities are equal but for rounding."""
    return first.shape == second.shape and torch.allclose(first, second, 1e-8, 1e-7, equal_nan=True)


def require_same_priors(reference: Program, other: Program, purpose: str) -> None:
    """Raise if the log prior depends on which rows the model was given."""
    if not reference.priors and not other.priors:
        return
    values = reference.nudged(torch.Generator().manual_seed(0))
    found: list[dict[str, Tensor]] = []
    for program in (reference, other):
        priors = Priors(program, program.priors).replay(values)
        found.append(dict(zip((site.name for site in program.priors), priors, strict=True)))
    for name in found[0] | found[1]:
        if name not in found[0].keys() & found[1].keys() or not agree(found[0][name], found[1][name]):
            raise DataError(
                name,
                f"this prior or penalty is computed from the data or from its length, so {purpose} would change it. "
                "Compute its arguments once, outside the model, and pass them in.",
            )
