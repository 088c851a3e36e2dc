"""A Hessian from a few products, where parameters fall into blocks that meet only through some shared ones.

Each column of a wide table has parameters of its own, as each item of a test has. One product then gives a line of
every block at once. The blocks are guessed from the shapes, and each Hessian is checked by one more.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .gradient_steps import Objective, gradient_of, hessian_times
from .packing import Packing

MOST_PRODUCTS = 150  # beyond this a Hessian costs more than it saves
_FEW, _MOST_COORDINATES = 64, 1200  # of a matrix that is inverted whole, and of one that is held whole


class Blocks(NamedTuple):
    """For each coordinate, its block, which is -1 if it is shared, and the product that gives its line."""

    block: Tensor
    product: Tensor
    products: int


def _along(shapes: Sequence[Sequence[int]], length: int, last: bool) -> Blocks:
    """A block for each place along the first or last axis of this length."""
    blocks, products, count = [], [], 0
    for shape in shapes:
        axes = [axis for axis, size in enumerate(shape) if size == length]
        lines = [length if axes and axis == axes[-last] else 1 for axis in range(len(shape))]
        rest = [size // line for size, line in zip(shape, lines, strict=True)]
        blocks.append((torch.arange(length).view(lines) if axes else torch.tensor(-1)).expand(shape).flatten())
        products.append(torch.arange(count, count := count + math.prod(rest)).view(rest).expand(shape).flatten())
    return Blocks(torch.cat(blocks), torch.cat(products), count)


class Curvature:
    """The guesses that have held so far, the cheapest first."""

    def __init__(self, packing: Packing) -> None:
        self.size, self._shapes = packing.size, list(packing.shapes.values())

    @cached_property
    def _guesses(self) -> list[Blocks]:
        shapes = self._shapes
        lengths = sorted({size for shape in shapes for size in shape if size > 1})
        ends = (False, True) if any(len(set(shape)) < len(shape) for shape in shapes) else (False,)
        guesses = [_along(shapes, n, last) for n in lengths for last in ends if self.size <= _MOST_COORDINATES]
        worthwhile = (guess for guess in guesses if guess.products < min(self.size - 2, MOST_PRODUCTS))
        return sorted(worthwhile, key=lambda guess: guess.products)

    @property
    def affordable(self) -> bool:
        return self.size <= MOST_PRODUCTS or bool(self._guesses)

    def derivatives(self, objective: Objective, free: Tensor, second: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The value, the gradient and, if it is asked for and affordable, minus the Hessian."""
        with torch.enable_grad():
            free = free.detach().requires_grad_()
            value = objective(free)
            gradient = gradient_of(value, free, create_graph=second and self.affordable)
            hessian = (
                self._hessian(lambda direction: hessian_times(objective, free, gradient, direction.expand_as(free)))
                if second
                else None
            )
        return value.detach(), gradient.detach(), None if hessian is None else -hessian

    def _hessian(self, times: Callable[[Tensor], Tensor]) -> Tensor | None:
        while self._guesses:
            block, product, count = self._guesses[0]
            lines = torch.stack([times((product == number).double()) for number in range(count)], 1)[:, product]
            known = (block[:, None] == block) | (block[:, None] < 0)
            hessian = torch.where(known, lines, lines.mT * known.T)
            if _predicts(hessian, times):
                return hessian
            self._guesses.pop(0)
        if not self.affordable:
            return None
        return torch.stack([times(axis) for axis in torch.eye(self.size, dtype=torch.float64)], 1)

    def inverse(self, matrix: Tensor) -> Tensor:
        """A positive stand-in for the inverse, whatever the units of the coordinates. Flat directions get no step."""
        diagonal = matrix.diagonal(0, -2, -1).abs()
        scale = torch.where(diagonal > 1e-200, diagonal.rsqrt(), 0)
        matrix = (matrix * scale[:, None] * scale[..., None]).nan_to_num(0, 0, 0)
        in_blocks = self.size > _FEW and self._guesses
        inverse = _by_blocks(matrix, self._guesses[0].block) if in_blocks else _positive_inverse(matrix)
        return inverse * scale[:, None] * scale[..., None]


def _positive_inverse(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * torch.where(values.abs() > 1e-13, 1 / values.abs(), 0)[..., None, :] @ vectors.mT


def _by_blocks(matrix: Tensor, block: Tensor) -> Tensor:
    """Each block on its own, and then the shared coordinates by their Schur complement."""
    shared = (block < 0).nonzero()[:, 0]
    own = block.argsort(stable=True)[len(shared) :].view(int(block.max()) + 1, -1, 1)
    inverse = torch.zeros_like(matrix)
    inverse[:, own, own.mT] = _positive_inverse(matrix[:, own, own.mT])
    along = torch.eye(len(block), dtype=matrix.dtype)[:, shared] - inverse @ matrix[..., shared]
    return inverse + along @ _positive_inverse(matrix[:, shared] @ along) @ along.mT


def _predicts(hessian: Tensor, times: Callable[[Tensor], Tensor]) -> bool:
    """Whether it gives the product with a random direction, in units that make its diagonal 1."""
    diagonal = hessian.diagonal(0, -2, -1).abs()
    units = torch.where(diagonal > 1e-200, diagonal.rsqrt(), 1)
    direction = units * torch.randn(units.shape[1], dtype=units.dtype, generator=torch.Generator().manual_seed(0))
    errors = (times(direction) - (hessian @ direction[..., None])[..., 0]) * units
    return bool(errors.abs().nan_to_num(1).amax(1).median() < 1e-3)  # a wild start may overflow
