"""What the q of a continuous chain says about its data, by the model's own sites."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import biject_to

from ...program import Site
from ...program.drawing import expanded, value_shape
from ..chains.banded import Solution, covariances
from ..chains.continuous import ChainPair
from ..chains.path import Thread
from ..elbo.scoring import mean_of
from ..guides.heads import gaussian
from ..guides.statements import subsampled_plates, within
from .answers import Answers

# Entries that the draws made together may hold.
BLOCK = 2**21


class ChainAnswers(Answers):
    pair: ChainPair

    def posterior(self) -> dict[str, Any]:
        found, band = {}, covariances(self._q.band)
        for site in self.layout.latents:
            index = self._entries(site)
            later, lag = index[..., None].maximum(index[..., None, :]), (index[..., None] - index[..., None, :]).abs()
            found[site.name] = self._gaussian(site, self._q.mean[index], torch.linalg.cholesky_ex(band[later, lag])[0])
        return found

    def predict(self) -> dict[str, Tensor]:
        return self.pair.path.by_latent(self.pair.path.constrained(self._q.mean)[0])

    def draw(self, count: int) -> dict[str, Tensor]:
        return self.pair.path.by_latent(self.pair.path.constrained(self._draws(count))[0])

    def reconstruct(self) -> dict[str, Tensor]:
        def read(thread: Thread, site: Site, _: Tensor) -> Tensor | None:
            if thread.is_latent or isinstance(site.distribution, dist.Unit):
                return None
            site.distribution = expanded(site)
            return mean_of(site)

        path, draws = self.pair.path, self._draws(min(max(BLOCK // len(self.pair.pattern.columns), 8), 128))
        with torch.no_grad(), pyro.validation_enabled(False):
            means = path.over(self.values, torch.cat([draws, 2 * self._q.mean - draws]), read)
        found = {s.name: own for at, mean in means.items() for s, own in zip(path.threads[at].members, mean.mean(0))}  # noqa: B905
        return {site.name: found[site.name] for site in self.layout.data if site.name in found}

    def divergence_by_entry(self, frequencies: Tensor | None = None, draws: int = 8) -> dict[str, Tensor]:
        return {}  # the steps of a chain have no prior of their own to be apart from

    def sample_statements(self) -> dict[str, Tensor]:
        """Draw each latent given the earlier ones, in the model's plates and under its masks."""
        q, plates, values = self._q, subsampled_plates(self.pair.program), {}
        reach = q.band.shape[1] - 1
        recent: dict[int, Tensor] = {}  # for each series, the last entries' distances from their means
        for site in self.layout.latents:
            index, mask = self._entries(site), site.mask
            mask = None if mask is None else mask.expand(site.shape).reshape(*index.shape[:-1], -1)[..., 0]
            for plate in (plate for plate in site.plates if plate.name in plates):
                index = index.index_select(site.axis(plate), rows := plates[plate.name].indices)
                mask = None if mask is None else mask.index_select(site.axis(plate), rows)
            size, unit = index.shape[-1], self.layout.unit_of[site.name, False]
            places = (reach + torch.arange(size)[:, None] - torch.arange(reach + 1)).expand(*index.shape, -1)
            lines = torch.zeros(*index.shape, reach + size).scatter(-1, places, q.band[index])
            tril = torch.linalg.solve_triangular(lines[..., reach:], torch.eye(size), upper=False)
            before = recent.get(unit, torch.zeros(reach))
            loc = q.mean[index] - (tril @ lines[..., :reach] @ before[..., None])[..., 0]
            with within(site, plates), nullcontext() if mask is None else pyro.poutine.mask(mask=mask):
                values[site.name] = value = pyro.sample(site.name, self._gaussian(site, loc, tril))
            free = biject_to(self.pair.path.supports[site.name]).inv(value)
            distance = free.reshape(*free.shape[: free.dim() - len(self._event(site))], size) - q.mean[index]
            recent[unit] = torch.cat([before.expand(*distance.shape[:-1], -1), distance], -1)[..., size:]
        return values

    @cached_property
    def _q(self) -> Solution:
        return self._solved(self.values, 0)

    @torch.no_grad()
    def _solved(self, values: Mapping[str, Tensor], draws: int) -> Solution:
        return self.pair.solve(values, self.pair.numbers(values), torch.randn(len(self.pair.pattern.columns), draws))

    def _draws(self, count: int) -> Tensor:
        size = max(BLOCK // len(self.pair.pattern.columns), 1)
        return torch.cat([self._solved(self.values, min(size, count - at)).draws for at in range(0, count, size)])

    def _entries(self, site: Site) -> Tensor:
        """The latent's positions in the path, of shape (*its batch shape, entries)."""
        return self.pair.path.index[site.name].reshape(*site.shape[: len(site.shape) - site.event_rank], -1)

    def _event(self, site: Site) -> tuple[int, ...]:
        return value_shape(site)[len(site.shape) - site.event_rank :]

    def _gaussian(self, site: Site, loc: Tensor, tril: Tensor) -> Any:
        size, support = loc.shape[-1], self.pair.path.supports[site.name]
        return gaussian(loc, tril if size > 1 else tril[..., 0], self._event(site), support, size)
