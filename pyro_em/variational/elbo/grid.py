"""Sums and expectations over the listed states of discrete latents.

A factor's values have shape (*grid, *plates, entries): a dimension for each listed latent, one for each plate of the
model, and one for whatever is not summed yet.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ...program import Plate, Site
from .layout import Layout, key_of

# Stands for log 0 where an infinity would turn into NaN.
NEVER = -1e30


@dataclass(frozen=True)
class Factor:
    """A term for each state of the listed latents and each place in `plates`. Priors have no unit."""

    values: Tensor
    plates: frozenset[Plate]
    unit: int | None

    def holding(self, values: Tensor) -> "Factor":
        return replace(self, values=values)


def added(tensors: Iterable[Tensor]) -> Tensor:
    """The sum, without a kernel spent on adding the first to zero."""
    return reduce(torch.add, tensors)


class Grid:
    """The joint states of the listed latents: those that the guide draws, then those that it leaves to the model."""

    def __init__(self, layout: Layout, drawn: Iterable[str]) -> None:
        self.layout = layout
        self.guided, self.left = layout.listed(set(drawn))
        self.latents = self.guided + self.left
        self.of_unit: dict[int | None, list[Site]] = defaultdict(list)
        slots: dict[tuple, int] = {}
        self.axis: dict[str, int] = {}
        for sites in (self.guided, self.left):  # independent units share their axes
            for site in sites:
                peers = self.of_unit[layout.unit_of[key_of(site)]]
                self.axis[site.name] = slots.setdefault((sites is self.left, len(peers), site.num_states), len(slots))
                peers.append(site)
        self.shape = tuple(size for _, _, size in slots)
        self.guided_rank = sum(not left for left, _, _ in slots)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def states(self, guided: bool) -> dict[str, Tensor]:
        """The state of each latent, along the flattened part of the grid that is the guide's, or the rest."""
        first, last = (0, self.guided_rank) if guided else (self.guided_rank, len(self.shape))
        mesh = torch.meshgrid(*map(torch.arange, self.shape[first:last]), indexing="ij") if last > first else ()
        sites = self.guided if guided else self.left
        return {site.name: site.spread(site.states)[mesh[self.axis[site.name] - first].flatten()] for site in sites}

    def sum_to(self, factor: Factor, plates: Iterable[Plate | None]) -> Tensor:
        """The values, summed over the factor's other plates."""
        others = factor.plates.difference(plates)
        dims = [index - len(self.layout.plates) - 1 for index, p in enumerate(self.layout.plates) if p in others]
        return factor.values.sum(dims, keepdim=True) if dims else factor.values

    def eliminate(
        self, factors: list[Factor], latents: list[Site], scales: Mapping[str, Tensor], best: bool = False
    ) -> tuple[dict[str, Tensor], list[Factor]]:
        """Sum latents out of log-factors, or with `best` maximise them out, innermost first.

        Returns the log-probabilities of each given the earlier ones, and the factors that remain. `scales` holds the
        mask times the scale of each latent's own site, which apply outside the sum.
        """
        units: dict[int | None, list[Factor]] = defaultdict(list)
        for factor in factors:
            units[factor.unit].append(factor)
        conditionals = {}
        for site in reversed(latents):
            unit, plates, axis = self.layout.unit_of[key_of(site)], frozenset(site.plates), self.axis[site.name]
            joint = added(self.sum_to(f, plates) for f in units[unit] if f.plates >= plates).clamp(min=NEVER)
            scale = scales.get(site.name)
            logs = (joint if scale is None else joint / torch.where(scale > 0, scale, 1)).log_softmax(axis)
            if best:
                rest = joint.amax(axis, keepdim=True)
            else:
                rest = (logs.exp() * (joint - (logs if scale is None else scale * logs))).sum(axis, keepdim=True)
            units[unit] = [*(f for f in units[unit] if not f.plates >= plates), Factor(rest, plates, unit)]
            conditionals[site.name] = logs
        return conditionals, [factor for group in units.values() for factor in group]

    def expect(self, factor: Factor, weights: Mapping[str, Tensor], times: Tensor | None = None) -> Factor:
        """The factor's mean under the probabilities of each latent given the earlier ones, without the grid."""
        sites = [site for site in self.of_unit[factor.unit] if factor.plates >= set(site.plates)]
        values = factor.values
        if sites:
            joint = reduce(torch.mul, (weights[site.name] for site in sites))
            values = joint * torch.where(joint > 0, values, 0)
        values = values if times is None else values * times
        values = values.sum([self.axis[site.name] for site in sites], keepdim=True) if sites else values
        return factor.holding(self.without_grid(values))

    def without_grid(self, values: Tensor) -> Tensor:
        """Values that no longer depend on any listed latent, without their dimensions."""
        rank = len(self.shape)
        return values.reshape(values.shape[rank:]) if math.prod(values.shape[:rank]) == 1 else values[(0,) * rank]

    def marginal(self, site: Site, weights: Mapping[str, Tensor]) -> Tensor:
        """A listed latent's probabilities, of shape (*plates, states)."""
        peers = [
            peer for peer in self.of_unit[self.layout.unit_of[key_of(site)]] if set(peer.plates) <= set(site.plates)
        ]
        joint = reduce(torch.mul, (weights[peer.name] for peer in peers))
        others = [self.axis[peer.name] for peer in peers if peer is not site]
        joint = joint.sum(others, keepdim=True) if others else joint
        return self.without_grid(joint.transpose(self.axis[site.name], -1))

    def choose(self, logs: Mapping[str, Tensor], best: bool) -> dict[str, Tensor]:
        """Probabilities that put all on one state of each latent: a random one, or the likeliest."""
        chosen = {}
        for site in self.latents:
            scores, axis = logs[site.name], self.axis[site.name]
            if not best:
                scores = scores - torch.rand(scores.shape, dtype=scores.dtype).log().neg().log()
            chosen[site.name] = torch.zeros_like(scores).scatter(axis, scores.argmax(axis, keepdim=True), 1.0)
        return chosen

    def by_row(self, factors: Iterable[Factor]) -> tuple[Tensor | None, Tensor | None]:
        """Factors without the grid, summed into a term for each row and one term that the rows share."""
        layout, shared = self.layout, []
        units: dict[int, list[Tensor]] = defaultdict(list)
        for factor in factors:
            if factor.unit is None or (layout.plate is not None and layout.plate not in factor.plates):
                shared.append(factor.values.sum())
            else:
                plate = layout.plate or layout.program.units[factor.unit].plate
                units[factor.unit].append(self.sum_to(factor, [plate]).flatten())
        if layout.plate is not None:
            rows = added(units[0]) if units else None
        else:
            zeros = (torch.zeros(unit.rows) for unit in layout.program.units)
            rows = torch.cat([added([zero, *units[index]]) for index, zero in enumerate(zeros)])
        return rows, added(shared) if shared else None
