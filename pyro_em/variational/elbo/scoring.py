"""From the sites of one run of a guide and its model to named terms.

The kinds of term:

- data: log p of an observation;
- prior: log p of a latent;
- divergence: a latent's share of KL(q ‖ p), in closed form or as log q − log p at the draw;
- guide: log q of a drawn latent, for importance weights;
- choice: log q of a listed latent's state, as its weight; belief: the same as the guide gave it;
- score: log q of a draw that no gradient passes through;
- scale: what a listed latent's site is scaled by;
- hint: log q of a known label, as if it were not known;
- penalty: log p of a parameter;
- value, mean: a latent's value; an observation's expected value.
"""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyro.distributions as dist
import torch
from pyro.distributions.hmm import HiddenMarkovModel
from torch import Tensor

from ...errors import IntractableError
from ...planning.priors import log_prior_of
from ...program import Role, Site
from ...program.drawing import unclamped
from ...program.templates import with_holdings
from .batches import Batch
from .divergence import closed_form, is_point_mass
from .layout import key_of

if TYPE_CHECKING:
    from .pair import Pair

Term = tuple[tuple, Tensor]

# A distribution with no formula for its mean is averaged over this many draws.
MEAN_DRAWS = 256


class Wanted(enum.Enum):
    """What an evaluation is for."""

    BOUND = "the ELBO"
    DIMENSIONS = "the KL of each entry of each latent"
    WEIGHTS = "importance weights"
    SUPPORT = "which states are impossible"
    VALUES = "values of the latents"
    MEANS = "expected observations"


class Scorer:
    """Scores the model's sites against the guide's, under one state of the listed latents."""

    def __init__(self, pair: "Pair", batch: Batch, wanted: Wanted, drawn: Mapping[str, Site]) -> None:
        self.pair, self.layout, self.batch, self.wanted, self.drawn = pair, pair.layout, batch, wanted, drawn
        self.guided = {site.name for site in pair.grid.guided}
        self.listed = {site.name for site in pair.grid.latents}
        self.automatic = pair.proposal.owner is None

    def terms(self, sites: list[Site]) -> Iterator[Term]:
        """Each term under its (kind, name, plates, unit)."""
        for site in sites:
            if site.role in (Role.SUMMED, Role.INTEGRATED):
                yield from self._latent(site, None if site.hidden else self.drawn.get(site.name))
            elif site.role is Role.MODE or self._unit(site) is None:
                yield self._term("penalty", site, self.prior_at(site))
            else:
                yield from self._observation(site)
        scored = {site.name for site in sites}
        for site in (site for name, site in self.drawn.items() if name not in scored):  # auxiliary sites and factors
            log_q = self._weighted(site.log_prob(), site, site)
            yield self._term("guide" if self.wanted is Wanted.WEIGHTS else "divergence", site, log_q)

    def _observation(self, site: Site) -> Iterator[Term]:
        log_prob = unclamped(site, site.log_prob()) if self.wanted is Wanted.SUPPORT else site.log_prob()
        log_prob = log_prob if site.seen is None else torch.where(site.seen, log_prob, 0.0)
        yield self._term("data", site, self._weighted(log_prob, site, site))
        if self.wanted is Wanted.MEANS and not isinstance(site.distribution, dist.Unit):
            mean = mean_of(site)
            yield self._term("mean", site, mean.expand(site.shape + mean.shape[len(site.shape) :]), entries=True)

    def _latent(self, site: Site, guide: Site | None) -> Iterator[Term]:
        log_p = self._prior(site)
        yield self._term("prior", site, log_p)
        if self.wanted is Wanted.VALUES:
            yield self._term("value", site, site.value.to(log_p.dtype), entries=True)
        if site.name in self.listed and (scale := self._scale(site)) is not None:
            yield self._term("scale", site, torch.as_tensor(scale).expand(site.shape), entries=True, first=True)
        if guide is None:
            return
        log_q = (_held(guide) if self._sticks(guide) else guide).log_prob().expand(guide.shape)
        if site.name in self.guided:
            log_q = yield from self._choice(site, guide, log_q)
        elif self.wanted is Wanted.WEIGHTS:
            yield self._term("guide", site, log_q)
        elif not guide.distribution.has_rsample:
            yield self._term("score", site, log_q)
        if self.wanted is not Wanted.WEIGHTS:
            by_entry = self.wanted is Wanted.DIMENSIONS
            yield self._term("divergence", site, self._divergence(site, guide, log_p, log_q), entries=by_entry)

    def _choice(self, site: Site, guide: Site, log_q: Tensor) -> Any:
        """The weight of a listed state. Where a label is known, the guide has no say."""
        yield self._term("belief", site, log_q)
        log_q = unclamped(guide, log_q)
        if site.label is not None and site.seen is not None:
            if (blind := getattr(guide.distribution, "blind", None)) is not None:
                yield self._term("hint", site, torch.where(_whole(site, site.seen), blind.log_prob(guide.value), 0.0))
            if not self.automatic:
                log_q = torch.where(site.seen, torch.where(_agrees(site), 0.0, -math.inf), log_q)
        yield self._term("choice", site, log_q)
        return log_q

    def _prior(self, site: Site) -> Tensor:
        if site.name in self.pair.spread and is_point_mass(self.drawn[site.name]):
            return self.prior_at(site)
        log_p = unclamped(site, site.log_prob()) if self.wanted is Wanted.SUPPORT else site.log_prob()
        if site.label is not None:
            log_p = torch.where(_agrees(site), log_p, -math.inf)
        if self.wanted is Wanted.WEIGHTS and site.name not in self.listed:
            return log_p.expand(site.shape)  # whatever its site's mask and scale, a latent's prior integrates to 1
        return self._weighted(log_p, site, site, masked=self._takes_mask(site))

    def _divergence(self, site: Site, guide: Site, log_p: Tensor, log_q: Tensor) -> Tensor:
        owner = site if self.automatic else guide  # the automatic guide follows the model's mask and scale
        alike = owner is site or (guide.mask is site.mask is None and _same_number(guide.scale, site.scale))
        if alike and site.name in self.pair.has_closed_form and not self._sticks(guide):
            exact = closed_form(guide, site, self.wanted is Wanted.DIMENSIONS)
            if exact is not None:
                return self._weighted(exact, site, site)
        log_q = self._weighted(log_q, guide, owner, masked=self._takes_mask(site))
        return log_q - log_p if log_q.shape == log_p.shape else _by_place(site, log_q) - _by_place(site, log_p)

    def _sticks(self, guide: Site) -> bool:
        """Whether to take log q − log p at the draw, with a gradient through the draw alone (Roeder et al. 2017).

        Neither has any noise once q is the posterior, which without a network the automatic guide can come close to.
        """
        near = self.automatic and not self.layout.network_weights
        return near and self.wanted is Wanted.BOUND and guide.distribution.has_rsample

    def _takes_mask(self, site: Site) -> bool:
        """A latent that is summed out needs no mask, as its prior sums to 1. A user's guide gets Pyro's terms."""
        by_user = site.name in self.guided and not self.automatic and self.wanted is not Wanted.WEIGHTS
        return by_user or site.name not in self.listed

    def prior_at(self, site: Site) -> Tensor:
        return log_prior_of(replace(site, role=Role.MODE) if site.name in self.pair.spread else site).expand(site.shape)

    def _weighted(self, log_prob: Tensor, site: Site, owner: Site, masked: bool = True) -> Tensor:
        """A site's log-density under the mask and the scale of `owner`."""
        log_prob = log_prob.expand(site.shape) if log_prob.dim() >= len(site.shape) or not site.event_rank else log_prob
        extra = log_prob.dim() - len(owner.shape)
        if masked and owner.mask is not None:
            log_prob = torch.where(_aligned(owner.mask, extra), log_prob, 0.0)
        scale = self._scale(owner)
        return log_prob if scale is None else log_prob * _aligned(scale, extra)

    def _scale(self, site: Site) -> Tensor | float | None:
        """The site's scale, with its group's weight and without what a subsampled plate adds; None for 1."""
        if self.wanted is Wanted.WEIGHTS and self.layout.common_scale is not None:
            return None
        axes, plate = self.pair.axes_of(site), self.layout.plate
        scale = site.scale / self.batch.inflation if plate in axes else site.scale
        if self.layout.groups is not None and (weights := self.layout.groups.of(site, axes)) is not None:
            if plate is not None and plate in axes and self.batch.rows is not None and weights.shape[axes[plate]] > 1:
                weights = weights.index_select(axes[plate], self.batch.rows)
            scale = scale * weights.to(self.pair.dtype)
        return None if _same_number(scale, 1.0) else scale

    def _unit(self, site: Site) -> int | None:
        if key_of(site) in self.layout.sites:
            return self.layout.unit_of.get(key_of(site))
        return 0 if self.layout.plate is None or self.layout.plate in self.pair.axes_of(site) else None

    def _term(self, kind: str, site: Site, tensor: Tensor, entries: bool = False, first: bool = False) -> Term:
        axes = self.pair.axes_of(site)
        tensor = self.layout.arrange(tensor, axes)
        if tensor.shape[-1] > 1:
            tensor = tensor[..., :1] if first else tensor if entries else tensor.sum(-1, keepdim=True)
        return (kind, site.name, frozenset(axes), self._unit(site)), tensor


def _held(site: Site) -> Site:
    return replace(site, distribution=with_holdings(site.distribution, lambda _, tensor: tensor.detach()))


def _same_number(one: Any, other: Any) -> bool:
    return not isinstance(one, Tensor) and not isinstance(other, Tensor) and one == other


def _aligned(weight: Any, extra: int) -> Any:
    """A mask or a scale, for a log-density that has `extra` more dimensions of `to_event`, or fewer."""
    if not isinstance(weight, Tensor) or not extra:
        return weight
    index: list[Any] = [None] * extra if extra > 0 else [0] * min(-extra, weight.dim())
    return weight[(..., *index)]


def _by_place(site: Site, tensor: Tensor) -> Tensor:
    """Summed to the site's batch shape."""
    rank = len(site.shape) - site.event_rank
    return tensor.flatten(rank).sum(-1) if tensor.dim() > rank else tensor


def _whole(site: Site, mask: Tensor) -> Tensor:
    """Where a mask holds for all the entries of a place."""
    return _by_place(site, ~mask.expand(site.shape)) == 0


def _agrees(site: Site) -> Tensor:
    """Where a partly known latent has a value that its label allows."""
    assert site.label is not None and site.present is not None
    allowed, event_dim = (site.value == site.label) | ~site.present, len(site.distribution.event_shape)
    return allowed.flatten(-event_dim).all(-1) if event_dim else allowed


def mean_of(site: Site) -> Tensor:
    """The expected observation. A category has none, so its probabilities stand in."""
    coded = isinstance(site.distribution, torch.distributions.Categorical)
    try:
        mean = site.distribution.probs if coded else site.distribution.mean
    except NotImplementedError:
        if isinstance(site.distribution, HiddenMarkovModel):
            raise IntractableError(
                f"site {site.name!r}: a {type(site.distribution).__name__} hides its states, so there is no posterior "
                "to reconstruct from. Write the chain as a `pyro.markov` loop."
            ) from None
        mean = site.distribution.sample((MEAN_DRAWS,)).to(torch.get_default_dtype()).mean(0)
    event_dim = int(coded) or len(site.distribution.event_shape)
    mean = site.pick(mean, event_dim)
    return mean[(None,) * (len(site.shape) + event_dim - mean.dim())]
