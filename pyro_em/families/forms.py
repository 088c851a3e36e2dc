"""The two shapes that a log-density takes in its statistics, and the weighted sums that go with each.

Every tensor has a leading dimension of starts, then dimensions of cells, then its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.rows import IMPOSSIBLE

TINY, _FAINT = 1e-300, 1e-6


def safe_log(x: Tensor) -> Tensor:
    """The logarithm, with `IMPOSSIBLE` and a finite gradient at 0."""
    if not x.requires_grad:
        return x.log().clamp(min=IMPOSSIBLE)
    zero = x == 0
    return x.masked_fill(zero, 1).log().masked_fill(zero, IMPOSSIBLE)


def is_impossible(log_density: Tensor) -> Tensor:
    """Where a log-density stands for a probability of zero."""
    return log_density < -1e150


def support_only(log_density: Tensor) -> Tensor:
    """0 wherever the density is positive."""
    return is_impossible(log_density).to(log_density.dtype) * IMPOSSIBLE


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """A matrix-vector product that broadcasts without copying the matrices."""
    if matrix.shape[-1] == 1:
        return matrix[..., 0] * vector
    if matrix.numel() * vector.numel() < 2**11:  # `einsum` takes longer to begin than this takes in all
        return (matrix * vector.unsqueeze(-2)).sum(-1)
    if matrix.dim() == vector.dim() + 1 > 3 and matrix.shape[1:-2].numel() == 1:
        return (vector.flatten(1, -2) @ matrix.flatten(1, -2).mT).unflatten(1, vector.shape[1:-1])
    return torch.einsum("...ij,...j->...i", matrix, vector)


def _take(tensor: Tensor, shape: Sequence[int], cell: Tensor | None, own: int) -> Tensor:
    tail = tensor.shape[tensor.dim() - own :]
    if len(shape) != 1 or tensor.shape[1] != shape[0]:
        tensor = tensor.expand(len(tensor), *shape, *tail).reshape(len(tensor), -1, *tail)
    return tensor if cell is None else tensor[:, cell]


def _pooled(tensor: Tensor, cell: Tensor, size: int) -> Tensor:
    return tensor.new_zeros(len(tensor), size, *tensor.shape[2:]).index_add_(1, cell, tensor)


class Totals(NamedTuple):
    """Σ w T(x) in each cell."""

    total: Tensor

    @staticmethod
    def of(weights: Tensor, columns: Tensor, shape: Sequence[int]) -> "Totals":
        """Sum over the dimensions along which `shape` is 1."""
        return Totals((weights[..., None] * columns).sum_to_size(len(weights), *shape, columns.shape[-1]))

    def pooled(self, cell: Tensor, size: int) -> "Totals":
        """Join the entries of a flat list that belong to the same cell."""
        return Totals(_pooled(self.total, cell, size))


class Moments(NamedTuple):
    """Σ w, the weighted mean of T(x), and Σ w (T − mean)(T − mean)ᵀ in each cell. Centred sums keep their digits."""

    weight: Tensor
    mean: Tensor
    scatter: Tensor

    @staticmethod
    def of(weights: Tensor, columns: Tensor, shape: Sequence[int]) -> "Moments":
        """Sum over the dimensions along which `shape` is 1."""
        starts, width = len(weights), columns.shape[-1]
        weights = weights.expand(starts, *map(max, weights.shape[1:], columns.shape[:-1]))
        if weights.shape[1:] == tuple(shape):
            nothing = weights.new_zeros(()).expand(*weights.shape, width, width)
            return Moments(weights, columns.expand(*weights.shape, width), nothing)
        weight = weights.sum_to_size(starts, *shape)
        mean = Totals.of(weights, columns, shape).total / weight.clamp(min=TINY)[..., None]
        centred = columns - mean
        dims = list(range(weights.dim()))
        kept = [0, *(dim + 1 for dim, size in enumerate(shape) if size > 1)]
        i, j = len(dims), len(dims) + 1
        scatter = torch.einsum(centred * weights[..., None], [*dims, i], centred, [*dims, j], [*kept, i, j])
        return Moments(weight, mean, scatter.reshape(starts, *shape, width, width))

    def about(self, centre: Tensor) -> Tensor:
        """The scatter about another point."""
        offset = self.mean - centre
        return self.scatter + (self.weight[..., None] * offset)[..., None] * offset[..., None, :]

    def pooled(self, cell: Tensor, size: int) -> "Moments":
        """Join the entries of a flat list that belong to the same cell."""
        weight = _pooled(self.weight, cell, size)
        mean = _pooled(self.weight[..., None] * self.mean, cell, size) / weight.clamp(min=TINY)[..., None]
        return Moments(weight, mean, _pooled(self.about(mean[:, cell]), cell, size))


class Linear(NamedTuple):
    """log p = natural · T(x)."""

    natural: Tensor

    def log_density(self, columns: Tensor) -> Tensor:
        if columns.shape[-1] > 4:
            return torch.einsum("...i,...i->...", self.natural, columns)
        parts = [a * b for a, b in zip(self.natural.unbind(-1), columns.unbind(-1), strict=True)]
        return sum(parts[1:], parts[0])

    def expected(self, statistics: Totals) -> Tensor:
        """Σ w log p over all cells, for each start."""
        unused = statistics.total == 0
        # A probability that has merely rounded to 0, as a probit's does far out, had no weight to speak of.
        if (zero := is_impossible(self.natural)).any():
            unused = unused | (zero & (statistics.total.abs() < _FAINT))
        return torch.where(unused, 0, self.natural * statistics.total).flatten(1).sum(1)

    def take(self, shape: Sequence[int], cell: Tensor | None) -> "Linear":
        """The form at positions among cells of this shape, flattened."""
        return Linear(_take(self.natural, shape, cell, 1))

    def support(self) -> "Linear":
        """The form that says only what is impossible."""
        return Linear(support_only(self.natural))


class Quadratic(NamedTuple):
    """log p = constant − ½ ‖root T(x) − target‖²."""

    constant: Tensor
    root: Tensor
    target: Tensor

    def log_density(self, columns: Tensor) -> Tensor:
        return self.constant - 0.5 * (times(self.root, columns[None]) - self.target).square().sum(-1)

    def expected(self, statistics: Moments) -> Tensor:
        """Σ w log p over all cells, for each start."""
        distance = (times(self.root, statistics.mean) - self.target).square().sum(-1)
        result = torch.where(statistics.weight == 0, 0, statistics.weight * (self.constant - 0.5 * distance))
        if statistics.scatter.stride(-1):  # a cell of one row has none
            result = result - 0.5 * ((self.root @ statistics.scatter) * self.root).sum((-2, -1))
        return result.reshape(len(result), -1).sum(1)

    def take(self, shape: Sequence[int], cell: Tensor | None) -> "Quadratic":
        """The form at positions among cells of this shape, flattened."""
        constant, root, target = self
        return Quadratic(_take(constant, shape, cell, 0), _take(root, shape, cell, 2), _take(target, shape, cell, 1))

    def support(self) -> "Quadratic":
        """The form that says only what is impossible, which is nothing."""
        return Quadratic(*map(torch.zeros_like, self))


Form = Linear | Quadratic
Statistics = Totals | Moments
