"""Where each Gaussian latent lies: in independent blocks of one size, each with a dense precision matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import IntractableError
from ..program import Site, Unit
from ..program.groups import places_in, plate_of
from .affine import Affine, Resolved
from .schedule import MOST_ENTRIES
from .sums import Summer

MOST_IN_A_BLOCK = 4096


class Integral(NamedTuple):
    """A Gaussian latent: a vector of `size` at each of its `places`."""

    places: int
    local: tuple[int, ...]  # the shape of its value, with 1 for the dimensions of the places

    @property
    def size(self) -> int:
        return math.prod(self.local)


def integral_of(latent: Site, unit: Unit | None = None) -> Integral:
    """The places are the latent's plates, or the dimension that a column picks from."""
    plates = [plate_of(latent)] if unit and (latent, latent) in unit.picks else latent.plates
    plates = () if latent.whole else plates
    axes = {latent.axis(plate) for plate in plates}
    shape = (*latent.shape, *latent.distribution.event_shape)
    return Integral(
        math.prod(plate.size for plate in plates), tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    )


def place_of(unit: Unit, site: Site, latent: Site) -> Tensor:
    """For each entry of a site, the place of the latent that it depends on."""
    return (
        unit.picks[site, latent]
        if (site, latent) in unit.picks
        else places_in(site, () if latent.whole else latent.plates)
    )


class Blocks:
    """`index[latent]` has the flat position, among (blocks, size), of each entry (places, its size)."""

    def __init__(self, unit: Unit, sites: Mapping[Affine, Site], latents: Sequence[Site]) -> None:
        integrals = {latent: integral_of(latent, unit) for latent in latents}
        self.rows = unit.rows
        self.aligned = not unit.picks and all(own.places == unit.rows for own in integrals.values())
        places = {term: [place_of(unit, site, latent) for latent in term.integrals] for term, site in sites.items()}
        block = self._blocks(unit, integrals, places)
        flat = torch.cat([block[latent].repeat_interleave(own.size) for latent, own in integrals.items()])
        counts = flat.bincount()
        self.count, self.size = len(counts), int(counts.max())
        if self.size > MOST_IN_A_BLOCK or (not self.aligned and self.count * self.size**2 > MOST_ENTRIES):
            raise IntractableError(
                f"{' and '.join(repr(latent.name) for latent in latents[:4])} tie {self.size} Gaussian values to one "
                f'another, as crossed effects do, and exact EM takes at most {MOST_IN_A_BLOCK}. Use inference="vae".'
            )
        position = torch.arange(len(flat))
        if len(integrals) > 1 or not self.aligned:
            order = flat.argsort(stable=True)
            position[order] = position - (counts.cumsum(0) - counts)[flat[order]]
            position += flat * self.size
        parts = position.split([own.places * own.size for own in integrals.values()])
        self.index = {
            latent: part.view(own.places, -1) for (latent, own), part in zip(integrals.items(), parts, strict=True)
        }
        self.padding = (torch.arange(self.size) >= counts[:, None]).double() if counts.min() < self.size else None
        self._axis = {term: None if unit.plate is None else site.axis(unit.plate) for term, site in sites.items()}
        self._slots = {}  # for each term, the positions of its u: (size,) if aligned, and else (*shape, size)
        for term, own in places.items():
            own = [at[(..., *[None] * (len(term.shape) - at.dim()))] for at in own]  # for a diagonal covariance
            own = [torch.tensor(0)] * len(own) if self.aligned else torch.broadcast_tensors(*own)
            self._slots[term] = torch.cat(
                [self.index[latent][at] for latent, at in zip(term.integrals, own, strict=True)], -1
            )
        self._summers = {term: self._summer(term) for term in sites}

    @staticmethod
    def _blocks(
        unit: Unit, integrals: Mapping[Site, Integral], places: Mapping[Affine, list[Tensor]]
    ) -> dict[Site, Tensor]:
        """The block of each place: its row, or else the set of places that the sites tie together."""
        if unit.row_of or all(own.places == unit.rows for own in integrals.values()):
            return {latent: torch.arange(unit.rows) for latent in integrals}
        if unit.plate is not None:
            sizes = {latent: [plate.size for plate in latent.plates] for latent in integrals}
            return {
                latent: places_in(latent, [unit.plate]).expand(places_in(latent, latent.plates).shape).flatten()
                for latent in sizes
            }
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        counts = [own.places for own in integrals.values()]
        first = dict(zip(integrals, np.cumsum([0, *counts]).tolist(), strict=False))
        pairs = [torch.zeros(2, 0, dtype=torch.long)]
        for term, own in places.items():
            nodes = torch.broadcast_tensors(
                *(first[latent] + at for latent, at in zip(term.integrals, own, strict=True))
            )
            pairs += [torch.stack([nodes[0].flatten(), other.flatten()]) for other in nodes[1:]]
        edges = torch.cat(pairs, 1).numpy()
        labels = connected_components(coo_array((np.ones(edges.shape[1]), edges), (sum(counts),) * 2), directed=False)[
            1
        ]
        return dict(zip(integrals, torch.from_numpy(labels).long().split(counts), strict=True))

    def _summer(self, term: Affine) -> Summer:
        lead = len(term.scope)
        if self.aligned:
            shape = [size if axis == self._axis[term] else 1 for axis, size in enumerate(term.shape)]
        else:
            shape = list(self._slots[term].shape[:-1])
        return Summer(term.full, (*term.full[:lead], *shape))

    def _flat(self, term: Affine, values: Tensor, own: int) -> Tensor:
        """A sum by `_summer` as (starts, *states, blocks or entries, ...)."""
        lead = 1 + len(term.scope)
        if not self.aligned:
            values = values.expand(
                *values.shape[:lead], *self._slots[term].shape[:-1], *values.shape[values.dim() - own :]
            )
        return values.flatten(lead, -1 - own) if term.shape else values.unsqueeze(lead)

    def information(self, term: Affine, resolved: Resolved) -> tuple[Tensor, Tensor]:
        """The term's part of the precision (starts, *states, blocks or 1, size, size), and of precision · mean."""
        assert resolved.gradient is not None
        summer, slots, size = self._summers[term], self._slots[term], self.size
        matrix = self._flat(term, summer.products(term.weights, resolved.gradient, resolved.gradient), 2)
        vector = self._flat(
            term, -summer.products(term.weights, resolved.gradient, resolved.residual[..., None])[..., 0], 1
        )
        if self.aligned and len(slots) == size:
            return matrix, vector
        pairs = slots[..., None] * size + slots[..., None, :] % size
        count, own = (1, 1) if self.aligned else (self.count, 2)
        matrix, vector = matrix.flatten(-1 - own), vector.flatten(-own)
        matrix = matrix.new_zeros(*matrix.shape[:-1], count * size**2).index_add_(-1, pairs.flatten(), matrix)
        vector = vector.new_zeros(*vector.shape[:-1], count * size).index_add_(-1, slots.flatten(), vector)
        shape = () if self.aligned else (count,)
        return matrix.unflatten(-1, (*shape, size, size)), vector.unflatten(-1, (*shape, size))

    def by_block(self, term: Affine, entries: Tensor) -> Tensor:
        """Sum a number for each entry, to (starts, *states, blocks)."""
        sums = self._flat(term, self._summers[term].sum(entries), 0)
        if self.aligned:
            return sums
        return sums.new_zeros(*sums.shape[:-1], self.count).index_add_(
            -1, self._slots[term][..., 0].flatten() // self.size, sums
        )

    def by_entry(self, term: Affine, values: Tensor, own: int) -> Tensor:
        """From a number, a vector or a matrix for each block to that of each entry's u."""
        slots, lead = self._slots[term], values.dim() - own - 1
        if self.aligned:
            for dim in range(-own, 0) if len(slots) < self.size else ():
                values = values.index_select(dim, slots)
            shape = [values.shape[lead] if axis == self._axis[term] else 1 for axis in range(len(term.shape))]
            return values.reshape((*values.shape[:lead], *shape, *values.shape[lead + 1 :]))
        index = (slots[..., 0] // self.size, slots, slots[..., None] * self.size + slots[..., None, :] % self.size)[own]
        return values.flatten(lead)[..., index]
