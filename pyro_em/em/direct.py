"""Leaps on the marginal likelihood itself, where a continuous latent makes EM crawl.

As a variance nears 0, the data tell less and less about it beside what the E-step assumed. EM then all but stops, both
on its way to that boundary and on its way out of a start that was far too small.
"""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..planning import Expectation, Packing, Plan
from ..planning.gradient_steps import gradient_of, quasi_newton, with_derivatives
from ..program import inputs_of
from ..program.sites import base_constraint

_NUDGE, _STUCK = 0.1, 0.9  # of a logarithm; and how much of that an EM step leaves, if it is stuck
_ADRIFT = 1e-3  # the share of a nudge that an EM step takes back, below which the loop may not see the slope
_SHIFTS = -2.0, 1.0, 2.5, 5.0, 9.0, 14.0, 20.0
_SQUASHED = 4.0  # an unconstrained value at which something bounded has lost its slope
_ITERATIONS, _CRAWL = 300, 0.1  # a leap that gains fewer nats is a crawl, or four if it took them all
_MOST_PROBED = 64
_FURTHEST = 9.0  # that a logarithm falls in one leap


class Direct:
    """The objective around one θ, in the unconstrained coordinates of the parameters."""

    def __init__(self, plan: Plan, theta: Tensor) -> None:
        self.plan, self.packing = plan, Packing(plan.program.free)
        self.free = self.packing.pack(plan.decode(theta[None]), 1)
        self.crawled, self._passes, program = 0, 0, plan.program
        held = [value for site in program.sites for key, value in program.arguments(site).items() if "scale" in key]
        spreads = inputs_of(*held)
        flags, sizes, bounded = [], [], []
        for (name, shape), part in zip(
            self.packing.shapes.items(), self.free[0].split(self.packing.sizes), strict=True
        ):
            constraint = base_constraint(plan.program.free[name].constraint)
            is_matrix = constraint.event_dim == 2 and shape == plan.program.free[name].value.shape
            one_sided = hasattr(constraint, "lower_bound") and not hasattr(constraint, "upper_bound")
            unbounded_spread = constraint is constraints.real and name in spreads
            own = torch.eye(shape[-1], dtype=torch.bool) if is_matrix else torch.tensor(one_sided or unbounded_spread)
            flags.append(own.expand(shape).flatten())
            squashed = hasattr(constraint, "upper_bound") or (constraint.event_dim == 2 and not is_matrix)
            bounded.append(torch.full(part.shape, squashed))
            plain = part[~flags[-1]] if is_matrix or constraint is constraints.real else part[:0]
            sizes.append(torch.where(flags[-1], 1.0, float(plain.norm()) / max(len(plain), 1) ** 0.5 or 1.0))
        self.logarithmic, self.sizes, self.bounded = torch.cat(flags), torch.cat(sizes), torch.cat(bounded)

    def _theta(self, free: Tensor) -> Tensor:
        return self.plan.encode(self.packing.unpack(free))

    def values(self, free: Tensor) -> tuple[Tensor, Expectation]:
        """The objective, which is minus infinity below a floor; and the E-step."""
        self._passes += 1
        with torch.no_grad():
            found = self.plan.expect(self._theta(free))
        valid = found.objective.isfinite() & ~(found.sharpness > 1 + 1e-9).any(1)
        return torch.where(valid, found.objective, -torch.inf), found

    def gradient(self, free: Tensor, statistics: Any) -> Tensor:
        """By Fisher's identity."""
        with torch.enable_grad():
            free = free.detach().requires_grad_()
            return gradient_of(self.plan.expected(self.packing.unpack(free), statistics), free)

    def _after(self, start: Tensor, step: Tensor) -> Tensor:
        """The objective at `start` plus a step in units of `sizes`. Its second derivatives are differences."""
        free = start + step.detach() * self.sizes
        value, found = self.values(free)

        def times(direction: Tensor) -> Tensor:
            length = 1e-5 / direction.abs().max().clamp(min=1e-300)
            ends = free + torch.cat([direction, -direction]) * length * self.sizes
            return -(self.gradient(ends, self.values(ends)[1].statistics) * self.sizes).diff(dim=0) / (2 * length)

        value = value - found.rounding  # which grows as a variance vanishes, and must not pass for a gain
        return with_derivatives(step, value, lambda: self.gradient(free, found.statistics) * self.sizes, times)

    @cached_property
    def _left(self) -> Tensor:
        """The share that an EM step leaves of a nudge to the logarithms, and of one to the other coordinates."""
        nudges = torch.stack([_NUDGE * self.logarithmic, 1e-3 * self.sizes * ~self.logarithmic])
        theta = self._theta(torch.cat([self.free, self.free + nudges]))
        after = self.plan.maximise(theta, self.plan.expect(theta).statistics, thorough=False)[0]
        free = self.packing.pack(self.plan.decode(after), 3)
        return (free[1:] - free[0]) / nudges

    def _adrift(self) -> bool:
        """Whether the latents absorb a move of some other coordinate, as precise groups' effects do one of the mean."""
        return bool(((self._left[1] - 1).abs() < _ADRIFT).any())

    def stuck(self) -> Tensor:
        """The logarithms that an EM step does not bring back when they are moved."""
        if not self.logarithmic.any():
            return torch.arange(0)
        left = self._left[0]
        order = left.masked_fill(~self.logarithmic | ~(left > _STUCK), 0).sort(descending=True)
        return order.indices[order.values > 0][:_MOST_PROBED]

    def probed(self, places: Tensor) -> Tensor:
        """What each of `_SHIFTS` gains at each of these places."""
        moves = torch.eye(self.packing.size, dtype=torch.float64)[places, None] * torch.tensor(_SHIFTS)[:, None]
        found = torch.stack([self.values(self.free + some)[0] for some in moves])
        return found - self.values(self.free)[0]

    def leap(self, tol: float, always: bool) -> Tensor | None:
        """A θ that gains more than `tol`, or None. Unless `always`, one is sought only if something is stuck."""
        places, start = self.stuck(), self.free
        squashed = self.bounded & (self.free.abs() > _SQUASHED)
        if not len(places) and not always and not squashed.any() and not self._adrift():
            return None
        if len(places):
            gains, best = self.probed(places).max(1)
            shifts = torch.where(gains > tol / 10, torch.tensor(_SHIFTS)[best], 0)
            choices = torch.stack([shifts, shifts * (gains == gains.max())])
            choices = self.free + self.free.new_zeros(2, self.packing.size).index_copy(1, places, choices.double())
            start = choices[self.values(choices)[0].argmax(), None]
        start = torch.where(squashed, start.sign(), start)  # a correlation of 1 could not leave, even if it is wrong
        step = quasi_newton(partial(self._after, start), torch.zeros_like(start), _ITERATIONS, tol / 100)[0]
        free = start + torch.where(self.logarithmic, step.clamp(min=-_FURTHEST), step) * self.sizes
        gain = float(self.values(free)[0] - self.values(self.free)[0])
        self.crawled = (gain < _CRAWL) * (4 if self._passes > _ITERATIONS else int(always))
        return self._theta(free)[0] if gain > tol else None

    def at_boundary(self, tol: float) -> list[tuple[str, list[int]]]:
        """The parameter and the index of each spread that could as well be 0."""
        places = self.stuck()
        flags = torch.zeros(self.packing.size, dtype=torch.bool)
        if len(places):
            flags[places] = self.probed(places)[:, :2].amax(1) > -tol
        parts = zip(self.packing.shapes.items(), flags.split(self.packing.sizes), strict=True)
        return [(name, index) for (name, shape), own in parts for index in own.view(shape).nonzero().tolist()]
