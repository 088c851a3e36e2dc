"""Pairs that replay a model's dataflow on all its data. A chain's Python loop is too slow to run at each step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..program import Program, Replay, Site
from ..program.templates import with_holdings
from .grid import Factor, Grid, added
from .layout import Layout
from .pair import Pair, Proposal
from .terms import Terms, Total


class WholeLayout(Layout):
    """No plate to cut the data along, and no latent on a grid."""

    plate = None
    has_shared_latents = False

    def listed(self, drawn: Collection[str]) -> tuple[list[Site], list[Site]]:
        return [], []


class RowTerms(Terms):
    """Terms that are summed already: each is a vector over the rows, or one number for all."""

    def __init__(self, grid: Grid, **kinds: Mapping[str, Tensor]) -> None:
        factors = {kind: {name: Factor(v, frozenset(), 0) for name, v in some.items()} for kind, some in kinds.items()}
        super().__init__(grid, factors)

    def expected(self, factors: Any, scored: bool = False) -> Total:
        values = [factor.values for factor in factors]
        parts = [[value for value in values if value.dim() == rank] for rank in (1, 0)]
        return Total(*(added(some) if some else None for some in parts))


class WholePair(Pair, ABC):
    """A pair whose `evaluate` gives `RowTerms`, without running the model."""

    def __init__(self, program: Program, proposal: Proposal) -> None:
        super().__init__(WholeLayout(program), proposal)

    @abstractmethod
    def on(self, program: Program) -> "WholePair":
        """The same pair on other data."""

    @abstractmethod
    def simulated_score(self, values: Mapping[str, Tensor]) -> Tensor:
        """A log-density of simulated data, whose squared gradient estimates the Fisher information of one step."""

    @abstractmethod
    def fitted(self, params: dict[str, Tensor], own: dict[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
        """The model's parameters as they are reported, and the learned posterior: None if it is the exact one."""

    def collapsed(self, params: Mapping[str, Tensor]) -> list[str]:
        """Words for each spread that has shrunk onto single observations."""
        return []


class Simulator:
    """Draws each of some sites anew, at given parameters and parents, and scores the draws.

    The `untimed` ones are parts of one of Pyro's HMMs, which may be very long: what repeats in them is drawn once.
    """

    def __init__(self, program: Program, sites: Sequence[Site], steps: int, untimed: Collection[Site] = ()) -> None:
        self.program, self.steps, self.untimed = program, steps, untimed
        self.sites = [site for site in sites if not isinstance(site.distribution, dist.Unit)]
        self.replays = [Replay(list(program.arguments(site).values())) for site in self.sites]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        scores = [self._score(site, replay(inputs)) for site, replay in zip(self.sites, self.replays, strict=True)]
        return added([torch.zeros(()), *scores]) / math.sqrt(self.steps)

    def _score(self, site: Site, found: Sequence[Tensor]) -> Tensor:
        held = dict(zip(self.program.arguments(site), found, strict=True))
        distribution = with_holdings(site.distribution, lambda path, old: held[path].expand(old.shape))
        shape = list(site.shape)
        if site.component is not None:  # every component is drawn
            position = -1 - site.component_rank
            shape.insert(len(shape) + 1 + position, distribution.batch_shape[position])
        if site in self.untimed:
            shape = list(distribution.batch_shape)
        try:
            distribution = distribution.expand(shape)
            log_prob = distribution.log_prob(distribution.sample())
        except (NotImplementedError, AssertionError):  # it has no sampler, so the limits on the units serve
            return torch.zeros(())
        return log_prob.sum() * math.sqrt(math.prod(site.shape) / math.prod(shape))
