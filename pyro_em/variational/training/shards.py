"""SVI on several ranks: each draws batches from its own rows, and one all-reduce a step averages the gradients.

The guide is built, and the start is found, on a sample that all the ranks have. They then part.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...program import Program
from ...program.modules import Buffers
from ...ranks import Ranks
from ..chains.whole import WholePair
from ..elbo.batches import Batch, Batcher
from ..elbo.layout import Layout
from ..elbo.pair import Pair
from ..elbo.splitting import find_batcher, splits
from ..guides.proposals import propose
from ..loop.objective import Objective
from ..loop.optimisers import Adam, Optimiser
from ..loop.trainer import Trainer


@dataclass(frozen=True)
class Shard:
    """This rank's rows; `program` is None if it has none."""

    program: Program | None
    weights: Tensor | None
    ranks: Ranks
    rows: Sequence[int]  # of each rank

    @property
    def holders(self) -> int:
        """How many ranks have rows."""
        return sum(map(bool, self.rows))

    @property
    def first(self) -> int:
        """The first of them."""
        return next(rank for rank, rows in enumerate(self.rows) if rows)

    def mean(self, work: Callable[[], Tensor], size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Over those ranks."""
        own = (lambda: torch.zeros(size, dtype=dtype)) if self.program is None else work
        return self.ranks.total(own, size, dtype) / self.holders

    def averaged(self, judge: Callable[[], float]) -> Callable[[], float]:
        """A judge that gives every rank the same score."""
        return lambda: float(self.mean(lambda: torch.tensor([judge()], dtype=torch.float64), 1))


class ShardTrainer(Trainer):
    """It moves the weights of `common`, the trainer on the sample.

    Each rank counts its rows once for every rank that has any. The mean of their objectives is then the whole data's,
    with the priors counted once.
    """

    def __init__(self, common: Trainer, guide: Callable, buffers: Buffers, shard: Shard) -> None:
        self.shard, pair, batcher, options = shard, common.pair, common.batcher, common.options
        if not isinstance(pair, WholePair) and pair.layout.rows >= 4:
            initial = {name: item.value for name, item in pair.parameters.items()}
            if not splits(Pair(pair.layout, pair.proposal, spread=pair.spread), initial, "arguments"):
                raise ValueError(
                    "distributed=True: the guide cannot be run on some of the rows alone. It must have no parameter "
                    "for each row, and take no summary of the rows that it is given."
                )
        if shard.program is not None:
            pair, batcher = _on(shard.program, pair, guide)
            layout = pair.layout
            weights = torch.ones(layout.rows) if shard.weights is None else shard.weights
            size = options.batch_size and max(math.ceil(options.batch_size * layout.rows / sum(shard.rows)), 2)
            options = replace(options, weights=weights * shard.holders, batch_size=size)
        super().__init__(pair, batcher, {}, buffers, options, False, common.weights)
        self._common_rates = common.rates

    def moving(self, names: Sequence[str]) -> Objective:
        return _Averaged(self.objective(names), self.shard)

    def _optimiser(self, names: Sequence[str], borrow: bool = False) -> Optimiser:
        optimiser = super()._optimiser(names, borrow)
        if not isinstance(optimiser, Adam):
            return optimiser
        # Rates come from random probes, and the weights would drift apart if they differed in the least.
        return Adam(optimiser.leaves, lambda: self.shard.ranks.first(lambda: self._common_rates(names)))


def _on(program: Program, pair: Pair, guide: Callable) -> tuple[Pair, Batcher]:
    if isinstance(pair, WholePair):
        return (whole := pair.on(program)), Batcher(whole.layout, None)
    layout = Layout(program)
    proposal = replace(propose(guide, layout), parameters=pair.proposal.parameters)
    style = find_batcher(Pair(layout, proposal, spread=pair.spread), {}).style
    return Pair(layout, proposal, pair.dtype, pair.spread), Batcher(layout, style, pair.dtype)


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
