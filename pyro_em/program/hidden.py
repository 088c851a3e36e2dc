"""Open up Pyro's `DiscreteHMM` and `GaussianHMM`, which hide their chains inside one observed site."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from .holdings import with_holdings
from .loops import variable_of
from .program import Program
from .sites import Plate, Role, Site
from .statements import append_dims, peel
from .templates import Irregular, Template, stacked_site
from .timeline import LAG, Strand, Timeline, Variable, stem


def hides_chain(site: Site) -> bool:
    """Whether the site is an observed series whose states can be laid open."""
    kind = type(site.distribution)
    known = kind is dist.DiscreteHMM or (kind is dist.GaussianHMM and bool(getattr(site.distribution, "parts", None)))
    return known and site.role is Role.OBSERVED and site.component is None


def duration(site: Site) -> int:
    """The number of steps in such a site."""
    return site.value.shape[-len(site.distribution.event_shape)]


def state_site(site: Site, steps: int) -> Site:
    """The hidden states, as a latent with no value yet. Time is the last of its plates."""
    inner = enumerate((*site.shape[len(site.shape) - site.event_rank :], steps))
    plates = tuple(Plate(dim, size) for dim, size in inner if size > 1 or dim == site.event_rank)
    hmm = site.distribution
    if discrete := type(hmm) is dist.DiscreteHMM:
        like = dist.Categorical(logits=hmm.initial_logits[..., None, :], validate_args=False)
    else:
        like = dist.MultivariateNormal(torch.zeros(hmm.hidden_dim), torch.eye(hmm.hidden_dim))
    return replace(
        site,
        role=Role.SUMMED if discrete else Role.INTEGRATED,
        distribution=like,
        shape=(*site.shape, steps),
        event_rank=site.event_rank + 1,
        plates=site.plates + plates,
        mask=None,
        present=None,
        scale=append_dims(site.scale, 1),
        hidden=True,
    )


def opened(sites: Sequence[Site], before: Tensor, state: Tensor) -> list[Site]:
    """The initial, transition and emission sites of some series end to end, at states (*batch, steps, ...)."""
    site, hmm = sites[0], sites[0].distribution
    hidden, time = state_site(site, state.shape[len(site.shape)]), len(site.shape)
    plates = (*hidden.plates[:-1], replace(hidden.plates[-1], size=len(sites)))
    first = before[(*[slice(None)] * time, slice(len(sites)))]
    initial = replace(hidden, value=first, shape=(*site.shape, len(sites)), plates=plates)
    transition = replace(hidden, value=state)
    value, present = site.value, site.present
    if len(sites) > 1:
        value = torch.cat([each.value for each in sites], -len(hmm.event_shape))
        if any(each.present is not None for each in sites):
            seen = [
                (torch.tensor(True) if each.present is None else each.present).expand(each.value.shape)
                for each in sites
            ]
            present = torch.cat(seen, -len(hmm.event_shape))
    emission = replace(
        hidden, role=Role.OBSERVED, value=value, present=present, mask=append_dims(site.mask, 1), hidden=False
    )

    if type(hmm) is dist.GaussianHMM:
        start, moves, noise, loadings, errors = hmm.parts
        start = (
            with_holdings(start, lambda path, tensor: _with_time(tensor, path, start)) if start.batch_shape else start
        )
        return [
            _drawn_from(initial, start),
            _drawn_from(transition, noise, _times(before, moves)),
            _drawn_from(emission, errors, _times(state, loadings)),
        ]
    base, mask, rank = peel(hmm.observation_dist, None, 0)
    if mask is not None and mask.dim() > rank:  # it has a dimension of states
        if mask.shape[-1 - rank] > 1 and mask.stride(-1 - rank):
            raise Irregular
        mask = mask.select(-1 - rank, 0)
    emission = _drawn_from(emission, hmm.observation_dist)
    return [
        initial,
        replace(
            transition,
            distribution=dist.Categorical(logits=hmm.transition_logits, validate_args=False),
            component=before,
        ),
        replace(
            emission,
            value=value.long() if isinstance(base, torch.distributions.Categorical) else value,
            mask=emission.mask if mask is None else mask if emission.mask is None else mask & emission.mask,
            component=state,
            component_rank=rank,
        ),
    ]


def _drawn_from(site: Site, distribution: Any, shift: Tensor | None = None) -> Site:
    """The site with this distribution for each step, moved by `shift`."""
    base, _, rank = peel(distribution, None, 0)
    if shift is not None:
        base = copy.copy(base)
        base.loc = base.loc + shift
        base._batch_shape = base.loc.shape[: base.loc.dim() - len(base.event_shape)]
    return replace(
        site,
        distribution=base,
        shape=(*site.shape, *distribution.event_shape[:rank]),
        event_rank=site.event_rank + rank,
        mask=append_dims(site.mask, rank),
        scale=append_dims(site.scale, rank),
    )


def _times(state: Tensor, matrix: Tensor) -> Tensor:
    return state @ matrix if matrix.dim() == 2 else (state[..., None, :] @ matrix).squeeze(-2)


def _with_time(tensor: Tensor, path: str, start: Any) -> Tensor:
    is_matrix = isinstance(start, torch.distributions.MultivariateNormal) and path != "loc"
    return tensor.unsqueeze(-2 - is_matrix)


def roll_hidden(program: Program, series: Sequence[Sequence[Site]]) -> Timeline:
    """The timeline of one set of sites that holds a hidden chain, or of several lone sites with one distribution."""
    chains = [site for sites in series for site in sites if hides_chain(site)]
    others = [site for sites in series for site in sites if not hides_chain(site)]
    if len(series) > 1 and (others or len(chains) > len(series) or not _share_distribution(program, chains)):
        raise Irregular
    groups = [chains] if len(series) > 1 else [[site] for site in chains]
    lengths = [duration(site) for site in groups[0]]
    steps = sum(lengths)
    timeline = Timeline(lengths, state_site(chains[0], steps).plates[:-1], [], [])
    for sites in groups:
        if [duration(site) for site in sites] != lengths:
            raise Irregular
        _add_chain(program, sites, timeline)
    latents = {site.name: site for site in others if site.role is not Role.OBSERVED}
    for site in latents.values():
        variable = variable_of(program, [(site, 0)], steps, 1, carried=True)
        variable.lags[0] = site  # the chain's own graph has this very input
        timeline.variables.append(variable)
    for site in others:
        template = Template(program, site, latents, 0)
        inputs = [program.value(latents[name].value) for name in template.latents]
        timeline.strands.append(
            Strand(stacked_site(program, [template], inputs, site.name), timeline.firsts, 0, (site,))
        )
    return timeline


def _add_chain(program: Program, sites: list[Site], timeline: Timeline) -> None:
    steps, first = timeline.steps, sites[0]
    if len(sites) > 1:
        sites = [replace(first, name=stem(first.name)), *sites[1:]]
    hidden = state_site(sites[0], steps)
    lags = []
    for lag in range(2):
        name, event = f"{first.name}{LAG}{lag}", hidden.distribution.event_shape
        zero = torch.zeros((*[1] * len(hidden.shape), *event), dtype=torch.float64 if event else torch.long)
        lags.append(replace(hidden, name=name, value=program.tape.watch(name, zero, (*hidden.shape, *event))))
    with torch.no_grad(), program.tape:
        initial, transition, emission = opened(sites, lags[1].value, lags[0].value)
    sites[0] = first
    ends = zip(sites, timeline.firsts.tolist(), timeline.lengths, strict=True)
    members: list = [(state_site(site, length), slice(start, start + length)) for site, start, length in ends]
    time = Plate(min((plate.dim for plate in hidden.plates), default=0) - 1, steps, "time")
    rolled = replace(hidden, shape=(steps, *timeline.sizes), plates=(time, *timeline.plates))
    timeline.variables.append(Variable(rolled, lags, members, starts_early=True))
    every = torch.arange(steps)
    for site, own in ((initial, timeline.firsts), (transition, every), (emission, every)):
        timeline.strands.append(Strand(site, own, len(hidden.shape) - 1, tuple(sites)))


def _share_distribution(program: Program, sites: list[Site]) -> bool:
    """Whether the sites have one distribution, which is the same at every step."""
    hmm = sites[0].distribution
    if type(hmm) is dist.DiscreteHMM:
        batches = [hmm.transition_logits.shape[:-2], hmm.observation_dist.batch_shape[:-1]]
    else:
        batches = [hmm._trans.batch_shape, hmm._obs.batch_shape]
    if any(batch and batch[-1] > 1 for batch in batches):
        return False

    def bare(site: Site) -> Template:
        hmm = with_holdings(site.distribution, lambda _, tensor: tensor)
        hmm._duration = hmm._event_shape = None
        return Template(program, replace(site, distribution=hmm, value=None, present=None), {}, 0)  # type: ignore[arg-type]

    first, *others = map(bare, sites)
    return all(
        other.key == first.key
        and all(
            torch.equal(a, b) if isinstance(a, Tensor) else a == b
            for a, b in zip(first.holes, other.holes, strict=True)
        )
        for other in others
    )
