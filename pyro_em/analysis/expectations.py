"""What the observations come to under the exact posterior: their means, and their log-density."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..planning import Plan
from ..planning.sources import Reruns
from ..posteriors import Factor
from ..posteriors.elimination import Tables, sweep_over
from ..posteriors.joint import Joint
from ..posteriors.nodes import Nodes
from ..posteriors.normals import Normals
from ..posteriors.paths import Paths
from ..posteriors.smoothed import Smoothed
from ..program import Program, Role, Site, Unit, compact
from ..program.groups import places_in, plate_of
from ..program.holdings import holdings
from ..program.series import hides_states
from ..program.statements import append_dims
from ..program.templates import with_holdings
from ..variational.elbo.scoring import mean_of
from .points import DrawnPaths, Read, SigmaPoints, averaged, chain_reconstruction, points_at_once, read_at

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
            return self._over_runs(self.reruns, dict.fromkeys(names, read))
        found = self._over_blocks(dict.fromkeys(names, read), curved=False)
        if chains := [own for own in self.beliefs.values() if isinstance(own, Smoothed)]:
            members = [site for own in chains for strand in own.timeline.strands for site in strand.members]
            found |= self._mean_over(DrawnPaths(chains), {site.name: read for site in members if site.name in names})
        for unit in self.view.units:
            for position, site in self._discrete(unit):
                strand = unit.timeline.strands[position] if unit.timeline else None
                members = list(strand.members) if strand else [site]
                if not any(member.name in names for member in members):
                    continue
                mean = self._over_states(unit, position, read)
                parts: Sequence[Tensor] = [mean]
                if strand and unit.timeline:
                    whole = hides_states(members[0])
                    parts = mean.split(unit.timeline.lengths, strand.axis) if whole else mean.unbind()
                found |= {member.name: part for member, part in zip(members, parts, strict=True)}
        return {site.name: found[site.name] for site in self.program.sites if site.name in names}

    def reconstruction(self, frequencies: Tensor) -> float:
        """E log p(x | z), with a weight for each of the plan's rows."""
        sites = [site for unit in self.view.units for site in unit.sites if site.role is Role.OBSERVED]
        reads = {site.name: _log_density for site in sites}
        found = self._over_blocks(reads, curved=True) if self.reruns is None else self._over_runs(self.reruns, reads)
        total, sizes = 0.0, [part.unit.rows for part in self.plan.parts]
        for part, weights in zip(self.plan.parts, frequencies.split(sizes), strict=True):
            unit, beliefs = part.unit, self.beliefs.get(part.unit)
            if isinstance(beliefs, Smoothed):
                rows = chain_reconstruction(beliefs, self.plan.forms(self.plan.encode(self.params))) * part.scale
            elif isinstance(beliefs, Tables | Nodes) and not (self.reruns or unit.picks):
                # The engine has scored the observations already, together with the latents, which cost less.
                weights = weights * part.scale
                total += _expected_joint(beliefs.tables if isinstance(beliefs, Nodes) else beliefs, weights)
                latents = [at for at, site in enumerate(unit.sites) if site.role is not Role.OBSERVED]
                own = [_by_row(unit, at, self._over_states(unit, at, _log_prior)) for at in latents]
                rows = -sum(own, torch.zeros(unit.rows))
            else:
                own = [unit.by_row(s, found[s.name]) for s in unit.sites if s.role is Role.OBSERVED and s.name in found]
                own += [_by_row(unit, at, self._over_states(unit, at, _log_density)) for at, _ in self._discrete(unit)]
                rows = sum(own, torch.zeros(unit.rows))
            total += float((rows * weights).where(weights > 0, 0).sum())
        return total

    @functools.cached_property
    def _gaussian(self) -> dict[Site, Unit]:
        """The observed sites that depend on Gaussian blocks."""
        units = [unit for unit, own in self.beliefs.items() if isinstance(own, Normals)]
        return {s: unit for unit in units for s in unit.sites if s.role is Role.OBSERVED and self.view.integrals(s)}

    def _discrete(self, unit: Unit) -> list[tuple[int, Site]]:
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
        probe = Factor(scope, tuple(plates), torch.zeros((1,) * (1 + len(scope) + len(plates))))
        shares = sweep_over([probe, *tables.factors], tables.latents, tables.plate).backward(None)[0][0][0]
        picks = {plate_of(latent): unit.picks[site, latent] for latent in scope if (site, latent) in unit.picks}
        picks |= {unit.plate: unit.row_of[site]} if unit.plate and unit.row_of else {}
        places: list[Any] = [picks[plate] if plate in picks else places_in(site, [plate]) for plate in plates]
        return shares.flatten(0, len(scope) - 1)[:, *places]

    def _over_states(self, unit: Unit, position: int, read: Read) -> Tensor:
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

    def _over_runs(self, reruns: Reruns, reads: Mapping[str, Read]) -> dict[str, Tensor]:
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

    def _over_blocks(self, reads: Mapping[str, Read], curved: bool) -> dict[str, Tensor]:
        """`curved` is for what is quadratic in the latents."""
        shares = {site.name: self._shares(unit, site) for site, unit in self._gaussian.items() if site.name in reads}
        parts = [own for own in self.beliefs.values() if isinstance(own, Normals)]
        totals = dict.fromkeys(shares, torch.zeros(()))
        for state in range(max(map(len, shares.values()), default=0)):
            points = SigmaPoints(parts, state)
            some = {name: reads[name] for name in shares if state < len(shares[name])}
            found = self._around(points, some) if curved else self._mean_over(points, some)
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


def _expected_joint(tables: Tables, weights: Tensor) -> float:
    """E log p(x, z), with a weight for each row."""
    shares = sweep_over(tables.factors, tables.latents, tables.plate).backward(weights)[0]
    return sum(float((own * factor.log_density).sum()) for own, factor in zip(shares, tables.factors, strict=False))


def _weighted(share: Tensor, value: Tensor) -> Tensor:
    share = append_dims(share, value.dim() - share.dim())
    return (share * value).where(share > 0, 0)


def _log_density(site: Site) -> Tensor:
    return site.weighted_log_prob().expand(site.shape)


def _log_prior(site: Site) -> Tensor:
    """As an engine scores a latent: without its mask and scale."""
    value = site.value[:1] if site.plates and not site.value.stride(0) else site.value
    return replace(site, value=value).log_prob().expand(site.shape)


def _squared_location(site: Site) -> Tensor:
    return site.pick(site.distribution.loc, 0).square()


def _by_row(unit: Unit, position: int, entries: Tensor) -> Tensor:
    site, timeline = unit.sites[position], unit.timeline
    if timeline is None:
        return unit.by_row(site, entries)
    strand, width = timeline.strands[position], unit.plate.size if unit.plate else 1
    axes = [strand.axis] if unit.plate is None else [strand.axis, site.axis(unit.plate)]
    steps = entries.movedim(axes, list(range(len(axes)))).reshape(len(strand.steps), width, -1).sum(-1)
    series = torch.searchsorted(timeline.firsts, strand.steps, right=True) - 1
    return steps.new_zeros(len(timeline.lengths), width).index_add_(0, series, steps).flatten()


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
        yield replace(site, distribution=with_holdings(site.distribution, at), **own)
