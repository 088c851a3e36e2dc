"""Weighted sums over the entries of a term, for tensors that repeat themselves along different dimensions.

Tensors have shape (starts, *states, *shape, *their own), where 1 broadcasts. `full` is (*states, *shape) in whole, and
the sums are over the dimensions along which `kept` is 1.
"""

import math
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from ..families import Moments
from ..families.forms import TINY
from ..program import broadcast_shape


class Summer:
    """Which sums to take."""

    def __init__(self, full: Sequence[int], kept: Sequence[int]) -> None:
        self.kept = tuple(kept)
        self.summed = {axis: size for axis, size in enumerate(full, 1) if kept[axis - 1] == 1 < size}
        lead = string.ascii_uppercase[: 1 + len(full)]
        rest = "".join(letter for axis, letter in enumerate(lead) if axis not in self.summed)
        self._products = f"{lead}li,{lead}lj->{rest}ij"
        self._restored = tuple(None if axis in self.summed else slice(None) for axis in range(len(lead)))

    def _varies(self, tensor: Tensor) -> bool:
        shape = tensor.shape
        return any(shape[axis] > 1 for axis in self.summed)

    def _repeats(self, left: Tensor, right: Tensor) -> int:
        """How many of the entries that are summed one number stands for."""
        return math.prod(size for axis, size in self.summed.items() if left.shape[axis] == right.shape[axis] == 1)

    def _contracted(self, left: Tensor, right: Tensor) -> Tensor:
        result, repeats = torch.einsum(self._products, left, right)[self._restored], self._repeats(left, right)
        return result if repeats == 1 else result * repeats

    def sum(self, values: Tensor) -> Tensor:
        """Σ values."""
        result = values.sum(list(self.summed), keepdim=True) if self._varies(values) else values
        return result if (repeats := self._repeats(values, values)) == 1 else result * repeats

    def total(self, weights: Tensor, matrices: Tensor) -> Tensor:
        """Σ w · matrices."""
        if self._varies(weights) and self._varies(matrices):
            flat = self._contracted(weights[..., None, None], matrices.flatten(-2)[..., None, :])
            return flat.view(*flat.shape[:-2], *matrices.shape[-2:])
        if self._varies(matrices):
            return weights[..., None, None] * self.sum(matrices)
        return self.sum(weights)[..., None, None] * matrices

    def products(self, weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """Σ w · leftᵀ right, for matrices with the same number of lines. The smallest product is formed first."""
        if not self._varies(weights):
            return self._contracted(left, right) * weights[..., None, None]
        leads = left.shape[:-2], right.shape[:-2]
        sizes = [
            math.prod(broadcast_shape(weights.shape, lead)) * own.shape[-1]
            for lead, own in zip(leads, (left, right), strict=True)
        ]
        if math.prod(broadcast_shape(*leads)) * left.shape[-1] * right.shape[-1] < min(sizes) * left.shape[-2]:
            return self.total(weights, left.mT @ right if left.shape[-2] > 1 else left.mT * right)
        if sizes[0] <= sizes[1]:
            return self._contracted(left * weights[..., None, None], right)
        return self._contracted(left, right * weights[..., None, None])

    def moments(
        self, weights: Tensor, blocks: Sequence[Tensor], slopes: Tensor | None, covariance: Tensor | None
    ) -> Moments:
        """Of T, whose mean is the blocks side by side, and whose covariance is slopes · covariance · slopesᵀ."""
        starts = max(len(weights), *map(len, blocks), 1 if covariance is None else len(covariance))
        # A 1 among the columns makes the weight and the first moments part of the same product.
        first, *rest = blocks
        joined = [first.new_ones(*first.shape[:-1], 1), first]
        if rest and rest[0].shape[1:-1] == first.shape[1:-1]:
            joined = [block.expand(starts, *block.shape[1:]) for block in (*joined, rest.pop())]
        blocks = [block[..., None, :] for block in (torch.cat(joined, -1), *rest)]
        centres = [block.mean(list(self.summed), keepdim=True) if self.summed else block * 1 for block in blocks]
        centres[0][..., 0] = 0
        blocks = [blocks[0].sub_(centres[0]), *(block - centres[1] for block in blocks[1:])]

        def whole(matrices: Tensor) -> Tensor:
            return matrices.expand(starts, *self.kept, -1, -1)

        gram, centre = whole(self.products(weights, blocks[0], blocks[0])), centres[0]
        if rest:
            across, last = (whole(self.products(weights, block, blocks[1])) for block in blocks)
            gram = torch.cat([torch.cat([gram, across], -1), torch.cat([across.mT, last], -1)], -2)
            centre = torch.cat(list(map(whole, centres)), -1)
        weight, sums = gram[..., 0, 0], gram[..., 1:, :1]
        offset = sums.mT / gram[..., :1, :1].clamp(min=TINY)
        scatter = torch.addcmul(gram[..., 1:, 1:], sums, offset, value=-1)
        if slopes is not None and covariance is not None:
            if self._varies(slopes):
                scatter += self.products(weights, slopes.mT, torch.einsum("...ij,...kj->...ik", covariance, slopes))
            else:
                scatter += slopes @ self.total(weights, covariance) @ slopes.mT
        return Moments(weight, (offset + centre[..., 1:])[..., 0, :], scatter)
