"""What the observations of a chain come to under its exact posterior: their means, and their log-density."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..planning import Plan
from ..posteriors.joint import Joint
from ..posteriors.paths import Paths
from ..program import Program, Role, Site, Unit
from ..program.series import hides_states
from ..program.sites import holdings
from ..program.statements import append_dims
from ..program.templates import with_holdings
from ..variational.scoring import _mean as mean_of

_PARTS = "value", "mask", "scale", "component"


class OverStates:
    """Sums over the states of chains, which `covers` a plan whose latents are all in discrete chains."""

    def __init__(self, plan: Plan, params: Mapping[str, Tensor]) -> None:
        self.plan, self.params = plan, {name: value[None] for name, value in params.items()}
        with_latents = [part.unit for part in plan.parts if part.latents]
        self.beliefs = dict(zip(with_latents, plan.posterior(params).parts, strict=True))

    @property
    def covers(self) -> bool:
        return bool(self.beliefs) and all(isinstance(own, Paths) for own in self.beliefs.values())

    def _expected(self, unit: Unit, read: Callable[[Site], Tensor]) -> Iterator[tuple[int, Site, Tensor]]:
        """For each observed site of a unit, its position and the expectation of something shaped like it, or longer."""
        joint = Joint(self.beliefs[unit]) if unit.timeline else None  # type: ignore[arg-type]
        for position, site in enumerate(unit.sites):
            if site.role is Role.OBSERVED:
                shares = torch.ones(1)
                if joint and unit.timeline:
                    shares = joint.of(unit.timeline.strands[position], self.plan.view.scope(site))
                total = torch.zeros(())
                for share, own in zip(shares, _at_each_state(self.plan.view, site, self.params), strict=True):
                    value = read(own)
                    share = append_dims(share, value.dim() - share.dim())
                    total = total + (share * value).where(share > 0, 0)
                yield position, site, total

    def means(self) -> dict[str, Tensor]:
        """By the model's own sites. For a Categorical one, each category's probability."""
        found = {}
        for unit in self.plan.view.units:
            for position, site, mean in self._expected(unit, mean_in_full):
                if isinstance(site.distribution, dist.Unit):
                    continue
                if unit.timeline is None:
                    found[site.name] = mean
                    continue
                strand = unit.timeline.strands[position]
                whole = hides_states(strand.members[0])
                parts = mean.split(unit.timeline.lengths, strand.axis) if whole else mean.unbind()
                found |= {member.name: part for member, part in zip(strand.members, parts, strict=True)}
        return {site.name: found[site.name] for site in self.plan.program.sites if site.name in found}

    def reconstruction(self, frequencies: Tensor) -> float:
        """E log p(x | z), with a weight for each row."""
        units, total = self.plan.view.units, 0.0
        for unit, weights in zip(units, frequencies.split([unit.rows for unit in units]), strict=True):
            weights = weights.view(-1, unit.plate.size if unit.plate else 1)
            for position, site, value in self._expected(unit, lambda own: own.weighted_log_prob().expand(own.shape)):
                own, axes = weights, [] if unit.plate is None else [site.axis(unit.plate)]
                if unit.timeline:
                    strand = unit.timeline.strands[position]
                    own = weights[torch.searchsorted(unit.timeline.firsts, strand.steps, right=True) - 1]
                    axes.insert(0, strand.axis)
                value = value.movedim(axes, list(range(len(axes)))).reshape(*own.shape, -1).sum(-1)
                total += float((value * own).where(own > 0, 0).sum())
        return total


def mean_in_full(site: Site) -> Tensor:
    """The expected observation, at each place in the site's shape."""
    mean = mean_of(site)
    return mean.expand(site.shape + mean.shape[len(site.shape) :])


def _at_each_state(view: Program, site: Site, params: Mapping[str, Tensor]) -> Iterator[Site]:
    """The site as it is under each combination of its latents' states."""
    parts = {part: item for part in _PARTS if isinstance(item := getattr(site, part), Tensor)}
    held = holdings(site.distribution) | {f" {part}": item for part, item in parts.items()}
    values = {path: view.value(item) for path, item in held.items() if isinstance(item, Tensor)}
    tables = dict(zip(values, view.over_states(site, list(values.values()), params), strict=True))
    for states in itertools.product(*(range(int(latent.num_states)) for latent in view.scope(site))):

        def at(path: str, like: Tensor, states: tuple[int, ...] = states) -> Tensor:
            table = tables[path][0]
            return table[tuple(state % size for state, size in zip(states, table.shape, strict=False))].expand_as(like)

        own: dict[str, Any] = {part: at(f" {part}", item) for part, item in parts.items()}
        if site.component is not None:  # it has no dimension of time
            own["component"] = own["component"].expand(site.shape[: len(site.shape) - site.component_rank])
        yield replace(site, distribution=with_holdings(site.distribution, at), **own)
