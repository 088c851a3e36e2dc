"""What the observations come to under the exact posterior."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...planning import Plan
from ...planning.sources import Reruns
from ...posteriors import Factor
from ...posteriors.elimination import sweep_over
from ...posteriors.joint import Joint
from ...posteriors.normals import Normals
from ...posteriors.paths import Paths
from ...posteriors.smoothed import Smoothed
from ...program import Program, Role, Site, Unit, compact
from ...program.groups import places_in, plate_of
from ...program.holdings import holdings
from ...program.series import hides_states
from ...program.statements import append_dims
from ...program.templates import with_holdings
from ...variational.elbo.scoring import mean_of
from .points import DrawnPaths, Read, SigmaPoints, averaged, points_at_once, read_at

_PARTS = "value", "mask", "scale", "component"


class Expectations:
    """Discrete states, a grid's nodes among them, are summed over. Gaussian latents take the values in `points`."""

    def __init__(self, plan: Plan, params: Mapping[str, Tensor]) -> None:
        self.plan, self.view, self.params, self.posterior = plan, plan.view, params, plan.posterior(params)
        with_latents = [part.unit for part in plan.parts if part.latents]
        self.beliefs: dict[Unit, Any] = dict(zip(with_latents, self.posterior.parts, strict=True))
        self.program: Program = getattr(plan, "gridded", plan.program)
        self.reruns = next((source for source in plan.numeric.sources if isinstance(source, Reruns)), None)

    def means(self, read: Read, names: Collection[str]) -> dict[str, Tensor]:
        """By the model's own sites, for something that moves with a Gaussian location as the site's mean does."""
        if self.reruns is not None:
            return self.over_runs(self.reruns, dict.fromkeys(names, read))
        found = self._over_blocks(dict.fromkeys(names, read))
        if chains := [own for own in self.beliefs.values() if isinstance(own, Smoothed)]:
            members = [site for own in chains for strand in own.timeline.strands for site in strand.members]
            found |= self._mean_over(DrawnPaths(chains), {site.name: read for site in members if site.name in names})
        for unit in self.view.units:
            for position, site in self.discrete(unit):
                strand = unit.timeline.strands[position] if unit.timeline else None
                members = list(strand.members) if strand else [site]
                if not any(member.name in names for member in members):
                    continue
                mean = self.over_states(unit, position, read)
                parts: Sequence[Tensor] = [mean]
                if strand and unit.timeline:
                    whole = hides_states(members[0])
                    parts = mean.split(unit.timeline.lengths, strand.axis) if whole else mean.unbind()
                found |= {member.name: part for member, part in zip(members, parts, strict=True)}
        return {site.name: found[site.name] for site in self.program.sites if site.name in names}

    @functools.cached_property
    def _gaussian(self) -> dict[Site, Unit]:
        """The observed sites that depend on Gaussian blocks."""
        units = [unit for unit, own in self.beliefs.items() if isinstance(own, Normals)]
        return {s: unit for unit in units for s in unit.sites if s.role is Role.OBSERVED and self.view.integrals(s)}

    def discrete(self, unit: Unit) -> list[tuple[int, Site]]:
        """The observed sites that depend on discrete latents at most, with their positions."""
        sites = () if self.reruns or isinstance(self.beliefs.get(unit), Smoothed) else unit.sites
        return [(at, s) for at, s in enumerate(sites) if s.role is Role.OBSERVED and s not in self._gaussian]

    def _shares(self, unit: Unit, site: Site) -> Tensor:
        """The probability of each combination of the site's states, along dimension 0. The rest broadcasts to it."""
        if not (scope := self.reruns._scope(site, plated=True) if self.reruns else self.view.scope(site)):
            return torch.ones(1)
        beliefs = self.beliefs[unit]
        if isinstance(beliefs, Paths):
            return Joint(beliefs).of(beliefs.timeline.strands[unit.sites.index(site)], scope)
        tables, plates = getattr(beliefs, "tables", beliefs), sorted({p for latent in scope for p in latent.plates})
        if len(scope) == 1:
            shares = tables.log_marginals()[scope[0]].movedim(-1, 0).exp()
        else:
            probe = Factor(scope, tuple(plates), torch.zeros((1,) * (1 + len(scope) + len(plates))))
            shares = sweep_over([probe, *tables.factors], tables.latents, tables.plate).backward(None)[0][0][0]
        if not unit.picks and set(plates) <= set(site.plates):
            sizes = dict(zip(map(site.axis, plates), shares.shape[len(scope) :], strict=True))
            return shares.reshape(
                shares.shape[: len(scope)].numel(), *(sizes.get(at, 1) for at in range(len(site.shape)))
            )
        picks = {plate_of(latent): unit.picks[site, latent] for latent in scope if (site, latent) in unit.picks}
        picks |= {unit.plate: unit.row_of[site]} if unit.plate and unit.row_of else {}
        places: list[Any] = [picks[plate] if plate in picks else places_in(site, [plate]) for plate in plates]
        return shares.flatten(0, len(scope) - 1)[:, *places]

    def over_states(self, unit: Unit, position: int, read: Read) -> Tensor:
        """The expectation of something of a site that depends on discrete latents at most."""
        site, batched = unit.sites[position], {name: value[None] for name, value in self.params.items()}
        shares, states = self._shares(unit, site), _at_each_state(self.view, site, batched)
        values = itertools.chain([first := read(next(states))], map(read, states))
        if len(shares) * compact(first).numel() > first.numel():
            return sum(itertools.starmap(_weighted, zip(shares, values, strict=True)), torch.zeros(()))
        table = torch.stack(torch.broadcast_tensors(*map(compact, values))).double()  # it is the same in many rows
        shares = append_dims(shares, table.dim() - shares.dim())
        total = (
            torch.einsum("k...,k...->...", shares, table) if table.isfinite().all() else _weighted(shares, table).sum(0)
        )
        return total.expand(first.shape).contiguous()

    def over_runs(self, reruns: Reruns, reads: Mapping[str, Read]) -> dict[str, Tensor]:
        """For a model that branches. Each site counts each combination of its own latents' states once."""
        sites = {site: unit for site, unit in reruns.units.items() if site.role is Role.OBSERVED and site.name in reads}
        scopes = {site: reruns._scope(site, plated=True) for site in sites}
        shares = {site: self._shares(unit, site) for site, unit in sites.items()}
        terms: dict[str, dict[int, Tensor]] = {site.name: {} for site in sites}
        for states in itertools.product(*map(range, reruns.sizes)):
            at = {site: min(states[depth], len(site.states) - 1) for site, depth in reruns.depths.items()}
            latents = {site.name: site.spread(site.states)[state] for site, state in at.items()}
            found = read_at(self.program, self.params, reads, latents)
            for site, scope in scopes.items():
                index = functools.reduce(lambda index, own: index * len(own.states) + at[own], scope, 0)
                terms[site.name][index] = _weighted(shares[site][index], found[site.name])
        return {name: sum(own.values(), torch.zeros(())) for name, own in terms.items()}

    def _over_blocks(self, reads: Mapping[str, Read]) -> dict[str, Tensor]:
        shares = {site.name: self._shares(unit, site) for site, unit in self._gaussian.items() if site.name in reads}
        parts = [own for own in self.beliefs.values() if isinstance(own, Normals)]
        totals = dict.fromkeys(shares, torch.zeros(()))
        for state in range(max(map(len, shares.values()), default=0)):
            points = SigmaPoints(parts, state)
            some = {name: reads[name] for name in shares if state < len(shares[name])}
            found = self._mean_over(points, some)
            totals |= {name: totals[name] + _weighted(shares[name][state], value) for name, value in found.items()}
        return totals

    def _around(self, points: SigmaPoints | DrawnPaths, reads: Mapping[str, Read]) -> dict[str, Tensor]:
        return averaged(self.program, self.params, reads, points.around(points_at_once(self.program))) if reads else {}

    def _mean_over(self, points: SigmaPoints | DrawnPaths, reads: Mapping[str, Read]) -> dict[str, Tensor]:
        """A mean is linear in the latents, but for a LogNormal's, which gains exp(½ the location's variance)."""
        found = read_at(self.program, self.params, reads, points.centre) if reads else {}
        logs = [s.name for s in self.program.sites if isinstance(s.distribution, torch.distributions.LogNormal)]
        if squares := {name: _squared_location for name in logs if name in reads}:
            centre = read_at(self.program, self.params, squares, points.centre)
            for name, square in self._around(points, squares).items():
                found[name] = found[name] * ((square - centre[name]) / 2).exp()
        return found


def _weighted(share: Tensor, value: Tensor) -> Tensor:
    share = append_dims(share, value.dim() - share.dim())
    return (share * value).where(share > 0, 0)


def _squared_location(site: Site) -> Tensor:
    return site.pick(site.distribution.loc, 0).square()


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
    shape = (*site.distribution.batch_shape, *site.distribution.event_shape)
    for states in itertools.product(*(range(int(latent.num_states)) for latent in view.scope(site))):

        def at(path: str, like: Tensor, states: tuple[int, ...] = states) -> Tensor:
            table = tables[path][0]
            table = table[tuple(state % size for state, size in zip(states, table.shape, strict=False))].expand_as(like)
            # An argument that is the same in every row is given for one, so that a density works on it once.
            by_row = site.component is None and site.distribution.batch_shape and like.shape[: len(shape)] == shape
            return table[:1] if by_row and path[0] != " " and not table.stride(0) else table

        own: dict[str, Any] = {part: at(f" {part}", item) for part, item in parts.items()}
        if site.component is not None:  # it has no dimension of time
            own["component"] = own["component"].expand(site.shape[: len(site.shape) - site.component_rank])
        yield _without_other_components(replace(site, distribution=with_holdings(site.distribution, at), **own))


def _without_other_components(site: Site) -> Site:
    """A mixture or an HMM scores all its components and then picks one, which for each state would be far too many."""
    batch = site.distribution.batch_shape
    if site.component is None or site.distribution.event_shape or (chosen := compact(site.component)).numel() > 1:
        return site
    held = [item for item in holdings(site.distribution).values() if isinstance(item, Tensor)]
    axis = len(batch) - 1 - site.component_rank
    if any(item.shape[: len(batch)] != batch for item in held):
        return site
    alone = with_holdings(site.distribution, lambda _, item: item.narrow(axis, int(chosen), 1))
    return replace(site, distribution=alone, component=torch.zeros_like(chosen).expand(site.component.shape))
