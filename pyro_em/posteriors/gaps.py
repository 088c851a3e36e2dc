"""Missing coordinates of a multivariate Normal, conditioned on the others, once for each pattern."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Group(NamedTuple):
    """The entries that lack one number of coordinates. A case is a pattern in a cell."""

    entries: Tensor
    case: Tensor  # of each entry
    cell: Tensor  # of each case
    missing: Tensor  # (cases, coordinates)


class Filled(NamedTuple):
    """The conditional distribution of the gaps."""

    change: Tensor  # (starts, *entries, coordinates, sides): what to add to the values, and to their slopes
    constant: Tensor  # (starts, *entries): what integrating them out adds to the log-density
    covariances: list[Tensor]  # for each group, (starts, cases, missing, missing)


class Gaps:
    """`missing` is (*entries, coordinates). The entries' cells have the shape `cells`, which broadcasts."""

    def __init__(self, missing: Tensor, cells: Sequence[int]) -> None:
        self.shape, self.cells, self.size = missing.shape[:-1], tuple(cells), missing.shape[-1]
        flat = missing.reshape(-1, self.size)
        cell = torch.arange(math.prod(cells)).view(self.cells).expand(self.shape).flatten()
        counts, self.groups = flat.sum(1), []
        for count in counts.unique().tolist():
            if 0 < count < self.size:
                entries = (counts == count).nonzero()[:, 0]
                keys = np.concatenate(
                    [cell[entries, None].numpy().view(np.uint8), np.packbits(flat[entries].numpy(), 1)], 1
                )
                _, first, case = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True, return_inverse=True)
                examples = entries[first]
                coordinates = flat[examples].nonzero()[:, 1].view(-1, count)
                self.groups.append(_Group(entries, torch.from_numpy(case), cell[examples], coordinates))

    def fill(self, root: Tensor, residuals: Tensor) -> Filled:
        """The gaps that minimise ‖residuals + root · change‖², for each side along the last dimension."""
        starts, sides = max(len(root), len(residuals)), residuals.shape[-1]
        precision = (root.mT @ root).expand(starts, *self.cells, -1, -1).reshape(starts, -1, self.size, self.size)
        slopes = torch.einsum("...ij,...ik->...jk", root, residuals)
        slopes = slopes.expand(starts, *self.shape, -1, -1).reshape(starts, -1, self.size, sides)
        change, constant, covariances = torch.zeros_like(slopes), slopes.new_zeros(slopes.shape[:2]), []
        for group in self.groups:
            own = precision[:, group.cell[:, None, None], group.missing[..., None], group.missing[:, None]]
            inverse, log_determinant = inverse_root(own)
            covariances.append(inverse.mT @ inverse)
            places = group.entries[:, None], group.missing[group.case]
            change[:, *places] = -torch.einsum("snij,snjk->snik", covariances[-1][:, group.case], slopes[:, *places])
            constant[:, group.entries] = log_determinant[:, group.case]
        return Filled(
            change.view(starts, *self.shape, self.size, sides), constant.view(starts, *self.shape), covariances
        )

    def scatter(self, filled: Filled, weights: Tensor) -> Tensor:
        """Σ w · the gaps' covariance in each cell, of shape (starts, *cells, coordinates, coordinates)."""
        starts = max(len(weights), len(filled.constant))
        weights = weights.expand(starts, *self.shape).reshape(starts, -1)
        total = weights.new_zeros(starts, math.prod(self.cells) * self.size**2)
        for group, covariance in zip(self.groups, filled.covariances, strict=True):
            own = weights.new_zeros(starts, len(group.cell)).index_add_(1, group.case, weights[:, group.entries])
            places = (group.cell[:, None, None] * self.size + group.missing[..., None]) * self.size + group.missing[
                :, None
            ]
            total.index_add_(1, places.flatten(), (own[..., None, None] * covariance).flatten(1))
        return total.view(starts, *self.cells, self.size, self.size)


def inverse_root(precision: Tensor) -> tuple[Tensor, Tensor]:
    """R with RᵀR the covariance, and the logarithm of ∫ exp(−½ uᵀ · precision · u) du. NaN if there is none."""
    size = precision.shape[-1]
    if size == 1:
        inverse = precision.rsqrt()
    else:
        tril, failed = torch.linalg.cholesky_ex(precision)
        tril = tril.masked_fill(failed[..., None, None] > 0, math.nan)
        inverse = torch.linalg.solve_triangular(tril, torch.eye(size, dtype=tril.dtype), upper=False)
    return inverse, inverse.diagonal(0, -2, -1).log().sum(-1) + 0.5 * size * math.log(2 * math.pi)
