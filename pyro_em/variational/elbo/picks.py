"""Ways to give a guide's site a value."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal, TransformedDistribution

from ...program import Site
from ...program.drawing import expanded


def draw(site: Site) -> Tensor:
    """A random value, reparameterised where the distribution allows."""
    distribution = expanded(site)
    return distribution.rsample() if distribution.has_rsample else distribution.sample()


def centre(site: Site) -> Tensor:
    """A typical value that takes no noise: the median of a Normal or of a map of one, else the mean or the mode."""
    return _centre(expanded(site))


def _centre(distribution: Any) -> Tensor:
    if isinstance(distribution, torch.distributions.Independent):
        return _centre(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution):
        return torch.distributions.ComposeTransform(distribution.transforms)(_centre(distribution.base_dist))
    if hasattr(distribution, "states"):
        return distribution.states[distribution.logits.argmax(-1)]
    try:
        value = distribution.mode if distribution.support.is_discrete else distribution.mean
    except NotImplementedError:
        return distribution.sample()
    return value.nan_to_num(0.0) if distribution.support.is_discrete else value  # a fair coin has no one mode


def widen(site: Site, share: float) -> None:
    """Give a Gaussian site, or a map of one, heavy tails: the variance of importance weights is then finite.

    `share` is the probability of a draw from the tails.
    """
    distribution: Any = expanded(site)
    transforms = []
    rank = site.event_rank + len(distribution.event_shape)
    shape = site.shape[: len(site.shape) - site.event_rank]
    if isinstance(distribution, TransformedDistribution):
        distribution, transforms = distribution.base_dist, distribution.transforms
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    if isinstance(distribution, Normal | MultivariateNormal):
        wide: Any = _Widened(dist.Independent(distribution, len(distribution.batch_shape) - len(shape)), share)
        wide = TransformedDistribution(wide, transforms) if transforms else wide
        if len(wide.event_shape) == rank:
            site.distribution, site.shape, site.event_rank = wide, shape, 0


class _Widened(dist.TorchDistribution):
    """A mixture of a Gaussian and two wider copies of it, which have the given share."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, inner: Any, share: float) -> None:
        super().__init__(inner.batch_shape, inner.event_shape, validate_args=False)
        self.inner, self.size = inner, inner.event_shape.numel()
        # In many dimensions, a little wider is already far out.
        self.stretches = 1 + min(1.0, 2 / self.size**0.75) * torch.tensor([0.0, 1.0, 3.5])
        self.shares = torch.tensor([1 - share, 0.6 * share, 0.4 * share])

    @property
    def support(self) -> Any:
        return self.inner.support

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        uniform = torch.rand(*self.batch_shape, *[1] * len(self.event_shape), 1)
        stretch = self.stretches[(uniform > self.shares.cumsum(0)[:-1]).sum(-1)]
        return self.inner.mean + stretch * (self.inner.rsample() - self.inner.mean)

    def log_prob(self, value: Tensor) -> Tensor:
        peak = self.inner.log_prob(self.inner.mean)
        fall = (self.inner.log_prob(value) - peak).unsqueeze(-1)
        return peak + (self.shares.log() - self.size * self.stretches.log() + fall / self.stretches**2).logsumexp(-1)
