"""Weights for the groups of long data. A group is a row of no plate, so its weight scales each of its sites."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...program import Plate, Program, Site, rolled


class GroupWeights:
    """`tables` has the weight of each entry of each of the model's sites, in the site's dimensions."""

    def __init__(self, program: Program, weights: Tensor) -> None:
        units = rolled(program).units
        self.tables: dict[str, Tensor] = {}
        self.plates: dict[Plate, Tensor] = {}
        for unit, own in zip(units, weights.split([unit.rows for unit in units]), strict=True):
            if unit.plate is not None:
                self.plates[unit.plate] = own
            for site in unit.sites:
                self.tables[site.name] = own[0] if unit.plate is None else torch.as_tensor(unit.spread(site, own))
        if any(site.name not in self.tables for unit in program.units for site in unit.sites):
            raise ValueError('`weights` for the groups of long data beside a loop needs inference="em", and no guide')

    def vary_within(self, site: Site) -> bool:
        """Whether the groups lie along a dimension that the site's `to_event` took."""
        return self.tables[site.name].shape[len(site.shape) - site.event_rank :].numel() > 1

    def of(self, site: Site, axes: Mapping[Plate, int]) -> Tensor | None:
        """In the dimensions of a site of the model or of a guide; None if it does not keep the groups apart."""
        rank = len(site.shape)
        if (table := self.tables.get(site.name)) is None:
            plate = next((plate for plate in axes if plate in self.plates), None)
            return None if plate is None else self.plates[plate].view(-1, *[1] * (rank - 1 - axes[plate]))
        return None if table.shape[rank:].numel() > 1 else table.reshape((*table.shape, *[1] * rank)[:rank])
