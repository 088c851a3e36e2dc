"""The objective as a function of unconstrained coordinates, evaluated at many points at once."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ...em.direct import Direct
from ...planning import Packing, Plan
from ...planning.cost import seconds_a_pass
from ...planning.gradient_steps import gradient_of, hessian_times
from ...program.sites import base_constraint
from ..weighting import is_lone_series, step_terms

_BLOCK_SECONDS = 0.02  # cost and memory grow together, so this bounds both
_NOTHING, _NOTHING_A_ROW = 0.01, 3e-5  # nats
_LIFTS = torch.arange(50, dtype=torch.float64) / 2  # of a logarithm
LOWEST_LOG = -150.0  # as good as zero, yet second derivatives do not overflow


def block_size(plan: Plan) -> int:
    """How many values of the parameters to evaluate together."""
    return max(1, min(int(_BLOCK_SECONDS / seconds_a_pass(plan)), 4096))


def over_draws(plan: Plan, function: Callable[[dict[str, Tensor]], Tensor], params: Mapping[str, Tensor]) -> Tensor:
    """Apply a function of batched parameters block by block."""
    blocks = zip(*(value.split(block_size(plan)) for value in params.values()), strict=True)
    return torch.cat([function(dict(zip(params, block, strict=True))) for block in blocks])


def objective_at(plan: Plan, params: Mapping[str, Tensor]) -> Tensor:
    """The log-likelihood plus the log prior, for each draw."""
    with torch.no_grad():
        return over_draws(plan, lambda block: plan.expect(plan.encode(block)).objective, params)


class Surface:
    """Points have shape (count, coordinates). Q is the complete-data objective under the E-step at `centre`."""

    def __init__(self, plan: Plan, params: Mapping[str, Tensor]) -> None:
        self.plan, self.packing, self._size = plan, Packing(plan.program.free), block_size(plan)
        self.params = {name: params[name] for name in plan.program.free}
        logarithmic = {
            name: torch.tensor(base_constraint(item.constraint) is not constraints.real and not self.is_matrix(name))
            for name, item in plan.program.free.items()
        }
        centre = self.packing.pack(plan.batched(params)[0], 1)[0]
        self.centre = torch.where(self.by_coordinate(logarithmic), centre.clamp(min=LOWEST_LOG), centre)
        self.vanished = torch.zeros_like(centre, dtype=torch.bool)
        if plan.has_integrals:
            self._lift_vanished()
        self._statistics = self._statistics_at(self.centre[None])

    def _lift_vanished(self) -> None:
        """Flag each spread that could as well be 0, and widen it as far as costs next to nothing.

        Q does not show that boundary. And beside it, Q is so sharp that other parameters would seem unidentified.
        """
        direct = Direct(self.plan, self.plan.encode(self.params)[0])
        places, start = direct.stuck(), direct.values(direct.free)[0]
        allowed = max(_NOTHING, _NOTHING_A_ROW * self.plan.view.rows)
        for place in places[direct.probed(places)[:, :2].amax(1) > -_NOTHING / 10] if len(places) else ():
            points = direct.free.repeat(len(_LIFTS), 1).index_add_(1, place[None], _LIFTS[:, None])
            losses = start - torch.cat([direct.values(block)[0] for block in points.split(self._size)])
            if (losses > 50 * allowed).any():
                self.vanished[place] = True
                self.centre[place] += _LIFTS[: int((losses > allowed).long().argmax())][-1:].sum()

    def is_matrix(self, name: str) -> bool:
        """Whether a parameter's constraint is on whole matrices."""
        return base_constraint(self.plan.program.free[name].constraint).event_dim == 2

    def by_coordinate(self, values: Mapping[str, Tensor]) -> Tensor:
        """Flags for each parameter, as one vector."""
        return torch.cat([values[name].expand(shape).flatten() for name, shape in self.packing.shapes.items()])

    def by_name(self, entries: Tensor) -> dict[str, Tensor]:
        """One vector with an item for each constrained entry, in the parameters' shapes."""
        parts = entries.split([value.numel() for value in self.params.values()])
        return {name: part.view(value.shape) for (name, value), part in zip(self.params.items(), parts, strict=True)}

    def entries(self, points: Tensor) -> Tensor:
        """The constrained entries, side by side."""
        return torch.cat([value.reshape(len(points), -1) for value in self.packing.unpack(points).values()], 1)

    def slopes(self, directions: Tensor) -> Tensor:
        """The derivative of each constrained entry along each direction, at the centre."""
        if not len(directions):
            return self.entries(self.centre[None])[:0]
        points = self.centre.expand(directions.shape).clone()
        return torch.autograd.functional.jvp(self.entries, points, directions)[1].nan_to_num(0, 0, 0)

    def _statistics_at(self, points: Tensor) -> Any:
        with torch.no_grad():
            return self.plan.expect(self.plan.encode(self.packing.unpack(points))).statistics

    def _expected(self, points: Tensor, statistics: Any) -> Tensor:
        return self.plan.expected(self.packing.unpack(points), statistics)

    def complete(self, points: Tensor) -> Tensor:
        """Q at each point."""
        with torch.no_grad():
            return torch.cat([self._expected(block, self._statistics) for block in points.split(self._size)])

    def complete_information(self, point: Tensor) -> Tensor:
        """Minus the Hessian of Q."""
        lines, expected = [], partial(self._expected, statistics=self._statistics)
        for axes in torch.eye(len(point), dtype=point.dtype).split(self._size):
            points = point.expand(axes.shape).clone().requires_grad_()
            gradient = gradient_of(expected(points), points, create_graph=True)
            lines.append(-hessian_times(expected, points, gradient, axes))
        return (torch.cat(lines) + torch.cat(lines).T) / 2

    @cached_property
    def _nothing_missing(self) -> bool:
        """Whether every E-step gives the same statistics, so that one pass over the data serves all points."""
        if self.plan.program.summed or self.plan.program.has_integrals:
            return False
        elsewhere = self._statistics_at(self.centre[None] + 0.1)  # a family may hide a latent of its own
        with torch.no_grad():
            return torch.equal(self._expected(self.centre[None], elsewhere), self.complete(self.centre[None]))

    def gradient(self, points: Tensor) -> Tensor:
        """The objective's gradient: by Fisher's identity, that of Q under each point's own E-step."""
        found = []
        for block in points.split(self._size):
            statistics = self._statistics if self._nothing_missing else self._statistics_at(block)
            block = block.clone().requires_grad_()
            found.append(gradient_of(self._expected(block, statistics), block))
        return torch.cat(found)

    def pointwise(self, points: Tensor) -> Tensor:
        """The log-likelihood of each row, or of each step of a lone series."""
        plan, params = self.plan, self.packing.unpack(points)
        if not is_lone_series(plan):
            return over_draws(plan, plan.pointwise, params)
        terms, beside = over_draws(plan, partial(step_terms, plan), params), [not part.latents for part in plan.parts]
        return torch.cat([over_draws(plan, plan.pointwise, params)[:, beside], terms], 1) if any(beside) else terms
