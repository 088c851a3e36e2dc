"""Plans that integrate continuous latents over a grid, and check the grid against a finer one."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import IntractableError
from ..posteriors import Posterior
from ..posteriors.elimination import Tables
from ..posteriors.nodes import Grid, Nodes
from ..program import MOST_STATES, Program, Role, Site, ancestors, inputs_of, record
from ..program.grids import MOST_DIMENSIONS, count_nodes, dimensions, regrouped
from ..program.roles import advice_on_modes
from .drafts import padded
from .plan import Plan

MOST_ENTRIES = 2**26  # of the data's entries times the nodes
_FEW_NODES = 1500
_FINEST = 14
_EXPONENTIALS = "exp", "expm1", "exp2", "rpow", "sinh", "cosh"


def _aim(rows: float) -> float:
    """The error, summed over the rows, that a grid is to stay under."""
    return 2e-4 + 2e-7 * rows


@dataclass(eq=False)
class Ladder:
    """The plans for one program on ever finer grids."""

    program: Program
    sizes: dict[str, int]  # the dimensions of each latent on the grid
    weights: Tensor | None
    make: Callable[[Program, Tensor | None], Plan]
    reason: str
    limit: int
    plans: dict[int, "Quadrature"] = field(default_factory=dict)

    def fits(self, level: int) -> bool:
        """Whether a level is within the limits."""
        counts = {name: count_nodes(level, size) for name, size in self.sizes.items()}
        for site in self.program.sites:
            latents = (*self.program.scope(site), *self.program.integrals(site))
            states = math.prod(
                counts.get(own.name, own.num_states if own.role is Role.SUMMED else 1) for own in latents
            )
            rows, entries = max((plate.size for plate in site.plates), default=1), math.prod(site.shape)
            # Where the arguments are the same in every row, a kernel scores the entries without holding them.
            by_row = any(rows in getattr(value, "shape", ()) for value in self.program.arguments(site).values())
            if states * (entries if by_row else max(rows, entries / 32)) > self.limit:
                return False
        return level <= _FINEST and max(counts.values()) < 0.9 * MOST_STATES

    @cached_property
    def _exponents(self) -> frozenset[str]:
        nodes = ancestors(value for site in self.program.sites for value in self.program.arguments(site).values())
        exponents = (node.args[1:] if node.name == "pow" else [node] * (node.name in _EXPONENTIALS) for node in nodes)
        return inputs_of(*itertools.chain(*exponents))

    def plan(self, level: int) -> "Quadrature":
        if level not in self.plans:
            reading = replace(self.program.reading, grids=dict.fromkeys(self.sizes, level), exponents=self._exponents)
            gridded = record(self.program.call, reading)
            inner = self.make(gridded, self.weights)
            shared: dict[str, Any] = {each.name: getattr(inner, each.name) for each in fields(Plan)}
            shared["program"] = self.program
            self.plans[level] = Quadrature(**shared, ladder=self, level=level, gridded=gridded)
        return self.plans[level]

    def climb(self, level: int, params: Mapping[str, Tensor], strict: bool = True) -> "Quadrature":
        """The coarsest plan from this level on that is accurate at these values; or, unless `strict`, a cheap one."""
        weights = torch.ones(self.plan(level).view.rows, dtype=torch.float64) if self.weights is None else self.weights
        rows, errors = float(weights.sum()), []
        coarse = self.plan(level).pointwise(params)[0]
        while self.fits(level + 1):
            fine = self.plan(level + 1).pointwise(params)[0]
            if (fine.isnan() & ~coarse.isnan()).any():  # its outer nodes overflow
                break
            errors.append(float(((coarse - fine).nan_to_num(0, 1e30, 1e30) * weights).abs().sum()))
            # A kink, as under a ReLU, leaves an error that falls too slowly to chase.
            slow = len(errors) > 1 and errors[-1] > errors[-2] / 8 and errors[-1] <= 3e-4 * rows
            enough = not strict and math.prod(count_nodes(level + 1, size) for size in self.sizes.values()) > _FEW_NODES
            if errors[-1] <= _aim(rows) or slow or enough or (not strict and len(errors) > 3):
                self.plan(level).error = errors[-1]
                return self.plan(level)
            self.plans.pop(level - 1, None)
            level, coarse = level + 1, fine
        if errors and (not strict or errors[-1] <= 3e-4 * rows):
            self.plan(level).error = errors[-1]
            return self.plan(level)
        error = f"about {errors[-1]:.2g} nats" if errors else "unknown size"
        raise IntractableError(
            f"site {next(iter(self.sizes))!r} has no Gaussian posterior, since {self.reason}, and the finest grid "
            f"within the limits leaves an error of {error}: the posterior is too narrow, or the data too large. "
            f'Use inference="vae".{advice_on_modes(self.program)}'
        )


@dataclass(eq=False, kw_only=True)
class Quadrature(Plan):
    """`program` is the model as written, and `gridded` has a Categorical in the place of each latent on the grid."""

    ladder: Ladder
    level: int
    gridded: Program
    error: float = math.nan  # in nats, where it was last checked

    @property
    def approximation(self) -> str:
        counts = [f"{site.num_states} nodes for {site.name!r}" for site in self.gridded.summed if site.grid]
        return f"quadrature on {' and '.join(counts)}, with an error of about {self.error:.1g} nats"

    def accurate_at(self, params: Mapping[str, Tensor]) -> "Quadrature":
        return self.ladder.climb(self.level, params)

    @cached_property
    def _own(self) -> dict[Site, Site]:
        return dict(zip(self.gridded.sites, self.program.sites, strict=True))

    def posterior_at(self, theta: Tensor) -> Posterior:
        params, parts = self.decode(theta), list(super().posterior_at(theta).parts)
        for position, part in enumerate(part for part in self.parts if part.latents):
            grids = {site: self._grid(site, params) for site in part.latents if site.grid}
            if isinstance(tables := parts[position], Tables):
                parts[position] = Nodes(tables, grids, self._own)
        return Posterior(parts)

    def _grid(self, site: Site, params: Mapping[str, Tensor]) -> Grid:
        assert site.grid is not None
        program, latent, scope = self.gridded, regrouped(self._own[site]), self.gridded.scope(site)
        event = (*latent.shape[len(site.shape) :], *latent.distribution.event_shape)
        tables = []
        for found, own in zip(
            program.over_states(site, list(map(program.value, site.grid[:2])), params), (event, ()), strict=True
        ):
            found = padded(found[0], len(scope), len(site.shape), own)
            sizes = [found.shape[len(scope) + site.axis(plate)] for plate in site.plates]
            tables.append(found.reshape((*found.shape[: len(scope)], *sizes, *own)))
        return Grid(latent, scope, *tables)


def quadrature_plan(
    program: Program,
    latents: list[Site],
    reason: str,
    weights: Tensor | None,
    make: Callable[[Program, Tensor | None], Plan],
    limit: int,
) -> Plan:
    """A plan that is fair at the program's own values. Call `accurate_at` before its answers are used."""
    for site in program.sites:
        own = [latent for latent in program.integrals(site) if latent in latents]
        count = sum(map(dimensions, own))
        if count > MOST_DIMENSIONS or any(latent.in_markov for latent in own):
            name = own[0].name
            raise IntractableError(
                f"site {name!r} is a continuous latent that {program.reasons.get(name, 'varies by row')}, so it must "
                f"be integrated out. Its posterior is not Gaussian, since {reason}, and quadrature takes at most "
                f'{MOST_DIMENSIONS} dimensions in a row, and no chain. Use inference="vae"; or, if it is a parameter '
                f'with a prior, pass roles={{"{name}": "mode"}}.'
            )
    ladder = Ladder(program, {site.name: dimensions(site) for site in latents}, weights, make, reason, limit)
    if not ladder.fits(1):
        raise IntractableError(
            f"site {latents[0].name!r} has no Gaussian posterior, since {reason}, and quadrature on this much data "
            f'would need a table of more than {limit:.3g} entries. Use inference="vae".'
        )
    return ladder.climb(0, {}, strict=False)
