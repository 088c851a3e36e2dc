"""Pairs that replay a model's dataflow on all its data. A chain's Python loop is too slow to run at each step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...program import Node, Program, Replay, Site
from ...program.holdings import holdings
from ...program.templates import with_holdings
from ..elbo.grid import Factor, Grid, added
from ..elbo.layout import Layout
from ..elbo.pair import Pair, Proposal
from ..elbo.terms import Terms, Total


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

    def log_weights(self) -> Tensor:
        rows = self.bound().rows
        assert rows is not None
        return rows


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

    def reported(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's parameters as `evaluate` reads them."""
        return params

    def collapsed(self, params: Mapping[str, Tensor]) -> list[str]:
        """Words for each spread that has shrunk onto single observations."""
        return []


class Rebuilder:
    """Some recorded sites at other parameters and latents."""

    def __init__(self, program: Program, sites: Sequence[Site]) -> None:
        self.sites = [replace(site, distribution=with_holdings(site.distribution, lambda _, t: t)) for site in sites]
        held = [item for site in self.sites for item in (*holdings(site.distribution).values(), *_parts(site).values())]
        self.nodes = {id(item): node for item in held if isinstance(node := program.value(item), Node)}
        self.replay = Replay(list(self.nodes.values()))

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Site]:
        found = dict(zip(self.nodes, self.replay(inputs), strict=True))

        def new(_: str, old: Any) -> Any:
            return found[id(old)].expand(old.shape) if id(old) in found else old

        return [
            replace(
                site,
                distribution=with_holdings(site.distribution, new),
                **{k: new(k, v) for k, v in _parts(site).items()},
            )
            for site in self.sites
        ]


def _parts(site: Site) -> dict[str, Any]:
    return {"value": site.value, "mask": site.mask, "scale": site.scale}


class Simulator:
    """Draws each of some sites anew, at given parameters and parents, and scores the draws.

    The `untimed` ones are parts of one of Pyro's HMMs, which may be very long: what repeats in them is drawn once.
    """

    def __init__(self, program: Program, sites: Sequence[Site], steps: int, untimed: Collection[Site] = ()) -> None:
        sites = [site for site in sites if not isinstance(site.distribution, dist.Unit)]
        self.steps, self.untimed = steps, [site in untimed for site in sites]
        self.rebuild = Rebuilder(program, [replace(site, value=None, mask=None, scale=1.0) for site in sites])  # type: ignore[arg-type]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return added([torch.zeros(()), *map(_score, self.rebuild(inputs), self.untimed)]) / math.sqrt(self.steps)


def _score(site: Site, untimed: bool) -> Tensor:
    distribution, shape = site.distribution, list(site.shape)
    if untimed:
        shape = list(distribution.batch_shape)
    elif site.component is not None:  # every component is drawn
        shape.insert(len(shape) - site.component_rank, distribution.batch_shape[-1 - site.component_rank])
    try:
        distribution = distribution.expand(shape)
        log_prob = distribution.log_prob(distribution.sample())
    except (NotImplementedError, AssertionError):  # it has no sampler, so the limits on the units serve
        return torch.zeros(())
    return log_prob.sum() * math.sqrt(math.prod(site.shape) / math.prod(shape))
