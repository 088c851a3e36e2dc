"""Maximise one smooth function for each start, never taking a step that loses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .curvature import MOST_PRODUCTS, Curvature
from .gradient_steps import Objective, by_signs, quasi_newton, units_of

_MOST_ITERATIONS = 60
_MOST_HALVINGS = 24
_LONGEST_LOG_STEP = 10.0


class Newton:
    """Newton's method with backtracking. It keeps its Hessian from call to call, for as long as that predicts well."""

    def __init__(self, logarithmic: Tensor, curvature: Curvature) -> None:
        self.curvature = curvature
        self.logarithmic = logarithmic  # the coordinates that have no units, where a long step is always rash
        self._inverses: dict[int, Tensor] = {}  # by lane
        self.lengths: Tensor | None = None  # of each coordinate: about the change that costs a nat

    def maximise(
        self, objective: Objective, free: Tensor, thorough: bool, lanes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The new point and the gain. Unless `thorough`, one step that goes as predicted is enough."""
        if not self.curvature.affordable:
            return quasi_newton(objective, free, 300 if thorough else 40)
        stale = thorough or not lanes or not self._inverses.keys() >= set(lanes)
        inverse = None if stale else torch.stack([self._inverses[lane] for lane in lanes])
        gained = torch.zeros(len(free), dtype=free.dtype)
        active = torch.ones(len(free), dtype=torch.bool)
        for _ in range(_MOST_ITERATIONS if thorough else 4):
            value, gradient, curvature = self.curvature.derivatives(objective, free, stale)
            if not self.curvature.affordable:
                free, gain = self.maximise(objective, free, thorough, lanes)
                return free, gained + gain
            if curvature is not None:
                inverse = self._damped_inverse(curvature, gradient, value)
                self._inverses |= zip(lanes, inverse, strict=False)
                self.lengths = curvature.diagonal(0, -2, -1).abs().median(0).values.rsqrt()
            assert inverse is not None
            step = (inverse @ gradient[..., None])[..., 0] * active[:, None]
            slope, rounding = (step * gradient).sum(1), 2e-15 * (value.abs() + 1)
            free, gain = _backtrack(objective, free, step, value, slope, rounding)
            gained += gain
            if curvature is not None and _is_stuck(curvature, gradient, slope * active, gain, value):
                free, gain = by_signs(objective, free, 300 if thorough else 60)
                self._inverses.clear()
                return free, gained + gain
            surprised = (2 * gain - slope).abs() > 0.2 * slope + 100 * rounding
            active = slope > 10 * rounding if thorough else surprised
            active &= (gain > 0) | (not stale)
            if not active.any():
                break
            stale = True
        return free, gained

    def _damped_inverse(self, curvature: Tensor, gradient: Tensor, value: Tensor) -> Tensor:
        # The second term stills a coordinate whose gradient and curvature are both mere rounding.
        damping = gradient.abs() / _LONGEST_LOG_STEP + 1e-12 * (value.abs()[:, None].nan_to_num(0, 0) + 1)
        damping = (damping * self.logarithmic).copysign(curvature.diagonal(0, -2, -1))
        return self.curvature.inverse(curvature + torch.diag_embed(damping))

    def approach(
        self, objective: Objective, free: Tensor, earlier: Tensor | None, share: float, length: float
    ) -> tuple[Tensor, Tensor]:
        """`length` of a Newton step on a minibatch's objective, and the running curvature, of which it has `share`.

        Many coordinates keep only a diagonal. One with a kink moves that far toward the minibatch's own maximum.
        """
        small = free.shape[1] <= MOST_PRODUCTS
        value, gradient, curvature = self.curvature.derivatives(objective, free, small)
        curvature = units_of(objective, free) ** -2 if curvature is None else curvature
        curvature = curvature if earlier is None else earlier.lerp(curvature, share)
        if small:
            step = length * (self._damped_inverse(curvature, gradient, value) @ gradient[..., None])[..., 0]
            if (straight := (curvature.diagonal(0, -2, -1) == 0) & (gradient != 0)).any():
                step = torch.where(straight, length * (by_signs(objective, free, 30)[0] - free), step)
        else:
            step = length * gradient / curvature
        return _backtrack(objective, free, step, value, (step * gradient).sum(1), 2e-15 * value.abs())[0], curvature


def _is_stuck(curvature: Tensor, gradient: Tensor, slope: Tensor, gain: Tensor, value: Tensor) -> bool:
    """Whether some start is on a straight slope or at a kink, as under a Laplace, where curvature is no guide."""
    straight = ((curvature.diagonal(0, -2, -1) == 0) & (gradient.abs() > 1e-10)).any(1)
    blocked = (slope > 1e-9 * (value.abs() + 1)) & (gain < 1e-5 * slope)
    return bool((value.isfinite() & (straight | blocked)).any())


def _backtrack(
    objective: Objective, free: Tensor, step: Tensor, value: Tensor, slope: Tensor, rounding: Tensor
) -> tuple[Tensor, Tensor]:
    """Shorten each step until it gains a fair part of what its slope promises."""
    gain = torch.zeros_like(value)
    waiting = value.isfinite() & (slope > 0)
    for length in (0.25**halving for halving in range(_MOST_HALVINGS)):
        if not waiting.any():
            break
        trial = torch.where(waiting[:, None], free + length * step, free)
        change = objective(trial) - value
        good = waiting & change.isfinite() & (change >= 0.1 * length * slope - rounding)
        free, gain = torch.where(good[:, None], trial, free), torch.where(good, change, gain)
        waiting &= ~good
    return free, gain
