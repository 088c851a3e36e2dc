"""The terms of one evaluation of a pair, and the quantities that are made from them."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .grid import NEVER, Factor, Grid, added


class Total(NamedTuple):
    """A sum over sites: a term for each row, and a term that the rows share. None stands for 0."""

    rows: Tensor | None
    shared: Tensor | None

    def over(self, weights: Tensor | float) -> Tensor:
        """The total, with the rows weighted."""
        parts = [] if self.shared is None else [self.shared]
        if self.rows is not None and isinstance(weights, Tensor):
            parts.append(torch.where(weights > 0, self.rows, 0) @ weights)
        elif self.rows is not None:
            parts.append(self.rows.sum() * weights)
        return added(parts) if parts else torch.zeros(())


class Terms:
    """Factors by kind and by site. `scoring` lists the kinds."""

    def __init__(self, grid: Grid, factors: dict[str, dict[str, Factor]]) -> None:
        self.grid, self.factors = grid, factors

    def of(self, *kinds: str) -> list[Factor]:
        """All the factors of these kinds."""
        return [factor for kind in kinds for factor in self.factors.get(kind, {}).values()]

    def named(self, kind: str) -> dict[str, Factor]:
        return self.factors.get(kind, {})

    @cached_property
    def scales(self) -> dict[str, Tensor]:
        return {name: factor.values for name, factor in self.named("scale").items()}

    @cached_property
    def logs(self) -> dict[str, Tensor]:
        """log q of each listed latent given the earlier ones. For one that the guide lacks, q is the exact posterior.

        That posterior maximises the bound, so no gradient needs to pass through it.
        """
        joint = [factor.holding(factor.values.detach()) for factor in self.of("data", "prior") if self.grid.left]
        exact, _ = self.grid.eliminate(joint, self.grid.left, self.scales)
        return {name: factor.values for name, factor in self.named("choice").items()} | exact

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {name: logs.exp() for name, logs in self.logs.items()}

    @cached_property
    def divergences(self) -> dict[str, Factor]:
        """Each latent's share of KL(q ‖ p)."""
        found = dict(self.named("divergence"))
        for site in self.grid.left:
            prior = self.named("prior")[site.name]
            found[site.name] = prior.holding(self.logs[site.name] * self.scales.get(site.name, 1.0) - prior.values)
        return found

    def expected(self, factors: Iterable[Factor], scored: bool = False) -> Total:
        """The sum of some factors under q. If `scored`, its gradient has the terms for draws that pass none."""
        means = (self.grid.expect(f, self.weights, self._dice(f) if scored else None) for f in _merged(factors))
        return Total(*self.grid.by_row(means))

    def bound(self, prior_weight: Tensor | None = None, scored: bool = False) -> Total:
        """The ELBO: reconstruction, less the prior term times `prior_weight`."""
        data, divergences = self._parts
        minus = [item.holding(_negated(item.values, prior_weight)) for item in divergences]
        return self.expected([*data, *minus], scored)

    @cached_property
    def _parts(self) -> tuple[list[Factor], list[Factor]]:
        return _merged(self.of("data")), _merged(self.divergences.values())

    def scores(self) -> Total:
        """Ones, whose gradient is the score of the draws that pass no gradient: what a baseline multiplies."""
        plates = {(factor.plates & {self.grid.layout.plate}, factor.unit): factor for factor in self.of("score")}
        ones = [Factor(torch.ones_like(self.grid.sum_to(f, key[0])), *key) for key, f in plates.items()]
        return self.expected(ones, scored=True)

    def agreement(self) -> Total:
        """E log q under the exact posterior. Unlike the ELBO, it corrects a q that is sure and wrong."""
        joint = [factor.holding(factor.values.detach()) for factor in self.of("data", "prior")]
        exact = {
            name: logs.exp() for name, logs in self.grid.eliminate(joint, self.grid.latents, self.scales)[0].items()
        }
        logs = (factor.holding(factor.values.clamp(min=NEVER)) for factor in self.of("belief"))
        return Total(*self.grid.by_row(self.grid.expect(factor, exact) for factor in logs))

    def log_prior(self) -> Tensor | None:
        """The log-density of the parameters under their priors."""
        return self.expected(self.of("penalty")).shared if self.of("penalty") else None

    def log_weights(self) -> Tensor:
        """log p(x, z) − log q(z) for each independent row, with the listed latents summed out."""
        guide = [factor.holding(-factor.values) for factor in self.of("guide")]
        _, rest = self.grid.eliminate([*self.of("data", "prior"), *guide], self.grid.latents, self.scales)
        total = Total(*self.grid.by_row(factor.holding(self.grid.without_grid(factor.values)) for factor in rest))
        rows = total.over(1.0)[None] if self.grid.layout.has_shared_latents or total.rows is None else total.rows
        return torch.where(rows < NEVER / 2, -torch.inf, rows)

    def _dice(self, factor: Factor) -> Tensor | None:
        """One, with the gradient of log q of every draw that the factor may depend on (Foerster et al.'s DiCE)."""
        rows = factor.plates & {self.grid.layout.plate}
        scores = [self.grid.sum_to(f, rows) for f in self._scores if f.unit in (factor.unit, None)]
        return ((total := added(scores)) - total.detach()).exp() if scores else None

    @cached_property
    def _scores(self) -> list[Factor]:
        return _merged(self.of("score"))


def _merged(factors: Iterable[Factor]) -> list[Factor]:
    """One factor for those that have the same plates and unit."""
    groups: dict[tuple, list[Factor]] = {}
    for factor in factors:
        groups.setdefault((factor.plates, factor.unit), []).append(factor)
    return [group[0].holding(added(factor.values for factor in group)) for group in groups.values()]


def _negated(values: Tensor, weight: Tensor | None) -> Tensor:
    """Times minus the weight. An infinity has none, so that it gives no NaN."""
    return -values if weight is None else -torch.where(values.isfinite(), values * weight, values)
