"""What the pictures share: their axes, and the site or data that they are of."""

from typing import Any

import torch
from torch import Tensor

from ..analysis.latents import latent_sites
from ..analysis.observations import covariates, data_sites, observed
from ..analysis.weighting import row_view
from ..errors import IntractableError
from ..estimate import Estimate
from ..planning import Plan
from ..program import Site

Axes = Any  # matplotlib's; it is imported only to draw


def axes(ax: Axes | None) -> Axes:
    """The axes given, or those of a new figure."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("pyro_em.plots needs matplotlib: pip install matplotlib") from None
    return plt.subplots(layout="constrained")[1]


def literal(text: Any) -> str:
    """A user's name, safe from being read as mathematics."""
    return str(text).replace("$", r"\$")


def exact_plan(estimate: Estimate, picture: str) -> Plan:
    """The fit's exact E-step."""
    if estimate.plan is None:
        raise IntractableError(f"`{picture}` needs the exact likelihood, and this model has none")
    return estimate.plan


def latent_named(estimate: Estimate, name: str | None) -> Site:
    """The latent of this name; by default the model's only one."""
    sites = {site.name: site for site in latent_sites(estimate.program)}
    if name is None and len(sites) == 1:
        return next(iter(sites.values()))
    if name not in sites:
        raise ValueError(f"name the latent site to draw with `latent=`; this model has {list(sites)[:10] or 'none'}")
    return sites[name]


def state_label(site: Site, state: int) -> str:
    """For a legend, which would drop a label that starts with an underscore."""
    return f"{' ' * site.name.startswith('_')}{literal(site.name)} = {state}"


def some_rows(rows: int, most: int) -> Tensor:
    """The positions of at most so many rows. They are random, since a stride can miss a class that alternates."""
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:most].sort().values


def by_row(estimate: Estimate, site: Site, marginal: Any) -> Tensor:
    """A discrete latent's probabilities, of shape (rows, states)."""
    if not site.distribution.has_enumerate_support or site.plates != (row_view(estimate).row_plate,):
        raise ValueError(f"the latent {site.name!r} is not one discrete class for each row, as this picture needs")
    states = marginal.enumerate_support(expand=False)
    return marginal.log_prob(states).exp().reshape(len(states), -1).T


def table(estimate: Estimate) -> tuple[Site, Tensor] | None:
    """The model's only observed site, and its data as (rows, columns); None if it has several."""
    sites, plate = data_sites(estimate.program), estimate.program.row_plate
    if len(sites) != 1 or plate is None:
        return None
    return sites[0], observed(sites[0]).movedim(sites[0].axis(plate), 0).reshape(plate.size, -1)


def single_column(estimate: Estimate) -> tuple[str, Tensor] | None:
    """The name and values of the data, if one number is all that the model knows of a row."""
    found = table(estimate)
    if found is None or found[1].shape[1] > 1 or row_covariates(estimate):
        return None
    return literal(found[0].name), found[1][:, 0]


def row_covariates(estimate: Estimate) -> list[str]:
    """The arguments that differ by row and that no site observes."""
    return [name for name, item in covariates(estimate.program).items() if estimate.program.rows in item.shape]
