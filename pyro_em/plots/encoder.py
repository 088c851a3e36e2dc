"""What a guide has learned, against the true posterior at the same parameters."""

from typing import Any

import torch
from torch import Tensor

from ..analysis.latents import latent_sites
from ..analysis.weighting import row_view
from ..errors import IntractableError
from ..estimate import Estimate
from ..program import Role, Site, isolated
from ..program.drawing import value_shape
from ..program.mapping import mapped
from ..program.sites import support_of
from ..result import Fit
from .common import Axes, axes, by_row, exact_plan, latent_named, literal, single_column, some_rows, state_label
from .components import draw_contours

_MOST_POINTS = 2000


def posteriors(fit: Fit, *, latent: str | None = None, row: int = 0, ax: Axes | None = None) -> Axes:
    """The exact posterior and the amortized one, for a fit by SVI.

    A class is shown for all the rows. A continuous latent of one or two dimensions is shown for one `row`.
    """
    estimate = fit._whole("plots.posteriors")
    if estimate.outcome.approximation is None:
        raise ValueError('EM uses the exact posterior, so there is nothing to compare; give a fit by inference="vae"')
    site = latent_named(estimate, latent)
    learned = fit.posterior()[site.name]
    with isolated(0), torch.no_grad():
        ax = (
            _classes(estimate, site, learned, ax)
            if site.role is Role.SUMMED
            else _density(estimate, site, learned, row, ax)
        )
    ax.legend()
    return ax


def _classes(estimate: Estimate, site: Site, learned: Any, ax: Axes | None) -> Axes:
    marginal = exact_plan(estimate, "posteriors").posterior(estimate.params).marginals()[site.name]
    exact, amortized = by_row(estimate, site, marginal), by_row(estimate, site, learned)
    shown, ax = some_rows(len(exact), _MOST_POINTS), axes(ax)
    if (column := single_column(estimate)) is None:
        ax.plot([0, 1], [0, 1], color="0.6", linewidth=1)
        for state in range(exact.shape[1]):
            ax.plot(exact[shown, state], amortized[shown, state], ".", alpha=0.5, label=state_label(site, state))
        ax.set(xlabel="exact posterior probability", ylabel="amortized posterior probability")
        return ax
    values, order = column[1].sort()
    values, order = values[shown], order[shown]
    for state in range(exact.shape[1]):
        label, colour = state_label(site, state), f"C{state}"
        ax.plot(values, exact[order, state], color=colour, linewidth=5, alpha=0.35, label=f"{label}, exact")
        ax.plot(values, amortized[order, state], "--", color=colour, label=f"{label}, amortized")
    ax.set(xlabel=column[0], ylabel="posterior probability")
    return ax


def _density(estimate: Estimate, site: Site, learned: Any, row: int, ax: Axes | None) -> Axes:
    program, plan = row_view(estimate), estimate.plan
    rows, shape = program.rows, value_shape(site)
    width, gaussian = torch.Size(shape).numel() // rows, plan is not None and not plan.approximation
    alone = latent_sites(program) == [site] and (gaussian or rows == estimate.program.rows)
    if not alone or site.plates[:1] != (program.row_plate,) or shape[0] != rows or width > 2:
        raise IntractableError(
            f"the exact posterior of {site.name!r} is found on a grid, so it must be the model's only latent, "
            "with one or two numbers for each row"
        )
    if not 0 <= row < rows:
        raise ValueError(f"row={row} is not among the {rows} rows")
    draws = torch.stack([learned.sample()[row].flatten() for _ in range(100)])
    side = 400 if width == 1 else 70
    lines = [torch.linspace(m - 6 * s, m + 6 * s, side) for m, s in zip(draws.mean(0), draws.std(0), strict=True)]
    points = torch.cartesian_prod(*lines).view(-1, 1, *shape[1:])
    inside = support_of(site.distribution).check(points).reshape(len(points), -1).all(1)

    def at_row(marginal: Any) -> Tensor:
        blocks = points[inside].split(256)
        return torch.cat([marginal.log_prob(some).reshape(len(some), rows, -1)[:, row].sum(1) for some in blocks])

    if plan is not None and gaussian:
        exact = at_row(plan.posterior(estimate.params).marginals()[site.name])
    else:
        exact = _log_joint(estimate, site, row, points[inside])
    logs = {"exact": exact, "amortized": at_row(learned)}

    ax = axes(ax)
    for colour, (label, log_density) in enumerate(logs.items()):
        density, style = torch.zeros(len(points)).masked_scatter(inside, log_density.softmax(0)), ("-", "--")[colour]
        if width == 1:
            ax.plot(lines[0], density / (lines[0][1] - lines[0][0]), style, color=f"C{colour}", label=label)
        else:
            across, up = torch.meshgrid(*lines, indexing="ij")
            draw_contours(ax, across, up, density.view(side, side), f"C{colour}", style)
            ax.plot([], [], style, color=f"C{colour}", label=label)
    name = literal(site.name)
    ax.set(xlabel=name + "[0]" * (width > 1), ylabel=f"{name}[1]" if width > 1 else "density", title=f"row {row}")
    return ax


def _log_joint(estimate: Estimate, site: Site, row: int, points: Tensor) -> Tensor:
    program = estimate.program
    call = program.take(slice(row, row + 1))

    def one(latents: dict[str, Tensor]) -> dict[str, Tensor]:
        run = program.run(estimate.params, latents, call)
        if next(own for own in run.sites if own.name == site.name).shape[0] != 1:
            raise ValueError("`posteriors` runs the model on one row, so it must take all its data as arguments")
        with run.mode:
            return {"total": sum((own.weighted_log_prob().sum() for own in run.sites), torch.zeros(()))}

    with estimate.modules():
        return mapped(one, {site.name: points})["total"]
