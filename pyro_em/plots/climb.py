"""The climb: by step, and along one parameter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from ..analysis.uncertainty.surface import objective_at, over_draws
from ..planning import Plan
from ..program import isolated
from ..program.sites import base_constraint
from ..result import Fit
from .common import Axes, axes, exact_plan, literal

_POINTS = 801


def history(fit: Fit, *, skip: int = 0, ax: Axes | None = None) -> Axes:
    """The log-likelihood and its lower bound by step. `skip` leaves out first steps that would set the scale."""
    from matplotlib.ticker import MaxNLocator

    lines, ax = fit.history.iloc[skip:], axes(ax)
    curves = {"log_likelihood": "log-likelihood", "elbo": "lower bound (ELBO)"}
    if fit._estimate.program.priors:
        curves["objective"] = "objective, with the log prior"
    for colour, (column, label) in enumerate(curves.items()):
        if len(known := lines[column].dropna()):
            # A line would bridge the steps that have no value, and could put the bound above the likelihood.
            line = ("--" if column == "elbo" else "-") * (len(known) >= len(lines) - 1)
            marker = "o" * (len(known) <= 60 or not line)
            ax.plot(known.index, known, marker + line, color=f"C{colour}", markersize=3, label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="step", ylabel="nats")
    if ax.lines:
        ax.legend(loc="lower right")
    return ax


def lower_bound(
    fit: Fit,
    name: str,
    index: int | Sequence[int] | None = None,
    *,
    start: float | None = None,
    steps: int = 3,
    span: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """EM on one entry of a parameter, with the others held at the fit.

    Each E-step gives a bound that touches the likelihood, and each M-step moves to the top of that bound.

    Args:
        fit: A fit of a model that has an exact likelihood.
        name: The parameter.
        index: The entry; by default the first. The rest of a simplex keeps its proportions.
        start: The first value; by default near the lower end of `span`.
        steps: How many bounds to draw.
        span: The values to show; by default those within some tens of nats of the top.
        ax: The axes to draw on.
    """
    estimate = fit._whole("plots.lower_bound")
    with isolated(0), torch.no_grad():
        line = _Line(exact_plan(estimate, "lower_bound"), estimate.params, name, index)
        low, high = span or line.span(start)
        grid = torch.linspace(low, high, _POINTS)
        objective = line.objective(grid)
        value = low + 0.12 * (high - low) if start is None else start
        ax = axes(ax)
        label = "log-likelihood" + " + log prior" * bool(estimate.program.priors)
        ax.plot(grid, objective, color="black", linewidth=2, label=label)
        for step in range(steps):
            touch, bound = line.bound(value, grid)
            top = int(bound.nan_to_num(-math.inf).argmax())
            ax.plot(grid, bound, color=f"C{step}", linewidth=1.2, label=f"bound from E-step {step + 1}")
            ax.plot([value], [touch], "o", color=f"C{step}", zorder=3)
            ax.plot([grid[top]] * 2, [bound[top], objective[top]], ":", color=f"C{step}", marker="^", markevery=[0])
            value = float(grid[top])
    shown = objective[objective.isfinite()].numpy()
    margin = 0.06 * float(shown.max() - shown.min()) or 1.0
    ax.set(xlabel=literal(line.label), ylabel="nats", ylim=(shown.min() - margin, shown.max() + margin))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.legend(loc="best")
    return ax


class _Line:
    """The parameters as a function of one entry."""

    def __init__(self, plan: Plan, params: dict[str, Tensor], name: str, index: int | Sequence[int] | None) -> None:
        if name not in plan.program.free:
            raise ValueError(f"{name!r} is not a free parameter; the model has {list(plan.program.free)}")
        shape = params[name].shape
        self.at = (0,) * len(shape) if index is None else (index,) if isinstance(index, int) else tuple(index)
        if len(self.at) != len(shape) or not all(-n <= i < n for i, n in zip(self.at, shape, strict=True)):
            raise ValueError(f"index={index!r} is not one entry of {name!r}, which has shape {tuple(shape)}")
        self.plan, self.params, self.name = plan, params, name
        self.constraint = plan.program.free[name].constraint
        self.label = name + (str(list(self.at)) if self.at else "")

    def params_at(self, values: Tensor) -> dict[str, Tensor]:
        params = {name: value.expand(len(values), *value.shape) for name, value in self.params.items()}
        moved = params[self.name] = params[self.name].clone()
        kind = base_constraint(self.constraint)
        if kind is constraints.simplex:
            rest = moved.movedim(0, -1)[self.at[:-1]].T.clamp_(min=1e-300)
            rest[:, self.at[-1]] = 0
            rest *= (1 - values)[:, None] / rest.sum(1, keepdim=True)
        if kind is constraints.positive_definite:
            moved.mT.movedim(0, -1)[self.at] = values
        moved.movedim(0, -1)[self.at] = values
        return params

    def objective(self, values: Tensor) -> Tensor:
        """NaN outside the constraint."""
        valid = self.constraint.check(self.params_at(values)[self.name]).reshape(len(values), -1).all(1)
        found = torch.full_like(values, math.nan)
        if valid.any():
            found[valid] = objective_at(self.plan, self.params_at(values[valid]))
        return found.where(found > -1e150, math.nan)

    def span(self, start: float | None) -> tuple[float, float]:
        """As far each way as keeps within 30 nats of the top, and a little beyond `start`."""
        centre = float(self.params[self.name][self.at])
        distances = torch.cat([torch.zeros(1), (abs(centre) or 1.0) * torch.logspace(-12, 3, 300)])
        ends = []
        for sign in (-1, 1):
            objective = self.objective(centre + sign * distances)
            drop = objective[0] - objective
            within = (drop <= min(30.0, 0.8 * float(drop.nan_to_num(0).max()))).cumprod(0)
            ends.append(centre + sign * float(distances[max(int(within.sum()) - 1, 0)]))
        if start is not None:
            ends.append(start + 0.15 * (start - centre))
        return min(ends), max(ends)

    def bound(self, value: float, grid: Tensor) -> tuple[float, Tensor]:
        """L(θ′) and L(θ′) + Q(θ | θ′) − Q(θ′ | θ′), for the E-step at θ′ = `value`."""
        here = torch.tensor([float(value)])
        if math.isnan(touch := float(self.objective(here))):
            raise ValueError(f"the likelihood is 0 or undefined at {self.label} = {value:g}; choose another `start`")
        statistics = self.plan.expect(self.plan.encode(self.params_at(here))).statistics
        valid = ~self.objective(grid).isnan()
        params = self.params_at(torch.cat([here, grid[valid]]))
        expected = over_draws(self.plan, lambda block: self.plan.expected(block, statistics), params)
        return touch, torch.full_like(grid, math.nan).masked_scatter(valid, touch + expected[1:] - expected[0])
