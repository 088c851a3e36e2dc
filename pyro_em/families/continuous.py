"""Continuous families other than the Gaussians. All but the Exponential are maximised numerically from statistics."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from .base import POSITIVE, REAL, VECTOR, Argument, Domain, Family, Layout, Tables
from .discrete import Poisson
from .forms import Form, Linear, Totals

# Beyond this concentration the log-density is lost in the rounding of its lgamma terms.
_SHARPEST = 1e8


def _positive(x: Tensor) -> Tensor:
    """NaN where an unconstrained parameter has left the domain, so that the step which took it there is refused."""
    return x.masked_fill(x < 0, math.nan)


class Exponential(Poisson):
    """One event after an exposure x: the Poisson's statistics, the other way round."""

    types = ("Exponential",)
    domains: ClassVar[dict[str, Domain]] = {"rate": POSITIVE}
    has_floor = True

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([value, torch.ones_like(value)], -1)

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        return None

    def estimate(self, statistics: Totals, tables: Tables, layout: Layout) -> Tables:
        assert layout.floor is not None
        tie = layout.ties["rate"]
        events, exposure = tie.sums(statistics.total[..., 1], statistics.total[..., 0])
        return {"rate": tie.settle((events / exposure).clamp(max=1 / layout.floor[..., 0]), events, tables["rate"])}

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        return None if floor is None else tables["rate"] * floor[..., 0]


class Gamma(Family):
    types = ("Gamma",)
    domains: ClassVar[dict[str, Domain]] = {"concentration": POSITIVE, "rate": POSITIVE}
    closed = False

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([value, value.log(), torch.ones_like(value)], -1)

    def form(self, tables: Tables) -> Linear:
        shape, rate = torch.broadcast_tensors(tables["concentration"], tables["rate"])
        return Linear(torch.stack([-rate, shape - 1, shape * rate.log() - _positive(shape).lgamma()], -1))

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        return tables["concentration"] / _SHARPEST


class Dirichlet(Family):
    types: ClassVar[tuple[str, ...]] = ("Dirichlet",)
    domains: ClassVar[dict[str, Domain]] = {"concentration": VECTOR}
    closed = False

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.nn.functional.pad(value.log(), (0, 1), value=1.0)

    def form(self, tables: Tables) -> Linear:
        alpha = tables["concentration"]
        constant = alpha.sum(-1, keepdim=True).lgamma() - _positive(alpha).lgamma().sum(-1, keepdim=True)
        return Linear(torch.cat([alpha - 1, constant], -1))

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        return tables["concentration"].sum(-1) / _SHARPEST


class Beta(Dirichlet):
    types = ("Beta",)

    def read(self, distribution: Any) -> dict[str, Argument]:
        return super().read(distribution._dirichlet)

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return super().columns(torch.stack([value, 1 - value], -1))


class VonMises(Family):
    types = ("VonMises",)
    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "concentration": POSITIVE}
    closed = False

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        return torch.stack([value.cos(), value.sin(), torch.ones_like(value)], -1)

    def form(self, tables: Tables) -> Linear:
        loc, kappa = torch.broadcast_tensors(tables["loc"], tables["concentration"])
        constant = -(2 * math.pi * torch.special.i0e(kappa)).log() - _positive(kappa)
        return Linear(torch.stack([kappa * loc.cos(), kappa * loc.sin(), constant], -1))

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        return tables["concentration"] / _SHARPEST
