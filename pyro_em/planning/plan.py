"""A model, compiled: the E-step and the M-step as functions of a flat state θ of shape (starts, size)."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import Form, Quadratic, Statistics, Tables
from ..posteriors import Cells, Engine, Factor, Forms, Posterior, gather
from ..program import Plate, Program, Role, Site, Unit
from .closed import ClosedBlock
from .numeric import NEAR_FLOOR, NumericBlock
from .sources import Params


@dataclass(frozen=True)
class Part:
    """One independent set of rows, and its engine."""

    engine: Engine
    latents: Sequence[Site]
    unit: Unit
    scale: Tensor | float  # of each row's log-likelihood, as the model asks
    weights: Tensor | None  # the scale times the user's weights

    @property
    def plate(self) -> Plate | None:
        return self.unit.plate


def _is_one(scale: Tensor | float) -> bool:
    return not isinstance(scale, Tensor) and scale == 1


class Expectation(NamedTuple):
    """An E-step's results, for each start."""

    objective: Tensor
    log_likelihood: Tensor
    statistics: dict[Cells, Statistics]
    rounding: float
    sharpness: Tensor  # (starts, anything that can collapse): 1 at the floor


@dataclass(eq=False)
class Plan:
    """θ is the tables of the closed blocks, then the unconstrained parameters of the numeric one."""

    program: Program
    view: Program  # with its chains rolled up: the parts' units are its own
    parts: Sequence[Part]
    blocks: Sequence[ClosedBlock]
    numeric: NumericBlock
    closed_priors: Callable[[Params], Tensor] | None
    reasons: Mapping[str, str]  # for each numeric parameter, why it has no closed form

    @cached_property
    def _sizes(self) -> list[int]:
        return [*(size for block in self.blocks for size in block.sizes), self.numeric.packing.size]

    @property
    def size(self) -> int:
        """The length of θ."""
        return sum(self._sizes)

    @cached_property
    def all_in_kernel(self) -> bool:
        """Whether torch has nothing of the data's size to do in a step."""
        return all(part.engine.all_in_kernel for part in self.parts)

    def stepping(self) -> AbstractContextManager:
        """A context for steps. If they take no gradient, it spares small operations a sixth of their time."""
        return torch.no_grad() if self.numeric.sources or self.numeric.packing.size else torch.inference_mode()

    @property
    def approximation(self) -> str:
        """Words for whatever is not exact."""
        return ""

    def accurate_at(self, params: Mapping[str, Tensor]) -> "Plan":
        """A plan whose answers hold at these values: this one, unless it rests on a grid."""
        return self

    @cached_property
    def has_integrals(self) -> bool:
        """Whether a continuous latent is integrated out."""
        return any(site.role is Role.INTEGRATED or site.grid for site in self.view.latents)

    @property
    def has_chains(self) -> bool:
        return any(part.unit.timeline for part in self.parts)

    def split(self, theta: Tensor) -> tuple[list[dict[str, Tensor]], Tensor]:
        """The tables of each closed block, and the numeric block's vector."""
        pieces = iter(theta.split_with_sizes(self._sizes, 1))
        return [block.tables([next(pieces) for _ in block.sizes]) for block in self.blocks], next(pieces)

    @staticmethod
    def _join(tables: Sequence[Tables], free: Tensor) -> Tensor:
        return torch.cat([*(table.flatten(1) for some in tables for table in some.values()), free], 1)

    def batched(self, params: Mapping[str, Tensor] | None = None) -> tuple[dict[str, Tensor], int]:
        """The free parameters, by default at their initial values, with a first dimension of starts; and its size."""
        values = {name: (params or {}).get(name, item.value) for name, item in self.program.free.items()}
        values = {name: value.reshape(-1, *self.program.free[name].value.shape) for name, value in values.items()}
        starts = max(map(len, values.values()), default=1)
        return {name: value.expand(starts, *value.shape[1:]) for name, value in values.items()}, starts

    def _tables_at(self, params: Params, starts: int) -> list[dict[str, Tensor]]:
        return [{name: link.table(params, starts) for name, link in block.links.items()} for block in self.blocks]

    def encode(self, params: Mapping[str, Tensor] | None = None) -> Tensor:
        """θ for constrained values, which may have a first dimension of starts."""
        values, starts = self.batched(params)
        return self._join(self._tables_at(values, starts), self.numeric.packing.pack(values, starts))

    def decode(self, theta: Tensor, others: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Every parameter, with a first dimension of starts. Entries that no site uses come from `others`."""
        tables, free = self.split(theta)
        params = self.numeric.packing.unpack(free.clone()) if self.numeric.packing.shapes else {}
        links = [
            (link, some[name])
            for block, some in zip(self.blocks, tables, strict=True)
            for name, link in block.links.items()
        ]
        params |= {link.whole: link.parameter(table) for link, table in links if link.whole}
        for name, item in self.program.parameters.items():
            if name not in params:
                value = (others or {}).get(name, item.value).expand(len(theta), *item.value.shape)
                params[name] = value.clone(memory_format=torch.contiguous_format)
        for link, table in links:
            if link.runs and not link.whole:
                link.write(table, params)
        return {name: params[name] for name in self.program.parameters}

    def _closed_forms(self, tables: Sequence[Tables]) -> dict[Cells, Form]:
        return {block.cells: block.family.form(some) for block, some in zip(self.blocks, tables, strict=True)}

    def forms(self, theta: Tensor) -> dict[Cells, Form]:
        """The natural parameters of every set of cells."""
        if self.numeric.sources:
            return self.forms_and_sharpness(theta)[0]
        return self._closed_forms(self.split(theta)[0])

    def forms_and_sharpness(self, theta: Tensor) -> tuple[dict[Cells, Form], Tensor]:
        """Those, and how near each thing that can collapse is to its floor, where it is 1."""
        tables, free = self.split(theta)
        forms = self._closed_forms(tables)
        found = [block.sharpness(some, forms[block.cells]) for block, some in zip(self.blocks, tables, strict=True)]
        if self.numeric.sources:
            more, sharpness = self.numeric.forms(self.numeric.packing.unpack(free), len(theta))
            # A numerical fit nears its floor without reaching it.
            forms, found = forms | more, [*found, torch.where(sharpness > NEAR_FLOOR, sharpness.clamp(min=1), 0).T]
        return forms, torch.cat([theta[:, :0], *(part for part in found if part is not None)], 1)

    def prior_at(self, params: Params) -> Tensor | float:
        """The log prior of batched parameters."""
        return sum(prior(params) for prior in (self.closed_priors, self.numeric.log_prior) if prior is not None)

    def expect(self, theta: Tensor) -> Expectation:
        """The E-step."""
        forms, sharpness = self.forms_and_sharpness(theta)
        log_likelihood, statistics, rounding = self.expect_under(forms, {})
        log_likelihood = log_likelihood.expand(len(theta))
        return Expectation(self.with_prior(theta, log_likelihood), log_likelihood, statistics, rounding, sharpness)

    def with_prior(self, theta: Tensor, log_likelihood: Tensor) -> Tensor:
        """The objective."""
        return log_likelihood + self.prior_at(self.decode(theta)) if self.program.priors else log_likelihood

    def expect_under(
        self, forms: Forms, potentials: Mapping[Site, Tensor]
    ) -> tuple[Tensor, dict[Cells, Statistics], float]:
        """The log-likelihood, statistics and rounding, with log-weights (starts, states, *plates) for some latents."""
        sums = [
            part.engine.expect(
                forms, [Factor((site,), site.plates, potentials[site]) for site in part.latents if site in potentials]
            )
            for part in self.parts
        ]
        total = sum((each.log_likelihood for each in sums[1:]), sums[0].log_likelihood)
        statistics = gather([piece for each in sums for piece in each.parts])
        return total, statistics, sum(each.rounding for each in sums)

    def cancellation(self, theta: Tensor) -> float:
        """The rounding of the log-likelihood where torch takes residuals of values many deviations from 0."""
        forms, total = self.forms(theta), 0.0
        for part in self.parts:
            weight = 1.0 if part.weights is None else float(part.weights.square().mean().sqrt())
            for term in part.engine.terms:
                if term.cells is not None and isinstance(form := forms[term.cells], Quadratic):
                    distance = (form.root.abs() @ term.magnitudes).nan_to_num().max().clamp(max=1e10)
                    total += 2e-16 * float(distance) * weight * math.sqrt(math.prod(term.shape) * term.cells.width)
        return total

    def maximise(
        self, theta: Tensor, statistics: Mapping[Cells, Statistics], thorough: bool, lanes: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | float]:
        """The M-step: the new θ, and the numeric block's gain. `lanes` names the starts from call to call."""
        tables, free = self.split(theta)
        blocks = zip(self.blocks, tables, strict=True)
        estimates = [block.estimate(statistics[block.cells], some) for block, some in blocks]
        free, gain = self.numeric.maximise(free, statistics, thorough, lanes) if free.shape[1] else (free, 0.0)
        return self._join(estimates, free), gain

    def closed_expected(self, theta: Tensor, statistics: Mapping[Cells, Statistics]) -> Tensor:
        """The closed blocks' part of the bound, up to a constant."""
        total = torch.zeros(len(theta), dtype=theta.dtype)
        for cells, form in self._closed_forms(self.split(theta)[0]).items():
            total = total + form.expected(statistics[cells])  # type: ignore[arg-type]
        return total if self.closed_priors is None else total + self.closed_priors(self.decode(theta))

    def expected(self, params: Params, statistics: Mapping[Cells, Statistics]) -> Tensor:
        """The bound up to a constant, differentiable in batched parameters.

        At the parameters that gave the statistics, its gradient is the objective's (Fisher's identity).
        """
        params, starts = self.batched(params)
        total = self.numeric.expected(params, statistics, starts)[0]
        for cells, form in self._closed_forms(self._tables_at(params, starts)).items():
            total = total + form.expected(statistics[cells])  # type: ignore[arg-type]
        return total if self.closed_priors is None else total + self.closed_priors(params)

    def chart(self, theta: Tensor, back: bool = False) -> Tensor:
        """θ in the coordinates used for extrapolation, or back from them."""
        tables, free = self.split(theta)
        for block, some in zip(self.blocks, tables, strict=True):
            for name, link in block.links.items():
                some[name] = (link.domain.unchart if back else link.domain.chart)(some[name])
                if back and link.tie.bounds is not None:
                    some[name] = some[name].clamp(*link.tie.bounds)
        return self._join(tables, free)

    @cached_property
    def _interior(self) -> tuple[Tensor, Tensor]:
        everything = -math.inf, math.inf
        ranges = [link.domain.interior or everything for block in self.blocks for link in block.links.values()]
        ends = torch.tensor([*ranges, everything], dtype=torch.float64).repeat_interleave(torch.tensor(self._sizes), 0)
        return ends[:, 0], ends[:, 1]

    def revived(self, theta: Tensor, after: Tensor) -> Tensor | None:
        """`after`, with each vanished probability that grew since `theta` made merely small; None if none did."""
        low, high = self._interior
        growing = ((after < low) & (after > theta + 1e-3)) | ((after > high) & (after < theta - 1e-3))
        return torch.where(growing, after.clamp(low, high), after) if growing.any() else None

    @cached_property
    def _closed_metric(self) -> Tensor:
        units = [
            torch.as_tensor(block.units.get(name, 1.0)).expand(link.shape).flatten()
            for block in self.blocks
            for name, link in block.links.items()
        ]
        return 1 / torch.cat([torch.empty(0, dtype=torch.float64), *units])

    def metric(self) -> Tensor:
        """Factors that make the chart's coordinates comparable, whatever the units of the data."""
        if not self.numeric.packing.size:
            return self._closed_metric
        lengths = self.numeric.newton.lengths
        numeric = torch.ones(self.numeric.packing.size) if lengths is None else 1 / (lengths * self.program.rows**0.5)
        return torch.cat([self._closed_metric, numeric.nan_to_num(0, 0, 0)])

    def pointwise(self, params: Mapping[str, Tensor]) -> Tensor:
        """The log-likelihood of each row, of shape (starts, rows), without the user's weights."""
        with torch.no_grad():
            theta = self.encode(params)
            forms = self.forms(theta)
            rows = [part.engine.pointwise(forms).expand(len(theta), -1) for part in self.parts]
            scaled = [
                some if _is_one(part.scale) else torch.where(torch.as_tensor(part.scale) == 0, 0, some * part.scale)
                for part, some in zip(self.parts, rows, strict=True)
            ]
            return scaled[0].contiguous() if len(scaled) == 1 else torch.cat([theta[:, :0], *scaled], 1)

    def one_step_ahead(self, params: Mapping[str, Tensor]) -> Tensor | None:
        """If the model is one series: the log-likelihood of each step given those before, of shape (starts, steps)."""
        if sum(part.unit.rows for part in self.parts) > 1 or (part := self.parts[0]).unit.timeline is None:
            return None
        with torch.no_grad():
            terms = part.engine.posterior(self.forms(self.encode(params))).one_step_ahead()  # type: ignore[attr-defined]
            return terms.reshape(*terms.shape[:2], -1).sum(2) * part.scale

    def log_prior(self, params: Mapping[str, Tensor]) -> float:
        """The objective less the log-likelihood."""
        with torch.no_grad():
            return float(self.prior_at(self.batched(params)[0]))

    def posterior(self, params: Mapping[str, Tensor]) -> Posterior:
        """The exact posterior of the discrete latents."""
        with torch.no_grad():
            return self.posterior_at(self.encode(params))

    def posterior_at(self, theta: Tensor) -> Posterior:
        """The same, at a θ of one start."""
        forms = self.forms(theta)
        return Posterior([part.engine.posterior(forms) for part in self.parts if part.latents])
