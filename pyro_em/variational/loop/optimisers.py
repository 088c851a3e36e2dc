"""Two ways to step along a gradient: Adam with a rate for each entry, or an optimiser of Pyro's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyro
import torch
from numba import njit
from torch import Tensor

# The second moment forgets quickly, since a probability on its way to 0 has a gradient that falls exponentially.
FIRST_DECAY, SECOND_DECAY = 0.9, 0.99
_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "arcp", "afn", "nsz"})


class Optimiser(Protocol):
    leaves: Mapping[str, Tensor]

    def refresh(self) -> None:
        """Begin a round."""

    def step(self, gradients: Sequence[Tensor], rate: float, *rows: Tensor) -> str | None:
        """Move the leaves uphill. Returns the name of one whose gradient was not finite, and so was not followed.

        A gradient that is shorter than its leaf has the lines for `rows`.
        """


class Adam:
    """Adam on `leaves`. At the start of each round it forgets its moments, and asks `rates` for each entry's rate."""

    def __init__(self, leaves: Mapping[str, Tensor], rates: Callable[[], Mapping[str, Tensor]]) -> None:
        self.leaves, self._rates = leaves, rates
        self._arrays: list[tuple[np.ndarray, ...]] = []
        self._count = 0

    def refresh(self) -> None:
        rates, self._arrays, self._count = self._rates(), [], 0
        for name, leaf in self.leaves.items():
            values = leaf.detach().view(-1).numpy()
            rate = rates[name].to(leaf.dtype).expand(leaf.shape).contiguous().view(-1).numpy()
            self._arrays.append((values, np.zeros_like(values), np.zeros_like(values), rate))

    def step(self, gradients: Sequence[Tensor], rate: float, *rows: Tensor) -> str | None:
        self._count += 1
        # The first steps of a round move every entry by its full rate at once, so they are eased in.
        size = (
            rate
            * min(1.0, self._count / 10)
            * math.sqrt(1 - SECOND_DECAY**self._count)
            / (1 - FIRST_DECAY**self._count)
        )
        spoiled = None
        for name, gradient, arrays in zip(self.leaves, gradients, self._arrays, strict=True):
            slopes = gradient.numpy()
            if slopes.size < arrays[0].size:
                spoiled = name if _update_lines(slopes, rows[0].numpy(), arrays, size) else spoiled
            elif _update(slopes.ravel(), *arrays, size):
                spoiled = name
        return spoiled


@_kernel
def _update(
    gradient: np.ndarray, values: np.ndarray, first: np.ndarray, second: np.ndarray, rates: np.ndarray, size: float
) -> bool:
    """One pass. An entry with no gradient, such as a row outside the batch, stays as it is.

    No variable is wider than the values, and no load is under a condition: either would halve the vectors' speed.
    """
    kind = values.dtype.type
    step, tiny, most, spoiled = kind(size), kind(1e-15), kind(1e18 if values.itemsize == 4 else 1e150), False
    for index in range(len(values)):
        slope, old_mean, old_square = gradient[index], first[index], second[index]
        finite = abs(slope) < kind(np.inf)
        spoiled |= not finite
        moves = finite & (slope != kind(0))
        slope = min(max(slope, -most), most)
        mean = old_mean + kind(1 - FIRST_DECAY) * (slope - old_mean)
        square = old_square + kind(1 - SECOND_DECAY) * (slope * slope - old_square)
        change = step * rates[index] * mean / (np.sqrt(square) + tiny)
        first[index] = mean if moves else old_mean
        second[index] = square if moves else old_square
        values[index] += change if moves else kind(0)
    return spoiled


@_kernel
def _update_lines(gradient: np.ndarray, rows: np.ndarray, arrays: tuple, size: float) -> bool:
    (values, first, second, rates), width, spoiled = arrays, gradient.shape[1], False
    for line, row in enumerate(rows):
        own = slice(row * width, (row + 1) * width)
        spoiled |= _update(gradient[line], values[own], first[own], second[own], rates[own], size)
    return spoiled


class PyroOptimiser:
    """A `pyro.optim` object, on its own schedule. It sees the gradient of the loss on the whole data, as under SVI."""

    def __init__(self, leaves: Mapping[str, Tensor], optim: Any) -> None:
        if not isinstance(optim, pyro.optim.PyroOptim):
            raise TypeError(f"optim={optim!r} is not one of Pyro's optimisers, such as pyro.optim.Adam({{'lr': 1e-3}})")
        self.leaves, self._optim, self._named = leaves, optim, False

    def refresh(self) -> None:
        pass

    def step(self, gradients: Sequence[Tensor], rate: float, *rows: Tensor) -> str | None:
        for (name, leaf), gradient in zip(self.leaves.items(), gradients, strict=True):
            if not math.isfinite(gradient.sum()):
                return name
            leaf.grad = -gradient
        if self._named:
            self._optim(self.leaves.values())
        else:
            self._first_step()
        return None

    def _first_step(self) -> None:
        """Pyro asks the param store for each tensor's name, to look up its settings."""
        with pyro.get_param_store().scope(), torch.enable_grad():
            for name, leaf in self.leaves.items():
                pyro.get_param_store()[name] = leaf
            self._optim(self.leaves.values())
        self._named = True
