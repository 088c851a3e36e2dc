"""Weighted sums over the entries of a term, for tensors that repeat themselves along different dimensions.

Tensors have shape (starts, *states, *shape, *their own), where 1 broadcasts. `full` is (*states, *shape) in whole, and
the sums are over the dimensions along which `kept` is 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import Moments
from ..families.forms import TINY
from ..program import broadcast_shape


class Summer(NamedTuple):
    """Which sums to take."""

    full: Sequence[int]
    kept: Sequence[int]

    def _einsum(self, left: Tensor, own_left: list[int], right: Tensor, own_right: list[int], own: list[int]) -> Tensor:
        lead = list(range(3, 4 + len(self.full)))
        summed = [axis for axis, size in enumerate(self.kept, 1) if size == 1]
        result = torch.einsum(
            left,
            lead + own_left,
            right,
            lead + own_right,
            [3 + axis for axis in range(len(lead)) if axis not in summed] + own,
        )
        repeats = math.prod(self.full[axis - 1] for axis in summed if left.shape[axis] == right.shape[axis] == 1)
        result = result[tuple(None if axis in summed else slice(None) for axis in range(len(lead)))]
        return result if repeats == 1 else result * repeats

    def total(self, weights: Tensor, values: Tensor) -> Tensor:
        """Σ w · values."""
        own = list(range(values.dim() - weights.dim()))
        return self._einsum(weights, [], values, own, own)

    def products(self, weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Σ w · leftᵀ right, for matrices with the same number of lines. The smallest product is formed first."""
        leads = left.shape[:-2], right.shape[:-2]
        sizes = [
            math.prod(broadcast_shape(weights.shape, lead)) * own.shape[-1]
            for lead, own in zip(leads, (left, right), strict=True)
        ]
        if math.prod(broadcast_shape(*leads)) * left.shape[-1] * right.shape[-1] < min(sizes) * left.shape[-2]:
            return self.total(weights, left.mT @ right if left.shape[-2] > 1 else left.mT * right)
        if sizes[0] <= sizes[1]:
            return self._einsum(left * weights[..., None, None], [0, 1], right, [0, 2], [1, 2])
        return self._einsum(left, [0, 1], right * weights[..., None, None], [0, 2], [1, 2])

    def moments(
        self, weights: Tensor, blocks: Sequence[Tensor], slopes: Tensor | None, covariance: Tensor | None
    ) -> Moments:
        """Of T, whose mean is the blocks side by side, and whose covariance is slopes · covariance · slopesᵀ."""
        summed = [axis for axis, size in enumerate(self.kept, 1) if size == 1 and self.full[axis - 1] > 1]
        centres = [block.mean(summed, keepdim=True) if summed else block for block in blocks]
        blocks = [block - centre for block, centre in zip(blocks, centres, strict=True)]
        starts = max(len(weights), *map(len, blocks), 1 if covariance is None else len(covariance))

        def whole(tensor: Tensor, own: int) -> Tensor:
            return tensor.expand(starts, *self.kept, *tensor.shape[tensor.dim() - own :])

        weight = whole(self.total(weights, weights.new_ones((1,) * weights.dim())), 0)
        first = torch.cat([whole(self.total(weights, block), 1) for block in blocks], -1)
        lines: list[list[Tensor]] = []
        for i, left in enumerate(blocks):
            later = [whole(self.products(weights, left[..., None, :], right[..., None, :]), 2) for right in blocks[i:]]
            lines.append([line[i].mT for line in lines] + later)
        offset = first / weight.clamp(min=TINY)[..., None]
        scatter = torch.cat([torch.cat(line, -1) for line in lines], -2) - first[..., None] * offset[..., None, :]
        if slopes is not None and covariance is not None:
            if all(slopes.shape[axis] == 1 for axis in summed):
                scatter = scatter + slopes @ self.total(weights, covariance) @ slopes.mT
            else:
                scatter = scatter + self.products(weights, slopes.mT, covariance @ slopes.mT)
        return Moments(weight, offset + torch.cat([whole(centre, 1) for centre in centres], -1), scatter)
