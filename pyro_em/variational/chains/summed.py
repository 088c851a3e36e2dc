"""SVI with the exact posterior as q, for discrete latents that are tied together and cannot be listed row by row."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import constraints

from ...planning import Plan, diagnosis, make_plan
from ...program import Program, Site
from ...program.hidden import hides_chain
from ..elbo.batches import Batch
from ..elbo.pair import Proposal, Way
from ..elbo.terms import Terms
from .whole import RowTerms, Simulator, WholePair


class SummedPair(WholePair):
    """The bound is the log-likelihood, and its gradient is that of the expected log joint (Fisher's identity)."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.program, Proposal())
        self.plan, units = plan, plan.view.units
        strands = [strand for unit in units if unit.timeline for strand in unit.timeline.strands]
        untimed = {strand.site for strand in strands if hides_chain(strand.members[0])}
        steps = sum(unit.timeline.steps * unit.timeline.width if unit.timeline else unit.rows for unit in units)
        self._simulator = Simulator(plan.view, [site for unit in units for site in unit.sites], steps, untimed)

    def on(self, program: Program) -> "SummedPair":
        return SummedPair(make_plan(program))

    def evaluate(self, values: Mapping[str, Tensor], batch: Batch | None = None, way: Way | None = None) -> Terms:
        params = self._with_zeros(values)
        with torch.no_grad():
            found = self.plan.expect(self.plan.encode(params))
        bound = found.log_likelihood[0]
        if any(value.requires_grad for value in params.values()) and torch.is_grad_enabled():
            expected = self.plan.expected(params, found.statistics)[0]
            bound = bound + (expected - expected.detach())
        penalty = {"prior": (found.objective - found.log_likelihood)[0]} if self.program.priors else {}
        return RowTerms(self.grid, data={self.layout.data[0].name: bound}, penalty=penalty)

    def simulated_score(self, values: Mapping[str, Tensor]) -> Tensor:
        view = self.plan.view
        return self._simulator({**values, **{site.name: _any_value(view, site) for site in view.latents}})

    def reported(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        return params | self._with_zeros(params)

    def collapsed(self, params: Mapping[str, Tensor]) -> list[str]:
        with torch.no_grad():
            return diagnosis.describe_collapsed(self.plan, self.plan.encode(params))

    def require_finite_start(self) -> None:
        """Raise, naming the site and the row, if the data are impossible at the initial values."""
        with torch.no_grad():
            if not self.plan.expect(theta := self.plan.encode()).objective.isfinite().all():
                diagnosis.raise_for_start(self.plan, theta)

    def _with_zeros(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The free parameters. A probability that starts at 0 forbids a move, as it does under EM."""
        params = {name: values[name] for name in self.program.free}
        for name, item in self.program.free.items():
            if item.constraint is constraints.simplex and not item.value.all():
                kept = torch.where(item.value > 0, params[name], 0.0)
                params[name] = kept / kept.sum(-1, keepdim=True)
        return params


def _any_value(program: Program, site: Site) -> Tensor:
    """A random state, the same at every place, which is all that the recorded graph takes."""
    shape = program.value(site.value).shape
    if not site.distribution.has_enumerate_support:
        return site.value[tuple(map(slice, shape))]
    return site.states.index_select(0, torch.randint(len(site.states), (1,))).reshape(shape)
