"""Gaussian posteriors as Pyro distributions, in a site's own shape."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ..families.forms import times
from ..program import Site


def shapes_of(latent: Site) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch shape and the event shape of a latent's statement."""
    batch = len(latent.shape) - (0 if latent.hidden else latent.event_rank)
    return latent.shape[:batch], (*latent.shape[batch:], *latent.distribution.event_shape)


def marginal(latent: Site, mean: Tensor, covariance: Tensor, logits: Tensor | None = None) -> Any:
    """From (places, [classes,] size) and its covariance, and the classes' log-probabilities (places, classes)."""
    (batch, event), size = shapes_of(latent), mean.shape[-1]
    classes = () if logits is None else logits.shape[-1:]
    if event and event[-1] == size > 1 and (math.prod(event) == size or not classes):
        lead = (*batch, *classes, *event[:-1])
        tril = torch.linalg.cholesky_ex(covariance).L
        tril = tril[0].expand(*lead, -1, -1) if len(tril) == 1 and not classes else tril.expand(*mean.shape, -1)
        found = dist.MultivariateNormal(
            mean.reshape(*lead, size), scale_tril=tril.reshape(*lead, size, size), validate_args=False
        )
        found = found.to_event(len(event) - 1)
    else:  # each entry on its own
        parts = mean, covariance.diagonal(0, -2, -1).sqrt().expand(mean.shape)
        if classes and math.prod(event) > size:
            assert logits is not None
            loc, scale = (part.movedim(1, -1).reshape(*batch, *event, -1) for part in parts)
            choice = dist.Categorical(
                logits=logits[:, None].expand(-1, size, -1).reshape(loc.shape), validate_args=False
            )
            return dist.MixtureSameFamily(choice, dist.Normal(loc, scale, validate_args=False)).to_event(len(event))
        loc, scale = (part.reshape((*batch, *classes, *event)) for part in parts)
        found = dist.Normal(loc, scale, validate_args=False).to_event(len(event))
    if logits is None:
        return found
    choice = dist.Categorical(logits=logits.reshape(*batch, -1), validate_args=False)
    return dist.MixtureSameFamily(choice, found, validate_args=False)


class Conditional(dist.TorchDistribution):
    """One latent, given those before it in the blocks u = mean + tril · ε, of shape (particles, blocks, size).

    Its own places may share a block, as under crossed effects. Each then counts its density given the earlier ones,
    so that their sum is the joint density.
    """

    arg_constraints: ClassVar[dict] = {}
    has_rsample = True

    def __init__(self, latent: Site, known: Tensor, mean: Tensor, tril: Tensor, index: Tensor) -> None:
        """`known` has the values so far, and the mean elsewhere. `index` is the latent's place in a flat block."""
        self._known, self._mean, self._tril, self._index = known, mean, tril, index.flatten()
        self._own, event = shapes_of(latent)
        self.dtype = torch.float64
        super().__init__(torch.Size(self._own), torch.Size(event), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Conditional":
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def filled(self, value: Tensor) -> Tensor:
        """`known`, with this value of the latent too."""
        value = value.double().reshape(-1, len(self._index))
        known = self._known.expand(max(len(value), len(self._known)), -1, -1)
        return known.flatten(1).index_copy(1, self._index, value.expand(len(known), -1)).view(known.shape)

    def _noise(self, values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._tril, (values - self._mean)[..., None], upper=False)[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        fresh = torch.randn(shape.numel() // len(self._index), len(self._index), dtype=torch.float64)
        noise = self._noise(self._known)
        noise = noise.expand(len(fresh), -1, -1)
        noise = noise.flatten(1).index_copy(1, self._index, fresh).view(noise.shape)
        return (self._mean + times(self._tril, noise)).flatten(1)[:, self._index].reshape(shape).to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        entries = (
            -0.5 * (self._noise(self.filled(value)).square() + math.log(2 * math.pi))
            - self._tril.diagonal(0, -2, -1).log()
        )
        batch = value.shape[: value.dim() - len(self.event_shape)]
        return entries.flatten(1)[:, self._index].reshape(*batch, -1).sum(-1).to(self.dtype)
