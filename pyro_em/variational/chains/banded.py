"""A Gaussian whose density is exp(−½‖R u − r‖²), where each line of R touches only nearby entries of u.

Rotations turn R into a lower triangular band K with the same RᵀR, held as `band[i, j] = K[i, i − j]`. Unlike a Cholesky
factor of RᵀR, that keeps its digits when one noise is tiny beside another.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

_kernel = njit(nogil=True, cache=True, error_model="numpy")


@_kernel
def _rotate(
    matrix: np.ndarray, columns: np.ndarray, order: np.ndarray, targets: np.ndarray, size: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """K, and the targets under the same rotations. `order` lists the lines by their last column, from the end."""
    band, rotated = np.zeros((size, width)), np.zeros((size, targets.shape[1]))
    work, rest = np.zeros(2 * width), np.zeros(targets.shape[1])
    for line in order:
        last = columns[line].max()
        work[:], rest[:] = 0.0, targets[line]
        for place in range(columns.shape[1]):
            work[last - columns[line, place]] += matrix[line, place]
        for shift in range(min(width, last + 1)):
            if work[shift] != 0:
                own, theirs = band[last - shift], rotated[last - shift]
                length = math.hypot(own[0], work[shift])
                cos, sin = own[0] / length, work[shift] / length
                for j in range(width):
                    own[j], work[shift + j] = cos * own[j] + sin * work[shift + j], cos * work[shift + j] - sin * own[j]
                for j in range(len(rest)):
                    theirs[j], rest[j] = cos * theirs[j] + sin * rest[j], cos * rest[j] - sin * theirs[j]
    return band, rotated


@_kernel
def _substitute(band: np.ndarray, right: np.ndarray, transposed: bool) -> np.ndarray:
    """K⁻¹ or K⁻ᵀ times a matrix."""
    found, size = right.copy(), len(band)
    for step in range(size):
        i = size - 1 - step if transposed else step
        for j in range(1, min(band.shape[1], step + 1)):
            other, weight = (i + j, band[i + j, j]) if transposed else (i - j, band[i, j])
            for k in range(found.shape[1]):
                found[i, k] -= weight * found[other, k]
        for k in range(found.shape[1]):
            found[i, k] /= band[i, 0]
    return found


@_kernel
def _covariances(band: np.ndarray) -> np.ndarray:
    found = np.zeros_like(band)
    for i in range(len(band)):
        near = min(band.shape[1], i + 1)
        for lag in range(near - 1, -1, -1):
            total = 0.0 if lag else 1 / band[i, 0]
            for j in range(1, near):
                total -= band[i, j] * found[i - min(j, lag), abs(j - lag)]
            found[i, lag] = total / band[i, 0]
    return found


def _on_tensors(kernel: Any) -> Any:
    def run(*args: Any) -> Any:
        found = kernel(*(item.detach().contiguous().numpy() if isinstance(item, Tensor) else item for item in args))
        return tuple(map(torch.from_numpy, found)) if isinstance(found, tuple) else torch.from_numpy(found)

    return run


# As operators of torch's own, the loops are noted and replayed with the rest of a step.
_library = torch.library.Library("pyro_em", "FRAGMENT")
_library.define(
    "rotate(Tensor matrix, Tensor columns, Tensor order, Tensor targets, int size, int width) -> (Tensor, Tensor)"
)
_library.define("substitute(Tensor band, Tensor right, bool transposed) -> Tensor")
_library.impl("rotate", _on_tensors(_rotate), "CPU")
_library.impl("substitute", _on_tensors(_substitute), "CPU")
_operators = torch.ops.pyro_em


def covariances(band: Tensor) -> Tensor:
    """The covariance of entries i and i − j, at [i, j]."""
    return _on_tensors(_covariances)(band)


class _Correction(torch.autograd.Function):
    """Zero, with the gradient of (RᵀR)⁻¹ times a slope that is zero at the solution."""

    @staticmethod
    def forward(ctx: Any, slope: Tensor, band: Tensor) -> Tensor:
        ctx.band = band
        return torch.zeros_like(slope)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _operators.substitute(ctx.band, _operators.substitute(ctx.band, gradient, True), False), None


class Solution(NamedTuple):
    """The Gaussian, and some draws along dimension 0. Each entry's `log_q` is given the entries before it."""

    mean: Tensor
    band: Tensor
    draws: Tensor
    log_q: Tensor


class Pattern:
    """The columns of each line of R, of shape (lines, places). A column may repeat, with 0 in R."""

    def __init__(self, columns: Tensor, size: int) -> None:
        first, last = columns.aminmax(dim=1)
        self.columns, self.size, self.width = columns, size, int((last - first).max()) + 1
        self.order = last.argsort(descending=True, stable=True)

    def solve(self, matrix: Tensor, target: Tensor, noise: Tensor) -> Solution:
        """A draw is the least-squares solution for the target plus a column of standard `noise`.

        Gradients reach `log_q` through the draws alone, so they have no noise once q is the posterior.
        """
        targets, held = torch.cat([target[:, None], target[:, None] + noise], 1), matrix.detach()
        band, rotated = _operators.rotate(held, self.columns, self.order, targets.detach(), self.size, self.width)
        points = _operators.substitute(band, rotated, False)
        log_q = band[:, :1].log() - ((rotated[:, 1:] - rotated[:, :1]).square() + math.log(2 * math.pi)) / 2
        if matrix.requires_grad or targets.requires_grad:
            misses = targets - (matrix[..., None] * points[self.columns]).sum(1)
            correction = _Correction.apply(self._transposed(matrix, misses), band)
            points, log_q = points + correction, log_q - self._transposed(held, noise) * correction[:, 1:]
        return Solution(points[:, 0], band, points[:, 1:].T, log_q.T)

    def _transposed(self, matrix: Tensor, right: Tensor) -> Tensor:
        products = (matrix[..., None] * right[:, None]).flatten(0, 1)
        return products.new_zeros(self.size, right.shape[1]).index_add(0, self.columns.flatten(), products)
