"""Results by site, with the steps of each track joined."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..posteriors.listed import Listed
from .tracks import Track


def stack_tracks(
    tracks: Sequence[Track], results: Mapping[str, Any], lead: int = 0, fill: float | None = None
) -> dict[str, Any]:
    """Tensors or distributions by site, with the members of each track as one entry."""
    found = dict(results)
    for track in tracks:
        if all(member.name in results for member in track.members):
            parts = {member.name: found.pop(member.name) for member in track.members}
            found[track.name] = _joined(track, parts, lead, fill)
    return found


def _joined(track: Track, parts: Mapping[str, Any], lead: int, fill: float | None) -> Any:
    last = parts[track.members[-1].name]
    if isinstance(last, Tensor):
        return track.stack(parts, lead, fill)
    arguments = {name: arguments_of(part) for name, part in parts.items()}
    keys = arguments[track.members[-1].name]
    return rebuilt(last, {key: track.stack({name: own[key] for name, own in arguments.items()}) for key in keys})


def arguments_of(distribution: Any) -> dict[str, Tensor]:
    """The tensors that determine a marginal distribution, each with its batch dimensions first."""
    if isinstance(distribution, torch.distributions.Independent):
        return arguments_of(distribution.base_dist)
    own = [key for key in ("logits", "covariance_matrix") if hasattr(distribution, key)]
    spare = ("probs", "precision_matrix", "scale_tril")
    keys = dict.fromkeys([*own, *(key for key in distribution.arg_constraints if key not in spare)])
    return {key: getattr(distribution, key) for key in keys}


def rebuilt(like: Any, arguments: Mapping[str, Tensor]) -> Any:
    """A distribution of the same kind, from tensors such as `arguments_of` gives."""
    if isinstance(like, torch.distributions.Independent):
        return rebuilt(like.base_dist, arguments).to_event(like.reinterpreted_batch_ndims)
    if isinstance(like, Listed):
        return Listed(like.states, arguments["logits"])
    if isinstance(like, torch.distributions.MultivariateNormal):
        root = torch.linalg.cholesky_ex(arguments["covariance_matrix"]).L  # steps that a series lacks hold NaN
        return dist.MultivariateNormal(arguments["loc"], scale_tril=root, validate_args=False)
    return type(like)(**arguments, validate_args=False)
