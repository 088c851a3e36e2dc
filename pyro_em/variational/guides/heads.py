"""The automatic guide's family: for each latent, how a vector of numbers becomes its distribution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.distributions.transforms import ReshapeTransform
from torch.nn.functional import softplus

from ...errors import IntractableError
from ...posteriors.listed import Listed
from ...program import Site, compact
from ...program.drawing import expanded, value_shape
from ...program.sites import base_constraint, support_of
from ..elbo.grid import NEVER, Grid
from ..elbo.layout import Layout

# Up to this many dimensions, a continuous latent gets a full covariance: beside a network, without one, and if the rows
# share it. Beyond, the entries along its last dimension are correlated if they are that few.
MOST_CORRELATED_WITH_NETWORKS, MOST_CORRELATED, MOST_CORRELATED_SHARED = 8, 24, 48


@dataclass(frozen=True)
class Head:
    """One latent's distribution. It has `width` numbers for each place and each joint state of the latents `given`."""

    name: str
    places: tuple[int, ...]  # the site's batch shape
    row_axis: int | None  # None if all the rows share the latent
    given: tuple[str, ...]
    contexts: int
    event: tuple[int, ...]  # of the unconstrained value, or of the entries of a discrete one that is not listed
    states: Tensor | None = None
    listed: bool = False
    centre: Tensor | None = None  # of the prior, unconstrained, at the initial values
    spread: Tensor | None = None
    correlation: Tensor | None = None  # its Cholesky factor in the prior, for a block, unless that is the identity
    block: int = 1  # how many neighbouring entries are correlated

    @property
    def width(self) -> int:
        size = math.prod(self.event)
        if self.states is not None:
            return size * len(self.states)
        return 2 * size + size * (self.block - 1) // 2

    @property
    def size(self) -> int:
        """How many numbers it takes for one row."""
        return math.prod(self._other_places) * self.contexts * self.width

    @property
    def _other_places(self) -> list[int]:
        return [size for axis, size in enumerate(self.places) if axis != self.row_axis]

    def distribution(self, numbers: Tensor, context: Tensor | None, allowed: Tensor | None, support: Any) -> Any:
        """From `numbers` of shape (rows, size), or (size,) if shared. `context` numbers the state of `given`."""
        table = numbers.unflatten(-1, (*self._other_places, self.contexts, self.width))
        table = table.movedim(0, self.row_axis) if self.row_axis else table
        if self.states is None:
            return self._continuous(_look_up(table, context), support)
        logits = _look_up(table, context).unflatten(-1, (*self.event, len(self.states)))
        if allowed is None:
            return Listed(self.states, logits).to_event(len(self.event))
        possible = Listed(self.states, torch.where(_look_up(allowed, context), logits, NEVER))
        possible.blind = Listed(self.states, logits)  # to learn from the rows whose label is known
        return possible

    def _continuous(self, numbers: Tensor, support: Any) -> Any:
        assert self.centre is not None and self.spread is not None
        size, block = math.prod(self.event), self.block
        shift, stretch, *below = numbers.split([size, size, self.width - 2 * size] if block > 1 else size, -1)
        centre, spread = self.centre.to(numbers.dtype), self.spread.to(numbers.dtype)
        scale = softplus(stretch) + 1e-6
        if block == 1:
            return gaussian(torch.addcmul(centre, spread, shift), spread * scale, self.event, support)
        if block < size:
            parts = centre, spread, shift, scale, below[0]
            centre, spread, shift, scale, below[0] = (part.unflatten(-1, (size // block, -1)) for part in parts)
        # Each entry leans on the noise of the earlier ones, in units of its own scale.
        lower = torch.ones(block, block, dtype=numbers.dtype).tril(-1)
        places = (lower.flatten().cumsum(0).long() - 1).clamp(min=0)
        tril = below[0].index_select(-1, places).unflatten(-1, (block, block)) * lower + torch.eye(
            block, dtype=numbers.dtype
        )
        if self.correlation is None:
            tril = (spread * scale).unsqueeze(-1) * tril
        else:
            factor = self.correlation.to(numbers.dtype)
            shift, tril = shift @ factor.T, (spread.unsqueeze(-1) * factor) @ (scale.unsqueeze(-1) * tril)
        return gaussian(torch.addcmul(centre, spread, shift), tril, self.event, support, block)


def gaussian(loc: Tensor, scale: Tensor, event: tuple[int, ...], support: Any, block: int = 1) -> Any:
    """A Gaussian over flat entries, or over blocks of them with `scale` as their factors, mapped onto the support."""
    transforms: list[Any] = []
    if block > 1:
        base = dist.MultivariateNormal(loc, scale_tril=scale).to_event(int(block < math.prod(event)))
        transforms += [] if event == base.event_shape else [ReshapeTransform(base.event_shape, torch.Size(event))]
    else:
        kind = dist.LogNormal if support is constraints.positive else dist.Normal
        base = kind(*(part.reshape((*part.shape[:-1], *event)) for part in (loc, scale))).to_event(len(event))
        support = constraints.real if kind is dist.LogNormal else support
    transforms += [] if support is constraints.real else [biject_to(support).with_cache(1)]
    return dist.TransformedDistribution(base, transforms) if transforms else base


def _look_up(table: Tensor, context: Tensor | None) -> Tensor:
    """From (*places, contexts, width) to (*places, width). Under Pyro's enumeration `context` has more dimensions."""
    if context is None:
        return table.squeeze(-2)
    index, rank = context[..., None, None], max(table.dim(), context.dim() + 2)
    table, index = (tensor[(None,) * (rank - tensor.dim())] for tensor in (table, index))
    return torch.take_along_dim(table, index, -2).squeeze(-2)


def context_of(head: Head, numbers: Mapping[str, tuple[Tensor, int]]) -> Tensor | None:
    """The number of the joint state of the latents that a head is given, from each one's number and count."""
    context = None
    for name in head.given:
        number, count = numbers[name]
        context = number if context is None else context * count + number
    return context


def heads_of(grid: Grid) -> list[Head]:
    """A head for each latent that a guide can draw: outer ones first, and among those alike, the listed ones."""
    layout = grid.layout
    latents = [site for site in layout.latents if not site.hidden]
    heads = []
    for site in sorted(latents, key=lambda site: (len(site.plates), site not in grid.guided)):
        earlier = grid.guided[: grid.guided.index(site)] if site in grid.guided else grid.guided
        given = [other for other in layout.beside(site, earlier) if set(other.plates) <= set(site.plates)]
        rank = len(site.shape) - site.event_rank
        row_axis = site.axis(layout.plate) if layout.plate is not None and layout.plate in site.plates else None
        names, contexts = tuple(other.name for other in given), math.prod(len(other.states) for other in given)
        head = Head(site.name, site.shape[:rank], row_axis, names, contexts, site.shape[rank:])
        if site in grid.guided:
            heads.append(replace(head, event=(), states=site.states, listed=True))
        else:
            heads.append(
                _discrete(head, site)
                if support_of(site.distribution).is_discrete
                else gaussian_head(head, site, layout)
            )
    return heads


def _discrete(head: Head, site: Site) -> Head:
    entry = replace(site, shape=(), event_rank=0)
    if site.label is not None or not math.isfinite(entry.num_states):
        raise IntractableError(
            f"site {site.name!r} has too many states for the automatic guide to list. Pass a `guide` that draws it."
        )
    return replace(head, states=entry.states)


def gaussian_head(head: Head, site: Site, layout: Layout) -> Head:
    """The head of a continuous latent, in the units of the site's prior."""
    transform, rank = biject_to(plain_support(site)), len(head.places)
    event = tuple(transform.inverse_shape(torch.Size(value_shape(site)))[rank:])
    centre, spread = torch.zeros(math.prod(event)), torch.ones(math.prod(event))
    prior = expanded(site)
    while isinstance(prior, dist.Independent):
        prior = prior.base_dist
    if isinstance(prior, torch.distributions.Normal | torch.distributions.MultivariateNormal):
        # Other supports are on a log scale or bounded, where 0 ± 1 is never far off.
        with torch._C.DisableTorchFunction():
            centre, spread = (part.reshape(-1, len(centre)).mean(0) for part in (prior.mean, prior.stddev))
    elif isinstance(prior, torch.distributions.LogNormal | torch.distributions.StudentT | torch.distributions.Laplace):
        centre, spread = (part.reshape(-1, len(centre)).mean(0) for part in (prior.loc, prior.scale))
    elif isinstance(prior, torch.distributions.Gamma | torch.distributions.Exponential):
        centre = prior.mean.log().reshape(-1, len(centre)).mean(0)
    plain = site.mask is None and not isinstance(site.scale, Tensor)
    most = MOST_CORRELATED_SHARED if head.row_axis is None and math.prod(head.places) == 1 else MOST_CORRELATED
    most = MOST_CORRELATED_WITH_NETWORKS if layout.network_weights else most
    joint = event[1:] if layout.groups is not None and layout.groups.vary_within(site) else event
    block = next((size for size in (math.prod(joint), *joint[-1:]) if plain and size <= most), 1)
    head = replace(head, event=event, centre=centre.detach(), spread=spread.detach(), block=block)
    return replace(head, correlation=_correlation(prior, block))


def _correlation(prior: Any, block: int) -> Tensor | None:
    """A random effect's prior may be all but singular, and q must then be so too."""
    if not isinstance(prior, torch.distributions.MultivariateNormal) or block % prior.event_shape[0]:
        return None
    with torch._C.DisableTorchFunction():
        tril = prior.scale_tril.detach()[(0,) * len(prior.batch_shape)]
        factor = torch.block_diag(*[tril / tril.norm(dim=1, keepdim=True)] * (block // len(tril)))
    return factor if factor.tril(-1).any() else None


def plain_support(site: Site) -> Any:
    """The support of a continuous latent's entries, with numbers for its bounds."""
    support = base_constraint(support_of(site.distribution))
    bounds = {key: compact(item) for key, item in vars(support).items() if isinstance(item, Tensor)}
    try:
        support = (
            type(support)(**(vars(support) | {k: item.item() for k, item in bounds.items()})) if bounds else support
        )
        biject_to(support)
    except (RuntimeError, TypeError):  # NotImplementedError is among the first
        raise IntractableError(
            f"site {site.name!r} has a support, {type(support).__name__.strip('_')}, that the automatic guide cannot "
            "map a Gaussian onto, or bounds that differ between its entries. Pass a `guide` that draws it."
        ) from None
    return constraints.positive if support is constraints.nonnegative else support
