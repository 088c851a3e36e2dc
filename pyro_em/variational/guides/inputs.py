"""What the automatic guide needs from one data set. None of it depends on a parameter, so it is found once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transform_to

from ...posteriors.listed import in_site_shape, state_of
from ...program import Role, Site
from ..elbo.grid import NEVER, Grid
from ..elbo.layout import Layout
from ..elbo.pair import Pair, Proposal, Way
from ..elbo.scoring import Wanted
from ..elbo.splitting import chunk_size, find_batcher
from .heads import Head, plain_support


@dataclass(frozen=True)
class Slot:
    """One latent on one data set. Its tensors lead with the site's batch shape."""

    site: Site
    support: Any = None  # of a continuous latent
    allowed: Tensor | None = None  # (*places, contexts, states), if some state is impossible
    known: Tensor | None = None  # the number of its state, if this data set observes it
    mask: Tensor | None = None
    scale: Tensor | float = 1.0


@dataclass(frozen=True)
class Inputs:
    """`features` has a line for each row: the encoder's input, or else the row's number or its line in a table."""

    features: Tensor
    slots: Mapping[str, Slot]

    def take(self, rows: Tensor | None, heads: Sequence[Head]) -> "Inputs":
        """The same for some of the rows."""
        if rows is None or not len(self.features):
            return self
        slots = dict(self.slots)
        for head in (head for head in heads if head.row_axis is not None):
            held = {key: item for key, item in vars(slots[head.name]).items() if isinstance(item, Tensor)}
            taken = {key: item.index_select(head.row_axis or 0, rows) for key, item in held.items()}
            slots[head.name] = replace(slots[head.name], **taken)  # type: ignore[arg-type]
        return Inputs(self.features.index_select(0, rows), slots)


def slots_of(layout: Layout, heads: Sequence[Head]) -> dict[str, Slot]:
    """Match the heads with this data set's sites."""
    names = [head.name for head in heads]
    for site in layout.latents:
        if not site.hidden and site.name not in names:
            raise ValueError(
                f"site {site.name!r} is latent on this data, but was not when the guide was built, so the guide has "
                "nothing for it. Build the guide on data in which it is latent too, at least in some rows."
            )
    allowed = _possible_states(layout, heads)
    slots = {}
    for head in heads:
        site = layout.sites[head.name, False]
        places = site.shape[: len(head.places)]
        if any(axis != head.row_axis and size != head.places[axis] for axis, size in enumerate(places)):
            raise ValueError(
                f"site {head.name!r} has shape {places} on this data, but the guide was built for {head.places}. "
                "Only the number of rows may change."
            )
        index = (slice(None),) * len(places) + (0,) * site.event_rank
        mask, scale = (w.expand(site.shape)[index] if isinstance(w, Tensor) else w for w in (site.mask, site.scale))
        known = None
        if site.role is Role.OBSERVED and head.states is not None:
            known = state_of(head.states, site.value).expand(places)
        support = plain_support(site) if head.states is None else None
        slots[head.name] = Slot(site, support, allowed.get(head.name), known, mask, scale)  # type: ignore[arg-type]
    return slots


def _possible_states(layout: Layout, heads: Sequence[Head]) -> dict[str, Tensor]:
    """For each listed latent with impossible states, those that leave the row a positive probability.

    A state is impossible if it is so at two unrelated values of the parameters: at one, a probability may only have
    underflowed.
    """
    if not any(head.listed for head in heads):
        return {}
    program, generator = layout.program, torch.Generator().manual_seed(0)
    pair = Pair(layout, Proposal(names=tuple(head.name for head in heads)))
    near = program.nudged(generator)
    possible = _possible_at(pair, near)
    if all(table.all() for table in possible.values()):
        return {}
    plain = {}
    for name, item in program.free.items():
        transform = transform_to(item.constraint)
        plain[name] = transform(
            0.01 * torch.randn(transform.inverse_shape(item.value.shape), generator=generator).double()
        )
    possible = {name: table | possible[name] for name, table in _possible_at(pair, plain).items()}
    by_name = {head.name: head for head in heads}
    return {
        site.name: _by_context(pair.grid, site, possible[site.name], by_name[site.name])
        for site in pair.grid.guided
        if not possible[site.name].all()
    }


def _possible_at(pair: Pair, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    layout, grid = pair.layout, pair.grid
    unlisted = [site for site in layout.latents if site not in grid.latents]
    given = {site.name: site.value[tuple(map(slice, layout.program.value(site.value).shape))] for site in unlisted}
    way = Way(Wanted.SUPPORT, given=given)
    batcher = find_batcher(pair, values, way) if chunk_size(pair) < layout.rows else None
    parts = []
    for batch in batcher.chunks(chunk_size(pair)) if batcher else [pair.whole]:
        with torch.no_grad():
            terms = pair.evaluate(values, batch, way)
        # What is impossible at one value of an unlisted discrete latent may be possible at another.
        kinds = ("prior",) if any(site.role is Role.SUMMED for site in unlisted) else ("prior", "data")
        factors = [f.holding(torch.where(f.values == -torch.inf, NEVER, 0.0)) for f in terms.of(*kinds)]
        parts.append({name: logs > NEVER / 2 for name, logs in grid.eliminate(factors, grid.latents, {})[0].items()})
    return {name: layout.joined([part[name] for part in parts]) for name in parts[0]}


def _by_context(grid: Grid, site: Site, table: Tensor, head: Head) -> Tensor:
    """From (*grid, *plates, 1) to (*places, contexts, states)."""
    axes = [grid.axis[name] for name in (*head.given, site.name) if name in grid.axis]
    sizes = [plate.size if plate in site.plates else 1 for plate in grid.layout.plates]
    table = table.expand(*grid.shape, *sizes, 1).movedim(axes, list(range(-len(axes), 0)))
    table = table[(0,) * (len(grid.shape) - len(axes))]
    table = in_site_shape(site, table.reshape(*(plate.size for plate in site.plates), -1, len(site.states)), 2)
    # If this data set observes one of the latents given, its state cannot be told from the table.
    return (
        table
        if table.shape[-2] == head.contexts
        else table.any(-2, keepdim=True).expand(*table.shape[:-2], head.contexts, -1)
    )
