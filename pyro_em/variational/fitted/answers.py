"""What a pair says about its data at fixed parameters, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...posteriors.listed import distribution
from ...program import Site
from ...program.drawing import value_shape
from ..elbo import picks
from ..elbo.batches import Batch, Batcher
from ..elbo.grid import Factor
from ..elbo.layout import Layout, key_of
from ..elbo.pair import Pair, Way
from ..elbo.scoring import Wanted
from ..elbo.splitting import chunk_size, find_batcher, row_entries
from ..elbo.terms import Terms
from ..replay.capture import repeated
from .marginals import drawn_marginals

# About how many multiplications an estimate may take; it sets the number of draws.
WORK = 5e10
Reader = Callable[[Terms], Sequence[Tensor]]


class Answers:
    """Posteriors, draws and expectations under the guide. `values` holds the parameters of both model and guide."""

    def __init__(self, pair: Pair, values: Mapping[str, Tensor]) -> None:
        self.pair, self.layout, self.grid, self.values = pair, pair.layout, pair.grid, values

    @cached_property
    def batcher(self) -> Batcher:
        """A latent that the rows share must be drawn once for all of them, so then they stay together."""
        whole = self.layout.has_shared_latents or self.layout.rows <= min(chunk_size(self.pair), 256)
        return Batcher(self.layout, None) if whole else find_batcher(self.pair, self.values)

    def weighing_groups(self, weights: Tensor) -> "Answers":
        """The same, with each group of long data counted by its weight in the bound."""
        pair = Pair(Layout(self.pair.program, weights), self.pair.proposal)
        pair.require_groups_apart(pair.whole)
        return Answers(pair, self.values)

    def affordable(self, least: int, most: int, work: float = WORK, rows: int | None = None) -> int:
        """How many passes over the data, or over so many rows, fit in the given work."""
        each = self.grid.size * self.layout.network_weights + 300 * row_entries(self.pair)
        each = each * (rows or self.layout.rows) + 10**6 * len(self.layout.sites)
        return int(min(max(work / each, least), most))

    def repeat(self, read: Reader, count: int, batch: Batch, **changes: Any) -> Iterator[Sequence[Tensor]]:
        """What `read` finds in each of `count` evaluations of a batch."""
        way = Way(**changes)

        def once() -> Sequence[Tensor]:
            with torch.no_grad():
                return read(self.pair.evaluate(self.values, batch, way))

        return repeated(once, count, self.pair.owners)

    def chunks(self) -> Iterator[Batch]:
        return self.batcher.chunks(chunk_size(self.pair))

    def posterior(self) -> dict[str, Any]:
        """The marginal distribution of each latent."""
        listed, grid = self.grid.latents, self.grid
        # The automatic guide draws its listed latents first, so their probabilities are free of noise.
        noisy = self.pair.sampled and (grid.left or self.pair.proposal.owner is not None)
        read = lambda terms: [grid.marginal(site, terms.weights) for site in listed]  # noqa: E731
        tables = self._averaged(listed, read, 32 if noisy else 1) if listed else []
        found = drawn_marginals(self.pair, self.values)
        for site, table in zip(listed, tables, strict=True):
            found[site.name] = distribution(site, table.reshape(*(plate.size for plate in site.plates), -1).log())
        return {site.name: found[site.name] for site in self.layout.latents if site.name in found}

    def predict(self) -> dict[str, Tensor]:
        """The jointly likeliest states of the listed latents, and the centre of each other one given those."""
        return {name: value[0] for name, value in self._values(1, best=True).items()}

    def draw(self, count: int) -> dict[str, Tensor]:
        """Joint draws of the latents, along a new first dimension."""
        return self._values(count, best=False)

    def reconstruct(self) -> dict[str, Tensor]:
        """The expected value of each observation, given each row's posterior."""
        sites = [site for site in self.layout.data if math.prod(value_shape(site))]
        read = lambda terms: [self.grid.expect(terms.named("mean")[s.name], terms.weights).values for s in sites]  # noqa: E731
        draws = self.affordable(16, 256, WORK / 5) if self.pair.sampled else 1
        found = {}
        for site, mean in zip(sites, self._averaged(sites, read, draws, wanted=Wanted.MEANS), strict=True):
            coded = isinstance(site.distribution, torch.distributions.Categorical)
            found[site.name] = mean.reshape((*site.shape, -1) if coded else value_shape(site))
        return found

    def divergence_by_entry(self, frequencies: Tensor | None = None, draws: int = 8) -> dict[str, Tensor]:
        """KL(q ‖ p) of each entry of each latent, averaged over the places in its plates."""
        sites = self.layout.latents
        read = lambda terms: [self.grid.expect(terms.divergences[s.name], terms.weights).values for s in sites]  # noqa: E731
        tables = self._averaged(sites, read, draws if self.pair.sampled else 1, wanted=Wanted.DIMENSIONS)
        found = {}
        for site, table in zip(sites, tables, strict=True):
            if frequencies is not None and self.layout.plate in site.plates:
                shares = (frequencies / frequencies.mean()).view(-1, *[1] * (-1 - self.layout.row_axis))
                table = torch.where(shares > 0, table * shares, 0)
            found[site.name] = table.reshape(-1, table.shape[-1]).mean(0)
        return found

    def _values(self, count: int, best: bool) -> dict[str, Tensor]:
        sites, grid = self.layout.latents, self.grid

        def read(terms: Terms) -> list[Tensor]:
            logs = terms.logs
            if best:
                factors = [
                    Factor(logs[s.name], frozenset(s.plates), self.layout.unit_of[key_of(s)]) for s in grid.latents
                ]
                logs = grid.eliminate(factors, grid.latents, {}, best=True)[0]
            chosen = grid.choose(logs, best)
            return [grid.expect(terms.named("value")[site.name], chosen).values for site in sites]

        way = {"wanted": Wanted.VALUES, "pick": picks.centre if best else picks.draw}
        parts = [list(map(torch.stack, zip(*self.repeat(read, count, b, **way), strict=True))) for b in self.chunks()]
        return {
            site.name: joined.reshape(count, *value_shape(site)).to(site.value.dtype)
            for site, joined in zip(sites, self._joined(parts), strict=True)
        }

    def _averaged(self, sites: Sequence[Site], read: Reader, count: int, **changes: Any) -> list[Tensor]:
        parts = []
        for batch in self.chunks():
            totals: list[Any] = [0.0] * len(sites)
            for found in self.repeat(read, count, batch, **changes):
                totals = [total + part / count for total, part in zip(totals, found, strict=True)]
            parts.append(totals)
        return self._joined(parts)

    def _joined(self, parts: list[list[Tensor]]) -> list[Tensor]:
        return [self.layout.joined(same) for same in zip(*parts, strict=True)]
