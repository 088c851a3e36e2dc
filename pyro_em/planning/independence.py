"""Check that taking rows apart has kept the model's meaning: each row has one density, whatever its company."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..program.sites import REACHES
from .plan import Plan


def probe(plan: Plan) -> tuple[dict[str, Tensor], Tensor]:
    """Parameters at which no coincidence holds, such as a slope of 0, and each row's log-likelihood there."""
    generator = torch.Generator().manual_seed(0)
    for reach in REACHES:  # a comparison of overflows would show nothing
        params = {name: item.nudged(item.value, generator, reach) for name, item in plan.program.free.items()}
        if ((rows := plan.pointwise(params)[0]).abs() < 1e30).all():
            break
    return params, rows


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two lists of log-densities are equal but for rounding."""
    return first.shape == second.shape and torch.allclose(first, second, 1e-8, 1e-7, equal_nan=True)


def require_same_priors(reference: Plan, plan: Plan, params: Mapping[str, Tensor], purpose: str) -> None:
    """Raise if the log prior depends on which rows the model was given."""
    if not agree(*(torch.tensor(each.log_prior(params)) for each in (reference, plan))):
        names = [site.name for site in reference.program.priors or plan.program.priors]
        raise ValueError(
            f"a prior or penalty (among {names[:8]}) is computed from the data or from its length, so {purpose} would "
            "change it. Compute its arguments once, outside the model, and pass them in."
        )
