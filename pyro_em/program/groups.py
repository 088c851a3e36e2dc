"""Data in long form, where a column picks each entry's latent: `effects[subject]`, `truth[item]`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .graph import Node, ancestors, inputs_of
from .program import Program, Unit
from .sites import Plate, Role, Site


def places_in(site: Site, plates: Sequence[Plate]) -> Tensor:
    """For each entry of a site, its place among some of its plates, flattened."""
    shape = [1] * len(site.shape)
    for plate in plates:
        shape[site.axis(plate)] = plate.size
    return torch.arange(math.prod(shape)).view(shape)


def grouped(program: Program, unit: Unit) -> Unit:
    """The unit with its `picks`, and with the groups as its rows if all its latents are in the same ones."""
    latents = {site.name: site for site in unit.sites if site.role is not Role.OBSERVED}
    if unit.timeline or unit.plate is not None or not latents:
        return unit
    picks: dict[tuple[Site, Site], Tensor] = {}
    for site in unit.sites:
        for name in program.inputs(site) & latents.keys() - {site.name}:
            if (index := _pick(program, site, latents[name])) is not None:
                picks[site, latents[name]] = index
    picked = {latent for _, latent in picks}
    for latent in picked:
        picks[latent, latent] = places_in(latent, [plate_of(latent)])
    for site in unit.sites:  # a site in the groups' own plate takes each latent as it comes
        for latent in picked:
            if latent.name in program.inputs(site) and plate_of(latent) in site.plates:
                picks.setdefault((site, latent), places_in(site, [plate_of(latent)]))
    if not picks:
        return unit
    plate = plate_of(next(iter(picked)))
    rows = {}
    for site in unit.sites:
        own = places_in(site, [plate]) if plate in site.plates else None
        indices = [picks.get((site, latents[name]), own) for name in program.inputs(site) & latents.keys()]
        known = [index for index in indices if index is not None]
        if known and len(known) == len(indices) and all(torch.equal(index, known[0]) for index in known):
            rows[site] = known[0]
    if len(rows) < len(unit.sites) or any(len(latent.plates) > 1 for latent in latents.values()):
        return replace(unit, picks=picks)
    return replace(unit, plate=plate, picks=picks, row_of=rows)


def plate_of(latent: Site) -> Plate:
    """The dimension that a column may pick from: the latent's plate, or else the first that `to_event` took."""
    return latent.plates[0] if latent.plates else Plate(0, latent.shape[0])


def _pick(program: Program, site: Site, latent: Site) -> Tensor | None:
    """The one index by which the site's arguments pick from the latent, in the site's dimensions."""
    if len(latent.plates) != 1 and (latent.plates or not latent.shape or latent.role is Role.SUMMED):
        return None
    size, found = plate_of(latent).size, dict[Node, Tensor]()
    for node in ancestors(program.arguments(site).values()):
        earlier = [found[item] for item in node.operands() if isinstance(item, Node) and item in found]
        if any(not torch.equal(index, earlier[0]) for index in earlier[1:]):
            return None
        if earlier:
            found[node] = earlier[0]
        for table, length, index in gathers(node):
            if table in found and length == found[table].numel():
                found[node] = found[table].flatten()[index]
            elif latent.name in inputs_of(table) and length == size and table not in found:
                found[node] = index % size
    indices = [found[value] for value in program.arguments(site).values() if isinstance(value, Node) and value in found]
    if not indices or any(not torch.equal(index, indices[0]) for index in indices[1:]):
        return None
    lengths = [length for length in indices[0].shape if length > 1]
    shape = [lengths.pop(0) if lengths and length == lengths[0] else 1 for length in site.shape]
    return None if lengths else indices[0].reshape(shape)


def gathers(node: Node) -> list[tuple[Node, int, Tensor]]:
    """Each column of data that the node indexes a table with: the table, its length there, and the column."""
    if node.name == "getitem":
        table, given = node.args[0], node.args[1] if type(node.args[1]) is tuple else (node.args[1],)
        index = [item for item in given if item is not None]
        dots = next((place for place, item in enumerate(index) if item is ...), len(index))
        found = [(place if place < dots else place - len(index), item) for place, item in enumerate(index)]
    elif node.name in ("index_select", "gather"):
        table, found = node.args[0], [(node.argument(1, "dim"), node.argument(2, "index"))]
    elif node.name == "embedding":
        table, found = node.args[1], [(0, node.args[0])]
    else:
        return []
    columns = [
        (dim, item) for dim, item in found if isinstance(item, Tensor) and item.dim() and item.dtype == torch.long
    ]
    return [(table, table.shape[dim], item) for dim, item in columns] if isinstance(table, Node) else []
