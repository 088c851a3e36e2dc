"""The expected log-density of terms that differ by row, summed over pieces, as a twice differentiable function.

Autograd cannot keep a graph over all the data. So a value with its gradient is one pass, and curvature is another.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ranks import Ranks
from .curvature import MOST_PRODUCTS, Curvature
from .gradient_steps import Objective, gradient_of, hessian_times, value_and_gradient, with_derivatives
from .pieces import Piece

Measure = Callable[[Objective, slice], Tensor]  # of one piece's function, for some starts: (starts, numbers)


@dataclass(frozen=True)
class Passes:
    """Under the posterior at `theta`, which has one start or one for each point."""

    pieces: Callable[[], Iterable[Piece]]
    theta: Tensor
    ranks: Ranks
    factor: float
    curvature: Curvature  # of the pieces. Each rank has its own, so the M-step must not share it

    def value(self, free: Tensor, climbing: bool) -> Tensor:
        """While `climbing`, a point beyond the floor is at minus infinity, and a Hessian is taken in one pass."""
        if torch.is_grad_enabled() and free.requires_grad:
            return self._differentiable(free, climbing)
        return self.summed(lambda function, some: function(free[some])[:, None], (len(free), 1), climbing)[:, 0]

    def summed(self, measure: Measure, shape: tuple[int, int], climbing: bool) -> Tensor:
        """One pass."""

        def work() -> Tensor:
            total = torch.zeros(shape, dtype=torch.float64)
            for piece in self.pieces():
                for some in piece.blocks(shape[0]):
                    total[some] += measure(
                        piece.expected(self.theta[some if len(self.theta) > 1 else ...], climbing), some
                    )
                del piece
            return total.flatten()

        return self.ranks.total(work, shape[0] * shape[1]).view(shape) * self.factor

    def _differentiable(self, leaf: Tensor, climbing: bool) -> Tensor:
        free, (starts, size) = leaf.detach(), leaf.shape

        def first(function: Objective, some: slice) -> Tensor:
            value, gradient = value_and_gradient(function, free[some])
            return torch.cat([value[:, None], gradient], 1)

        def second(function: Objective, some: slice) -> Tensor:
            return -self.curvature.derivatives(function, free[some], second=True)[2].flatten(1)  # type: ignore[union-attr]

        @functools.cache
        def hessian() -> Tensor:
            return self.summed(second, (starts, size * size), climbing).view(starts, size, size)

        def times(direction: Tensor) -> Tensor:
            def product(function: Objective, some: slice) -> Tensor:
                with torch.enable_grad():
                    point = free[some].clone().requires_grad_()
                    gradient = gradient_of(function(point), point, create_graph=True)
                    return hessian_times(function, point, gradient, direction[some])

            if climbing and size <= MOST_PRODUCTS:
                return (direction[:, None] @ hessian())[:, 0]
            return self.summed(product, (starts, size), climbing)

        with torch.no_grad():
            both = self.summed(first, (starts, 1 + size), climbing)
        return with_derivatives(leaf, both[:, 0], lambda: both[:, 1:], times)
