"""Distributions for Pyro's losses, which score a trace after the run, and so outside a `Bound`'s scope."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from torch import Tensor

from ..errors import DataError
from .casting import is_gap
from .shapes import broadcast_shape
from .sites import JOINT_NORMALS, log_prob_of_seen
from .statements import peel
from .values import some_value


def for_any_loss(msg: dict) -> Any:
    """The distribution of a sample statement, wrapped if Pyro would trip on its gaps or score it in float32."""
    fn, value = msg["fn"], msg["value"]
    mask = peel(fn, None, 0)[1]
    if mask is not None and not mask.any():  # as for `pyro.deterministic`, which `obs_mask` uses
        return _Unscored(fn, False)
    if msg["is_observed"] and isinstance(value, Tensor) and is_gap(value).any():
        return Gappy(fn, msg["name"])
    return fn


class _Unscored(MaskedDistribution):
    """Pyro makes its zeros in the default dtype, and enumeration cannot mix that with float64."""

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value).double()


class Gappy(MaskedDistribution):
    """Masks the missing entries of whatever it scores.

    The site keeps its NaN, so that neither the model nor `Predictive` takes a filler for data.
    """

    def __init__(self, base_dist: Any, name: str) -> None:
        super().__init__(base_dist, True)
        self.name = name

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Gappy":
        return Gappy(self.base_dist.expand(batch_shape), self.name)

    def log_prob(self, value: Tensor) -> Tensor:
        base, mask, rank = peel(self.base_dist, None, 0)
        event_dim = len(base.event_shape)
        if isinstance(base, torch.distributions.MixtureSameFamily):
            parts = Gappy(base.component_distribution, self.name).log_prob(value.unsqueeze(-1 - event_dim))
            log_prob = (parts + base.mixture_distribution.logits).logsumexp(-1)
        else:
            gaps = is_gap(value)
            entries = gaps.reshape(*value.shape[: value.dim() - event_dim], -1)
            partly = (entries.any(-1) != entries.all(-1)).any()
            if partly and not isinstance(base, JOINT_NORMALS):
                raise DataError(
                    self.name,
                    f"a value of a {type(base).__name__} is partly missing. Drop that row, or make all of it NaN.",
                )
            filled = torch.where(gaps, some_value(base, torch.float64).detach().to(value.dtype), value)
            log_prob = torch.where(entries.all(-1), 0.0, log_prob_of_seen(base, filled, ~gaps if partly else None))
        log_prob = log_prob if mask is None else torch.where(mask, log_prob, 0.0)
        log_prob = log_prob.expand(broadcast_shape(log_prob.shape, self.batch_shape + self.event_shape[:rank]))
        return dist.util.sum_rightmost(log_prob, rank)
