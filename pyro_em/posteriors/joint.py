"""The posterior of several latents of a chain together, at each step."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..program import Site, Strand
from .paths import Paths


class Joint:
    """An observed strand's latents, lags too, are all part of the chain's joint state."""

    def __init__(self, paths: Paths) -> None:
        self.paths = paths

    @cached_property
    def _shares(self) -> Tensor:
        chain = self.paths.chain
        return self.paths.chain.by_slot(chain.run(self.paths.arguments, "shares").shares[0].T[chain.pieces.place])

    def of(self, strand: Strand, scope: Sequence[Site]) -> Tensor:
        """The probability of each combination of states, along dimension 0. The rest broadcasts to the strand."""
        states, axes = self.paths.states, self.paths.timeline.axes(strand)
        shares = self._shares[strand.steps].movedim(-1, 0)
        count = math.prod(int(site.num_states) for site in scope)
        index = states.index(scope, states.now, len(shares))
        shares = torch.zeros(count, *shares.shape[1:]).index_add_(0, index, shares)
        shares = shares[(..., *[None] * (len(strand.site.shape) - len(axes)))]
        return shares.movedim(tuple(range(1, 1 + len(axes))), tuple(1 + axis for axis in axes))
