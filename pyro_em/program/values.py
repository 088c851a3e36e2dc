"""Values for sites that the data does not fill: gaps, latents, and parameters with a prior."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from .shapes import free_shape
from .sites import Site, base_constraint, support_of


def some_value(distribution: Any, dtype: torch.dtype) -> Tensor:
    """Some value in the support, at little cost."""
    support = support_of(distribution)
    if distribution.has_enumerate_support and not distribution.event_shape:
        return torch.zeros((), dtype=torch.long if isinstance(distribution, torch.distributions.Categorical) else dtype)
    if support.is_discrete:
        return (
            distribution.sample()
            if distribution.event_shape
            else torch.tensor(getattr(support, "lower_bound", 0), dtype=dtype)
        )
    try:
        transform = transform_to(support)
    except NotImplementedError:
        return distribution.sample()
    return transform(torch.full(free_shape(transform, distribution.event_shape), 0.1, dtype=dtype))


def centre_of(site: Site) -> Tensor | None:
    """The location of a prior on the real line, in the site's shape; None for any other."""
    fn = site.distribution
    if base_constraint(support_of(fn)) is not constraints.real or not isinstance(getattr(fn, "loc", None), Tensor):
        return None
    return fn.loc.detach().double().expand((*site.shape, *fn.event_shape))


def typical_value(site: Site, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A start for a parameter with a prior: the median of a few draws, which differs between components."""
    support = support_of(site.distribution)
    transform = transform_to(support)
    try:
        draws = site.distribution.expand(site.shape).sample((15,)).to(dtype)
    except NotImplementedError:  # an improper prior
        return some_value(site.distribution, dtype).expand(shape).clone()
    free = transform.inv(draws).median(0).values
    if (centre := centre_of(site)) is not None:  # a draw from a wide prior on a slope would overflow an `exp`
        return centre + (free - centre) / (draws - centre).abs().median(0).values.clamp(min=1)
    # Vague priors such as Gamma(0.001, 0.001) draw values that no fit could leave.
    vague = any(
        torch.as_tensor(getattr(site.distribution, name, 1) < 1).any() for name in ("concentration", "concentration0")
    )
    return transform(free.nan_to_num().clamp(-5, 5) if vague else free.nan_to_num())
