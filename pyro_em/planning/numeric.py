"""The parameters that have no closed form, fitted together in unconstrained space."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from ..families import Form, Statistics
from ..posteriors import Cells
from ..program import Parameter
from ..program.sites import base_constraint
from .curvature import Curvature
from .newton import Newton
from .packing import Packing
from .sources import Params, Source

NEAR_FLOOR = 0.1  # of a source's sharpness


class NumericBlock:
    """Sources of forms, the parameters that they need, and the priors on those."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        sources: Sequence[Source],
        log_prior: Callable[[Params], Tensor] | None,
    ) -> None:
        self.packing, self.sources, self.log_prior = Packing(parameters), sources, log_prior
        unitless = [
            item.constraint.event_dim < 2 and base_constraint(item.constraint) is not constraints.real
            for item in parameters.values()
        ]
        sizes = torch.tensor(self.packing.sizes, dtype=torch.long)
        self.newton = Newton(torch.tensor(unitless, dtype=torch.bool).repeat_interleave(sizes), Curvature(self.packing))

    def forms(self, params: Params, starts: int) -> tuple[dict[Cells, Form], Tensor]:
        """The forms, and for each source how near each start is to a collapse: shape (1 + sources, starts)."""
        forms: dict[Cells, Form] = {}
        sharpness = torch.zeros(1 + len(self.sources), starts, dtype=torch.float64)
        for position, source in enumerate(self.sources, 1):
            found, sharp = source.forms(params)
            for cells, form in found.items():
                whole = all(len(part) == starts for part in form)
                forms[cells] = form if whole else type(form)(*(part.expand(starts, *part.shape[1:]) for part in form))
            if sharp is not None:
                sharpness[position] = sharp
        return forms, sharpness

    def expected(self, params: Params, statistics: Mapping[Cells, Statistics], starts: int) -> tuple[Tensor, Tensor]:
        """The expected log-density plus the log prior, and the nearness to a collapse."""
        forms, sharpness = self.forms(params, starts)
        total = torch.zeros(starts, dtype=torch.float64)
        for cells, form in forms.items():
            total = total + form.expected(statistics[cells])  # type: ignore[arg-type]
        return total if self.log_prior is None else total + self.log_prior(params), sharpness.amax(0)

    def maximise(
        self, free: Tensor, statistics: Mapping[Cells, Statistics], thorough: bool, lanes: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The M-step, and its gain."""
        return self.newton.maximise(self.objective(statistics), free, thorough, lanes)

    def objective(
        self, statistics: Mapping[Cells, Statistics], limit: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """What the M-step climbs. No point may be sharper than `limit`: by default the floor, or the first point."""

        def objective(point: Tensor) -> Tensor:
            nonlocal limit
            try:
                value, sharpness = self.expected(self.packing.unpack(point), statistics, len(point))
            except torch.linalg.LinAlgError:  # a trial point at which the model's own Cholesky fails
                return point.new_full(point.shape[:1], -math.inf)
            limit = sharpness.clamp(min=1) if limit is None else limit
            return value.masked_fill(sharpness > limit, -math.inf)

        return objective
