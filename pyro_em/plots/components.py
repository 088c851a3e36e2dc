"""A mixture over its data, and the share of each row that each class takes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..analysis.observations import site_observing
from ..analysis.weighting import row_weights
from ..estimate import Estimate
from ..program import Site
from ..program.sites import base_constraint, support_of
from ..result import Fit
from .common import (
    Axes,
    axes,
    by_row,
    exact_plan,
    latent_named,
    literal,
    row_covariates,
    single_column,
    some_rows,
    state_label,
    table,
)

_MOST_POINTS = 5000
_SIDE = 90  # of the grid behind contours
_CONTENTS = 0.95, 0.5  # the share of a component inside each contour


def mixture(
    fit: Fit, *, latent: str | None = None, columns: Sequence[int] = (0, 1), bins: int = 20, ax: Axes | None = None
) -> Axes:
    """One column: a histogram under each component's density and their sum. Two: the rows, coloured by class, under
    contours that hold 50% and 95% of each component. More: the two `columns`, without contours.
    """
    estimate = fit._whole("plots.mixture")
    exact_plan(estimate, "mixture")
    if (found := table(estimate)) is None or row_covariates(estimate):
        raise ValueError("`mixture` draws a model with one observed site and no covariates; try `responsibilities`")
    (site, data), classes = found, latent_named(estimate, latent)
    shares = by_row(estimate, classes, fit.posterior()[classes.name])
    if data.shape[1] > 1 and (len(columns) != 2 or not all(0 <= column < data.shape[1] for column in columns)):
        raise ValueError(f"columns={columns!r}: give two positions among the data's {data.shape[1]} columns")
    ax, weights = axes(ax), row_weights(estimate)
    data, shares, weights = data[weights > 0], shares[weights > 0], weights[weights > 0]
    if data.shape[1] == 1:
        _over_histogram(ax, estimate, site, classes, data[:, 0].double(), weights, bins)
    else:
        _scatter(ax, estimate, site, classes, data[:, list(columns)].double(), shares, columns)
        if data.shape[1] == 2 and not support_of(site.distribution).is_discrete:
            _contours(ax, estimate, site, classes, data, columns)
    ax.legend()
    return ax


def _source(estimate: Estimate, site: Site) -> str:
    for name, item in estimate.program.named_arguments.items():
        if isinstance(item, Tensor) and site_observing(estimate.program, item) is site:
            return name
    raise ValueError(f"`mixture` scores new points, so the data of site {site.name!r} must be an argument of the model")


def _joint_density(estimate: Estimate, site: Site, classes: Site, points: Tensor) -> Tensor:
    """p(x, z) at new rows, of shape (points, states): the model itself says what its components are."""
    call, source = estimate.program.call, _source(estimate, site)
    given = dict(estimate.program.named_arguments)
    dtype = given[source].dtype if support_of(site.distribution).is_discrete else points.dtype
    given[source] = points.reshape(-1, *given[source].shape[1:]).to(dtype)
    args = tuple(given.values())[: len(call.args)]
    with estimate.on(args, {name: given[name] for name in call.kwargs}) as program, torch.no_grad():
        plan = estimate.plan_for(program)
        assert plan is not None
        shares = by_row(estimate, classes, plan.posterior(estimate.params).marginals()[classes.name])
        return (shares * plan.pointwise(estimate.params)[0].exp()[:, None]).nan_to_num()


def _grid(site: Site, values: Tensor, count: int, margin: float) -> Tensor:
    values, support = values[~values.isnan()], base_constraint(support_of(site.distribution))
    low, high = float(values.min()), float(values.max())
    if support.is_discrete:
        return torch.linspace(low, high, min(int(high - low) + 1, 2000), dtype=torch.float64).round()
    margin *= (high - low or 1.0) * (support is constraints.real)
    return torch.linspace(low - margin, high + margin, count, dtype=torch.float64)


def _over_histogram(
    ax: Axes, estimate: Estimate, site: Site, classes: Site, values: Tensor, weights: Tensor, bins: int
) -> None:
    values, weights = values[~values.isnan()], weights[~values.isnan()]
    grid, discrete = _grid(site, values, 500, 0.08), support_of(site.distribution).is_discrete
    edges = np.append(grid.numpy() - 0.5, float(grid[-1]) + 0.5) if discrete else bins
    ax.hist(values.numpy(), edges, weights=weights.numpy(), density=True, color="0.85", edgecolor="white", label="data")
    grid = torch.cat([grid, values[some_rows(len(values), 500)]]).unique()  # a narrow component lies between steps
    joint, style = _joint_density(estimate, site, classes, grid), "o-" if discrete and len(grid) < 60 else "-"
    for state, density in enumerate(joint.T):
        ax.plot(grid, density, style, color=f"C{state}", markersize=4, label=state_label(classes, state))
    ax.plot(grid, joint.sum(1), style, color="black", markersize=4, label="mixture")
    ax.set(xlabel=literal(site.name), ylabel="probability" if discrete else "density")


def _scatter(
    ax: Axes, estimate: Estimate, site: Site, classes: Site, points: Tensor, shares: Tensor, columns: Sequence[int]
) -> None:
    from matplotlib.colors import to_rgb

    shown = some_rows(len(points), _MOST_POINTS)
    palette = np.array([to_rgb(f"C{state}") for state in range(shares.shape[1])])
    ax.scatter(*points[shown].numpy().T, c=(shares[shown].numpy() @ palette).clip(0, 1), s=12, alpha=0.7, linewidths=0)
    for state, colour in enumerate(palette):
        ax.plot([], [], "o", color=colour, label=state_label(classes, state))
    frame = next((both[1] for both in estimate.labels.values() if len(both) == 2), None)
    names = [literal(f"{site.name}[{column}]" if frame is None else frame[column]) for column in columns]
    ax.set(xlabel=names[0], ylabel=names[1])


def _contours(ax: Axes, estimate: Estimate, site: Site, classes: Site, data: Tensor, columns: Sequence[int]) -> None:
    points = torch.cartesian_prod(*(_grid(site, column, _SIDE, 0.15) for column in data.T))
    across, up = (points[:, column].view(_SIDE, _SIDE) for column in columns)
    for state, density in enumerate(_joint_density(estimate, site, classes, points).T):
        draw_contours(ax, across, up, density.view(_SIDE, _SIDE), f"C{state}")


def draw_contours(ax: Axes, across: Tensor, up: Tensor, density: Tensor, colour: str, style: str = "-") -> None:
    """The smallest regions that hold 50% and 95% of a density on a grid."""
    ordered = density.flatten().sort(descending=True).values
    if ordered[0] > 0:
        levels = ordered[torch.searchsorted(ordered.cumsum(0) / ordered.sum(), ordered.new_tensor(_CONTENTS))].unique()
        ax.contour(across, up, density, levels.numpy(), colors=colour, linewidths=1.3, linestyles=style)


def responsibilities(fit: Fit, *, latent: str | None = None, ax: Axes | None = None) -> Axes:
    """Each class's posterior probability, stacked: against the data if that is one column, else by sorted row."""
    estimate = fit._whole("plots.responsibilities")
    classes = latent_named(estimate, latent)
    shares = by_row(estimate, classes, fit.posterior()[classes.name])
    if (column := single_column(estimate)) is not None:
        label, values = column
        order = values.argsort()
        order = order[~values[order].isnan() & (row_weights(estimate)[order] > 0)]
        positions, step = values[order], None
    else:
        certainty, likeliest = shares.max(1)
        order = (2 * likeliest - certainty).argsort()
        weights = row_weights(estimate)[order]
        label, step = "rows, by likeliest class and then by certainty", "post"
        positions, order = torch.cat([weights.new_zeros(1), weights.cumsum(0)]), torch.cat([order, order[-1:]])
    shown = torch.linspace(0, len(order) - 1, min(len(order), _MOST_POINTS), dtype=torch.float64).round().long()
    states = range(shares.shape[1])
    style = {"labels": [state_label(classes, k) for k in states], "colors": [f"C{k}" for k in states], "step": step}
    ax = axes(ax)
    ax.stackplot(positions[shown].numpy(), shares[order[shown]].numpy().T, alpha=0.8, linewidth=0, **style)
    ax.margins(0)
    ax.set(xlabel=label, ylabel="posterior probability", ylim=(0, 1))
    ax.legend(loc="center left")
    return ax
