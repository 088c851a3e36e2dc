"""A learning rate for each entry, in that entry's own units.

The unit is 1/√F, where F is the entry's Fisher information in one row: a deviation for a mean, about 1 for a log-scale.
A step then changes the distributions by about as much whether the data are heights near 170 or prices near 1e6.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ...program import Node, Role, Site, ancestors, default_dtype, inputs_of
from ...program.drawing import expanded
from ...program.modules import module_mode
from ...program.sites import base_constraint, support_of
from ..chains.whole import WholePair
from ..elbo.batches import Batch
from ..elbo.divergence import is_point_mass
from ..elbo.grid import added
from ..elbo.pair import Pair, Way
from ..replay.capture import Captured
from .objective import gradients_of
from .weights import Weights

# The length of a step, in units, over all the entries of a group together, and the most for any one entry.
STEP, MOST_STEP = 0.3, 0.1
# F vanishes for a probability near 0 and for a dead unit, where a long step is not safe. So a unit is at most this,
# unless the entry or the data are larger.
MOST_UNIT = 3.0
PROBES, PROBES_WITH_NETWORKS = 12, 3
STEADY_ROUNDS = 4
# Observations of more than this size are out of reach of a network as it is initialised.
LARGE_DATA = 10.0


class Rates:
    """Estimates F as the variance of the score on data that the pair itself simulates."""

    def __init__(
        self,
        pair: Pair,
        weights: Weights,
        names: Collection[str],
        batch: Callable[..., Batch],
        batches: Iterator[tuple[Tensor, ...]],
    ) -> None:
        self.leaves = {name: weights.leaves[name] for name in names}
        self.pair, self.weights, self._batch, self._batches = pair, weights, batch, batches
        self._probe = Captured(self._squared_scores, weights.state, pair.owners)
        self._rounds, self._units = 0, dict[str, Tensor]()

    def __call__(self, names: Collection[str]) -> dict[str, Tensor]:
        # On data of about unit size a network's units change slowly, and probing it costs several steps.
        steady = self.pair.layout.network_weights and self.data_size <= LARGE_DATA
        if not steady or self._rounds % STEADY_ROUNDS == 0:
            self._units = self.units()
        self._rounds += 1
        units = self._units
        sizes: dict[tuple, int] = {}
        for name, leaf in self.leaves.items():
            sizes[self._group(name)] = sizes.get(self._group(name), 0) + leaf.numel()
        return {name: units[name] * min(MOST_STEP, STEP / math.sqrt(sizes[self._group(name)] or 1)) for name in names}

    def units(self) -> dict[str, Tensor]:
        """1/√F for each leaf, within the limits."""
        leaves = self.leaves
        probes = PROBES_WITH_NETWORKS if self.pair.layout.network_weights else PROBES
        information = [torch.zeros_like(leaf) for leaf in leaves.values()]
        # A distribution may have no sampler, or arguments too wild for it; the limits then serve as units.
        with suppress(RuntimeError), module_mode(False, *self.pair.owners):
            for _ in range(probes):
                for total, square in zip(information, self._probe(*next(self._batches)), strict=True):
                    total.add_(square, alpha=1 / probes)
        units = {}
        for (name, leaf), total in zip(leaves.items(), information, strict=True):
            most = leaf.detach().abs().clamp(min=max(MOST_UNIT, self.data_size if name in self.outermost else 0))
            total = _smoothed(total.nan_to_num(0.0, 0.0)) if self._group(name)[1] else total.nan_to_num(0.0, 0.0)
            units[name] = torch.minimum(total.rsqrt(), most)
        return units

    def _group(self, name: str) -> tuple[bool, bool]:
        item = self.pair.parameters[name]
        return name in self.pair.program.parameters, isinstance(item.leaf, torch.nn.Parameter) and item.value.dim() > 1

    def _squared_scores(self, *rows: Tensor) -> list[Tensor]:
        pair, batch, leaves = self.pair, self._batch(*rows), list(self.leaves.values())
        with default_dtype(pair.dtype), pyro.validation_enabled(False):
            values = self.weights.values()
            if isinstance(pair, WholePair):
                return [score.square() for score in gradients_of(pair.simulated_score(values), leaves)]
            drawn = pair.run_guide(values, batch, Way(pick=_simulated), {}, {})
            run = pair.run_model(values, batch, {name: drawn[name].value for name in pair.spread}, _simulated)
            with run.mode:
                scored = [site for site in run.sites if site.role is not Role.MODE and site.name not in pair.spread]
                total = added([torch.zeros(()), *(_score(s) for s in (*drawn.values(), *scored) if _is_random(s))])
        count = pair.layout.rows if batch.rows is None else len(batch.rows)
        count = count if pair.layout.plate is not None else max(count, len(pair.layout.data))
        return [score.square() / count for score in gradients_of(total, leaves)]

    @cached_property
    def data_size(self) -> float:
        """The root mean square of the largest continuous observation."""
        sites = [site for site in self.pair.layout.data if not support_of(site.distribution).is_discrete]
        return max((float(s.value.double().square().mean().sqrt()) for s in sites if s.value.numel()), default=0.0)

    @cached_property
    def outermost(self) -> frozenset[str]:
        """The model's real parameters that may be in the data's units: all but a network's hidden layers."""
        program = self.pair.program
        weights = {name for name in program.free if self._group(name)[1]}
        nodes = ancestors(value for site in program.sites for value in program.arguments(site).values())
        hidden: set[str] = set()
        for operands in (node.operands() for node in nodes):
            if any(isinstance(item, Node) and item.op is None and item.name in weights for item in operands):
                hidden |= inputs_of(*(item for item in operands if isinstance(item, Node) and item.op is not None))
        real = {name for name, item in program.free.items() if base_constraint(item.constraint) is constraints.real}
        return frozenset(real - hidden)


def _smoothed(information: Tensor) -> Tensor:
    """A layer's F is about a factor for each output times one for each input, which few probes suffice to find."""
    table = information.flatten(1)
    inputs = table.mean(0)
    return (table.mean(1, keepdim=True) * (inputs / inputs.mean()).nan_to_num()).view_as(information)


def _simulated(site: Site) -> Tensor:
    try:
        return expanded(site).rsample() if is_point_mass(site) else expanded(site).sample()
    except (NotImplementedError, AssertionError):  # Pyro's HMMs assert that they were told their length
        if site.value is None:
            raise NotImplementedError from None
        return site.value


def _is_random(site: Site) -> bool:
    return not is_point_mass(site) and not isinstance(site.distribution, dist.Unit)


def _score(site: Site) -> Tensor:
    log_prob = site.log_prob()
    return (log_prob if site.mask is None else torch.where(site.mask, log_prob, 0.0)).sum()
