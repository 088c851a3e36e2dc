"""SVI on several ranks: each draws batches from its own rows, and one all-reduce a step averages the gradients.

The guide is built, and the start is found, on a sample that all the ranks have. They then part.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ...program import Program
from ...ranks import Ranks
from ..chains.whole import WholePair
from ..elbo.batches import Batch
from ..elbo.splitting import splits
from ..loop.objective import Objective
from ..loop.optimisers import Adam, Optimiser
from ..loop.trainer import Trainer
from ..loop.weights import Weights
from . import overfitting
from .setup import Setup

Result = TypeVar("Result")
Score = Callable[[], float]


class Alone:
    """A fit in one process. A `Shard` does each of these things together with the other ranks."""

    has_all_rows = True

    @property
    def speaks(self) -> bool:
        """Whether to show progress."""
        return True

    def trainer(self, setup: Setup) -> Trainer:
        """The trainer on this process's rows."""
        return setup.trainer

    def may_overfit(self, trainer: Trainer) -> bool:
        return overfitting.may_overfit(trainer)

    def judge(self, make: Callable[[], Score]) -> Score:
        """A score of all the rows, from one of this process's."""
        return make()

    def agree(self, weights: Weights) -> None:
        """Give every rank the same weights and buffers."""

    def set_out(self, weights: Weights) -> None:
        """Start from the same point, each with noise of its own."""

    def first(self, work: Callable[[], Result]) -> Result:
        """The first rank's result."""
        return work()

    def any(self, flag: bool) -> bool:
        return flag


@dataclass(frozen=True)
class Shard(Alone):
    """This rank's rows; `program` is None if it has none."""

    program: Program | None
    weights: Tensor | None
    ranks: Ranks
    rows: Sequence[int]  # of each rank
    has_all_rows = False

    @property
    def speaks(self) -> bool:
        return self.ranks.rank == 0

    def trainer(self, setup: Setup) -> Trainer:
        return self.ranks.own(lambda: _ShardTrainer(setup, self))

    def may_overfit(self, trainer: Trainer) -> bool:
        agreed = all(self.ranks.share(lambda: self.program is None or overfitting.may_overfit(trainer)))
        return agreed and trainer.pair.layout.network_weights > sum(self.rows)

    def judge(self, make: Callable[[], Score]) -> Score:
        own = self.ranks.own(lambda: float if self.program is None else make())  # a rank with no rows is never asked
        return lambda: float(self.mean(lambda: torch.tensor([own()], dtype=torch.float64), 1))

    def agree(self, weights: Weights) -> None:
        weights.restore(self.ranks.first(weights.snapshot, next(rank for rank, rows in enumerate(self.rows) if rows)))

    def set_out(self, weights: Weights) -> None:
        self.agree(weights)
        torch.default_generator.manual_seed(int(torch.randint(2**62, ())) + self.ranks.rank)

    def first(self, work: Callable[[], Result]) -> Result:
        return self.ranks.first(work)

    def any(self, flag: bool) -> bool:
        return bool(self.ranks.total(lambda: torch.tensor([flag]), 1))

    @property
    def holders(self) -> int:
        """How many ranks have rows."""
        return sum(map(bool, self.rows))

    def mean(self, work: Callable[[], Tensor], size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Over those ranks."""
        own = (lambda: torch.zeros(size, dtype=dtype)) if self.program is None else work
        return self.ranks.total(own, size, dtype) / self.holders


class _ShardTrainer(Trainer):
    """It moves the weights of the setup's trainer, which is on the sample.

    Each rank counts its rows once for every rank that has any. The mean of their objectives is then the whole data's,
    with the priors counted once.
    """

    def __init__(self, setup: Setup, shard: Shard) -> None:
        common = setup.trainer
        self.shard, pair, batcher, options = shard, common.pair, common.batcher, common.options
        by_rows = not isinstance(pair, WholePair) and pair.layout.rows >= 4
        if by_rows and not splits(setup.pair, setup.pair.initial, "arguments"):
            raise ValueError(
                "distributed=True: the guide cannot be run on some of the rows alone. It must have no parameter "
                "for each row, and take no summary of the rows that it is given."
            )
        if shard.program is not None:
            pair, batcher = setup.on(shard.program)
            layout = pair.layout
            weights = torch.ones(layout.rows) if shard.weights is None else shard.weights
            size = options.batch_size and max(math.ceil(options.batch_size * layout.rows / sum(shard.rows)), 2)
            options = replace(options, weights=weights * shard.holders, batch_size=size)
        super().__init__(pair, batcher, {}, setup.buffers, options, False, common.weights)
        self._common_rates = common.rates

    def moving(self, names: Sequence[str]) -> Objective:
        return _Averaged(self.objective(names), self.shard)

    def _optimiser(self, names: Sequence[str], borrow: bool = False) -> Optimiser:
        optimiser = super()._optimiser(names, borrow)
        if not isinstance(optimiser, Adam):
            return optimiser
        # Rates come from random probes, and the weights would drift apart if they differed in the least.
        return Adam(optimiser.leaves, lambda: self.shard.ranks.first(lambda: self._common_rates(names)))


class _Averaged(Objective):
    def __init__(self, own: Objective, shard: Shard) -> None:
        super().__init__(own.pair, own.batcher, own.weights, own.moving, own.frequencies, own.prior_weight)
        self.own, self.shard = own, shard

    def gradients(self, *rows: Tensor) -> Sequence[Tensor]:
        shapes, dtype = [torch.Size(), torch.Size(), *(leaf.shape for leaf in self.leaves)], self.pair.dtype
        sizes = [shape.numel() for shape in shapes]
        flat = self.shard.mean(
            lambda: torch.cat([part.to(dtype).flatten() for part in self.own.gradients(*rows)]), sum(sizes), dtype
        )
        return [part.view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]

    def estimate(self, batch: Batch) -> float:
        return self.own.estimate(batch)

    def notice_changes(self) -> None:
        self.own.notice_changes()
