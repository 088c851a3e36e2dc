"""Quadrature: a continuous latent rewritten as a discrete one, whose states are the nodes of a grid.

The nodes are evenly spaced values of standard normal noise, which the prior maps to the latent. For smooth densities
the error of that rule falls exponentially with the spacing, and unlike Gauss's rule it can be made very fine.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from .holdings import with_holdings
from .shapes import free_shape
from .sites import JOINT_NORMALS, Plate, Site, support_of

MOST_DIMENSIONS = 3
_FAR, _HUGE = 100.0, 1e30


def regrouped(site: Site) -> Site:
    """With the first dimension of `to_event` as a plate, if that must be one of groups."""
    if site.plates or not site.event_rank or math.prod(site.shape) <= MOST_DIMENSIONS:
        return site
    return replace(site, event_rank=site.event_rank - 1, plates=(Plate(-1, site.shape[0]),))


def dimensions(site: Site) -> int:
    """Of the latent at one place in its plates."""
    site = regrouped(site)
    shape = (*site.shape[len(site.shape) - site.event_rank :], *site.distribution.event_shape)
    return math.prod(free_shape(td.biject_to(support_of(site.distribution)), shape))


def spacing_and_radius(level: int) -> tuple[float, float]:
    """Each level is finer and wider than the last."""
    return 0.9 * 0.7**level, 5.5 + 0.6 * level


def count_nodes(level: int, size: int) -> float:
    """About how many nodes there are."""
    spacing, radius = spacing_and_radius(level)
    return (2, math.pi, 4.2)[size - 1] * (radius / spacing) ** size


@functools.lru_cache(maxsize=16)
def nodes(level: int, size: int) -> tuple[Tensor, float]:
    """The noise at each node, of shape (nodes, size), and the logarithm of the volume that one stands for."""
    spacing, radius = spacing_and_radius(level)
    with torch._C.DisableTorchFunction():
        line = torch.arange(-int(radius / spacing), int(radius / spacing) + 1, dtype=torch.float64) * spacing
        grid = torch.cartesian_prod(*[line] * size).view(-1, size)
        return grid[grid.norm(dim=1) <= radius], size * math.log(spacing)


def on_grid(site: Site, level: int, held: bool) -> tuple[Tensor, Tensor, Tensor]:
    """At each node, along a first dimension: the latent's value, its log-probability, and the log-volume of its cell.

    The last two have the site's batch shape, or 1 where they do not vary. `held` keeps a heavy tail short.
    """
    rank = len(site.distribution.batch_shape)

    def without_repeats(_: str, tensor: Tensor) -> Tensor:
        return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:rank])]

    prior, (noise, volume) = with_holdings(site.distribution, without_repeats), nodes(level, dimensions(site))
    batch, own = (
        len(site.shape) - site.event_rank,
        (*site.shape[len(site.shape) - site.event_rank :], *prior.event_shape),
    )
    shape = free_shape(td.biject_to(support_of(prior)), own)
    standard = (volume - 0.5 * (noise.square() + math.log(2 * math.pi)).sum(1)).view(-1, *[1] * batch)
    value, weight = _from_noise(prior, noise.view(-1, *[1] * batch, *shape), held)

    def summed(entries: Tensor) -> Tensor:
        entries = entries.expand(*entries.shape[: 1 + batch], *own[: site.event_rank])
        return entries.flatten(1 + batch).sum(-1) if site.event_rank else entries

    weight = standard if weight is None else summed(weight) + volume
    # Where the density has underflowed, the node is no peak, however much it stands for.
    return value, weight, (weight - summed(prior.log_prob(value))).nan_to_num(_HUGE, _HUGE)


def _tril(prior: Any) -> Tensor:
    return prior._unbroadcasted_scale_tril if isinstance(prior, td.MultivariateNormal) else prior.scale_tril


def _from_noise(prior: Any, noise: Tensor, held: bool) -> tuple[Tensor, Tensor | None]:
    """Values that cover the prior; and the log-density that it gives the noise, unless that is standard normal."""
    if isinstance(prior, td.Normal):
        return prior.loc + prior.scale * noise, None
    if isinstance(prior, JOINT_NORMALS):
        return prior.loc + (_tril(prior) * noise[..., None, :]).sum(-1), None
    if isinstance(prior, td.Gumbel):  # its own uniform base would round to 1, and cut the long tail off
        return prior.loc - prior.scale * (-torch.special.log_ndtr(noise)).log(), None
    if isinstance(prior, td.Independent):
        value, weight = _from_noise(prior.base_dist, noise, held)
        return value, None if weight is None else weight.flatten(-prior.reinterpreted_batch_ndims).sum(-1)
    if isinstance(prior, td.TransformedDistribution) and all(step.bijective for step in prior.transforms):
        value, weight = _from_noise(prior.base_dist, noise, held)
        for step in prior.transforms:
            value = step(value.clamp(-_FAR, _FAR) if isinstance(step, td.ExpTransform) else value)
        return value, weight

    # Any other prior may have heavy tails, so its nodes spread out quickly.
    support = td.constraints.interval(-math.pi, math.pi) if isinstance(prior, td.VonMises) else support_of(prior)
    transform = td.biject_to(support)
    centre, width = _centre_and_width(prior, transform)
    steps, stretch = noise.sinh(), (width * noise.cosh()).log()
    if transform == td.identity_transform:
        # Far out an exponential of the value would overflow, so the value is held. A finer grid holds it further out.
        reach = noise.abs().max() * (15 * width).clamp(min=25 if held else math.inf)
        stretch = stretch.sum(-1) if prior.event_shape else stretch
        return centre + (width * steps).clamp(-reach, reach), prior.log_prob(centre + width * steps) + stretch
    # Beyond these bounds a value is as good as on the support's edge. It is held there, and its weight goes on falling.
    free = centre + width * steps
    inside = free.clamp(-_FAR, 20 if hasattr(support, "upper_bound") else 30)
    value, fall = transform(inside), -1e30 if prior.event_shape else _tail(prior, transform, inside, free - inside)
    stretch = stretch + torch.where(free == inside, 0, fall)
    stretch = (stretch.sum(-1) if prior.event_shape else stretch) + transform.log_abs_det_jacobian(inside, value)
    return value, prior.log_prob(value) + stretch


def _centre_and_width(prior: Any, transform: td.Transform) -> tuple[Tensor, Tensor]:
    """Roughly, in unconstrained coordinates. A poor guess only takes more nodes."""
    one = torch.ones(())
    if transform == td.identity_transform and hasattr(prior, "loc") and hasattr(prior, "scale"):
        return prior.loc, prior.scale
    if isinstance(prior, td.HalfCauchy):
        return prior.scale.log(), one
    if isinstance(prior, td.FisherSnedecor | td.VonMises) or type(prior).variance is td.Distribution.variance:
        return one - 1, one  # it has no moments to go by
    if transform == td.identity_transform:
        return prior.mean, prior.variance.sqrt()
    centre = transform.inv(prior.mean)
    slope = transform.log_abs_det_jacobian(centre, prior.mean)
    return centre, one if prior.event_shape else (prior.variance.sqrt() / slope.exp()).clamp(max=4)


def _tail(prior: Any, transform: td.Transform, edge: Tensor, beyond: Tensor) -> Tensor:
    """The change in the unconstrained log-density beyond an edge, where that of a Beta or Gamma is a straight line."""

    def density(free: Tensor) -> Tensor:
        return prior.log_prob(value := transform(free)) + transform.log_abs_det_jacobian(free, value)

    return (density(edge) - density(edge - beyond.sign())).nan_to_num(-1e30).clamp(-1e30, 0) * beyond.abs()
