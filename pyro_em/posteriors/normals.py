"""The exact posterior of Gaussian latents in blocks, and of the discrete latents beside them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..families.forms import times
from ..program import Site
from .conditional import Conditional, marginal, shapes_of
from .elimination import Tables, sweep_over
from .listed import Chooser, look_up, values_of

if TYPE_CHECKING:
    from .gaussian import Gaussian, Solved


class Normals:
    """`Beliefs`, for one start."""

    def __init__(self, engine: "Gaussian", solved: "Solved") -> None:
        self.engine, self.solved, self.blocks = engine, solved, engine.blocks
        self.tables = Tables(solved.factors, engine.summed, engine.unit.plate)
        self.sizes = [int(latent.num_states) for latent in engine.scope]
        self.mean = solved.mean[0].expand(*self.sizes, self.blocks.count, -1)

    @cached_property
    def covariance(self) -> Tensor:
        return (self.solved.root.mT @ self.solved.root)[0]

    def log_marginals(self) -> dict[Site, Tensor]:
        return self.tables.log_marginals()

    def filtered(self) -> dict[str, Any]:
        return {}

    def certainty(self) -> Tensor:
        return self.tables.certainty()

    def marginals(self) -> dict[str, Any]:
        engine, size, found = self.engine, self.blocks.size, self.tables.marginals()
        mean, covariance = self.mean.flatten(0, -3) if self.sizes else self.mean[None], self.covariance
        covariance = covariance.expand(*self.sizes, -1, -1, -1).reshape(len(mean), -1, size, size)
        if self.sizes:
            shares = sweep_over(self.solved.factors, engine.summed, engine.unit.plate).backward(None)[0]
            logits = shares[len(engine.others)][0].reshape(len(mean), -1).expand(-1, self.blocks.count).T.log()
        for latent, index in self.blocks.index.items():
            some = index[:1] if covariance.shape[1] == 1 and self.blocks.aligned else index
            at, within = some[:, 0] // size, some % size
            parts = _taken(mean, index), covariance[:, at[:, None, None], within[..., None], within[:, None]]
            if self.sizes:
                own = logits[index[:, 0] // size]
                found[latent.name] = marginal(latent, parts[0].movedim(0, 1), parts[1].movedim(0, 1), own)
            else:
                found[latent.name] = marginal(latent, parts[0][0], parts[1][0])
        return {latent.name: found[latent.name] for latent in engine.latents}

    def _given(self, values: Tensor, chosen: dict[Site, Tensor], own: int) -> Tensor:
        """From (*states, blocks or 1, ...) to (particles, blocks or 1, ...) at the chosen states."""
        engine, tail = self.engine, values.shape[values.dim() - own :]
        if not self.sizes:
            return values[None]
        values = look_up(values.expand(*self.sizes, self.blocks.count, *tail), engine.scope, engine.plates, chosen)
        return values.reshape(-1, self.blocks.count, *tail)

    def _values(self, blocks: Tensor) -> dict[str, Tensor]:
        return {
            latent.name: _taken(blocks, index).reshape((len(blocks), *sum(shapes_of(latent), ())))
            for latent, index in self.blocks.index.items()
        }

    def best(self) -> dict[str, Tensor]:
        chosen = self._peaks() if self.engine.summed else {}
        means = self._values(self._given(self.mean, chosen, 1))
        return values_of(chosen) | {name: own[0] for name, own in means.items()}

    def _peaks(self) -> dict[Site, Tensor]:
        """The states under which the joint density, and not its integral, is highest."""
        engine, (*others, integral) = self.engine, self.solved.factors
        volume = self.solved.root.diagonal(0, -2, -1).log().sum(-1)
        volume = volume if engine.plates else volume.expand(*volume.shape[:-1], self.blocks.count).sum(-1)
        peaks = Tables(
            [*others, integral._replace(log_density=integral.log_density - volume)], engine.summed, engine.unit.plate
        )
        return peaks.walk(lambda _, logits: logits.max(-1).indices, maximise=True)

    def draw(self, count: int) -> dict[str, Tensor]:
        chosen = self.tables.drawn(count)
        noise = torch.randn(count, self.blocks.count, self.blocks.size, dtype=torch.float64)
        drawn = self._given(self.mean, chosen, 1) + times(self._given(self.solved.root[0], chosen, 2).mT, noise)
        return values_of(chosen) | self._values(drawn)

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        chosen = self.tables.walk(choose)
        known = mean = self._given(self.mean, chosen, 1)
        tril = self._given(torch.linalg.cholesky_ex(self.covariance).L, chosen, 2)
        for latent, index in self.blocks.index.items():
            conditional = Conditional(latent, known, mean, tril, index)
            known = conditional.filled(choose(latent, conditional))
        return chosen


def _taken(blocks: Tensor, index: Tensor) -> Tensor:
    """The entries at these places of the flattened blocks, for each line of the first dimension."""
    return blocks.flatten(1).gather(1, index.reshape(1, -1).expand(len(blocks), -1)).view(len(blocks), *index.shape)
