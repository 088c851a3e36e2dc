"""Draws from the Normal approximation at the maximum, made in unconstrained space and checked by importance weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import IntractableError
from ...program.sites import base_constraint
from .errors import Uncertainty, listed
from .information import Information
from .surface import objective_at

LEAST_EFFECTIVE_SHARE = 0.1
_MOST_ROUNDS = 100


@dataclass(frozen=True)
class Draws:
    """Values of the free parameters along a first dimension, and an account of them."""

    params: dict[str, Tensor]
    stats: dict[str, Tensor] = field(default_factory=dict)  # one number for each draw
    attrs: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def laplace_draws(uncertainty: Uncertainty, count: int, kind: str, clusters: Any = None) -> Draws:
    """Entries on a boundary are held there, and so is the position along any direction that is not identified."""
    information, root = uncertainty.information, uncertainty.root(kind, clusters)
    params, objective, noise = _valid_draws(information, root, count)
    stats = {"lp": objective}
    attrs: dict[str, Any] = {
        "method": "laplace" if kind == "observed" else "sandwich",
        "draws": f"independent draws from a Normal at the maximum, in unconstrained space, with the {kind} covariance",
        "boundary": listed(information.boundary),
        "unidentified": listed(information.unidentified),
    }
    notes = uncertainty.cautions(
        "held there in every draw", "drawn only along the directions that are", uncertainty.spreads(root)
    )
    if kind == "observed":  # the sandwich does not aim at the likelihood's shape
        log_weights = (objective + 0.5 * noise.square().sum(1)).log_softmax(0)
        stats["log_importance_weight"] = log_weights
        attrs["importance_ess"] = size = effective_size(log_weights)
        if size < LEAST_EFFECTIVE_SHARE * count:
            notes.append(
                f"the likelihood is far from Normal here: by their importance weights, the {count} Laplace draws are "
                f'worth {size:.0f}. Intervals and `az.loo` may mislead; use method="bootstrap".'
            )
    return Draws(params, stats, attrs, notes)


def effective_size(log_weights: Tensor) -> float:
    """(Σ w)² / Σ w², with the largest weight cut to the next: one draw far out in a tail must not decide."""
    second = log_weights.sort().values[-2:][0]
    return float(1 / log_weights.clamp(max=second).softmax(0).square().sum())


def _valid_draws(information: Information, root: Tensor, count: int) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The draws, their objective and their standard noise. Any at which the model is undefined is drawn again."""
    surface = information.surface
    # Eigenvectors have arbitrary signs. The polar factor has none, so that equal fits give equal draws.
    lengths = root.norm(dim=0)
    left, _, right = torch.linalg.svd(root / torch.where(lengths > 0, lengths, 1), full_matrices=False)
    noise, objective = root.new_zeros(count, len(root)), root.new_full((count,), torch.nan)

    def params_at(some: Tensor) -> dict[str, Tensor]:
        return _held(information, surface.packing.unpack(surface.centre + some @ root))

    for _ in range(_MOST_ROUNDS):
        if not (bad := ~(objective.abs() < 1e150)).any():
            return params_at(noise), objective, noise
        noise[bad] = torch.randn(int(bad.sum()), root.shape[1], dtype=root.dtype) @ (left @ right).T
        objective[bad] = objective_at(surface.plan, params_at(noise[bad]))
    raise IntractableError(
        "the model is undefined at nearly every Laplace draw. Declare the constraints of its parameters, "
        'or use method="bootstrap".'
    )


def _held(information: Information, params: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the entries on a boundary at exactly their estimates, which the transforms only come close to."""
    surface = information.surface
    for name, flags in information.boundary.items():
        if flags.any() and not surface.is_matrix(name):
            value, estimate = params[name], surface.params[name]
            if base_constraint(surface.plan.program.free[name].constraint) is constraints.simplex:
                value = value * (estimate * ~flags).sum(-1, keepdim=True) / (value * ~flags).sum(-1, keepdim=True)
            params[name] = torch.where(flags, estimate, value)
    return params
