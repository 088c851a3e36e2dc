"""A chain, rolled up: each sample statement is one site with a dimension of time, and earlier latents are lags."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .sites import Plate, Site

LAG = " at lag "  # in the name of a stand-in


@dataclass(eq=False)
class Variable:
    """One latent through time."""

    site: Site  # of shape (steps, *plates), which no statement of the model draws
    lags: list[Site]  # what the strands depend on: the latent now, one step ago, and so on
    members: list[tuple[Site, int | slice]]  # the model's own latents, each with its steps
    carried: bool = False  # drawn once for a series, and the same at all its steps
    starts_early: bool = False  # it has a value one step before the first, as in Pyro's HMMs

    def absent(self) -> Tensor | None:
        """Flags for the steps that lack this latent, as the first may; None if there are none."""
        steps = self.site.plates[0].size
        if self.carried or self.starts_early or len(self.members) == steps:
            return None
        return torch.ones(steps, dtype=torch.bool).index_fill_(
            0, torch.tensor([step for _, step in self.members]), False
        )

    def unrolled(self, tensor: Tensor, lead: int = 0) -> dict[Site, Tensor]:
        """From (*lead, steps, *plates, ...) to each member's own plates."""
        last, before = lead + len(self.site.plates) - 1, (slice(None),) * lead
        parts = {site: (tensor[(*before, steps)], steps) for site, steps in self.members}
        return {
            site: part.movedim(lead, last) if isinstance(steps, slice) else part
            for site, (part, steps) in parts.items()
        }


class Strand(NamedTuple):
    """The sites that differ only in their step, as one."""

    site: Site
    steps: Tensor
    axis: int  # of time, in the site's shape
    members: tuple[Site, ...]


@dataclass(eq=False)
class Timeline:
    """Series laid end to end, once for each place in `plates`."""

    lengths: list[int]
    plates: tuple[Plate, ...]
    variables: list[Variable]
    strands: list[Strand]

    @cached_property
    def steps(self) -> int:
        return sum(self.lengths)

    @cached_property
    def firsts(self) -> Tensor:
        """The first step of each series."""
        return torch.tensor([0, *self.lengths[:-1]]).cumsum(0)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(plate.size for plate in self.plates)

    @property
    def width(self) -> int:
        """The number of places in the plates."""
        return math.prod(self.sizes)

    def axes(self, strand: Strand) -> tuple[int, ...]:
        """Where time and the plates are in the strand's shape."""
        return strand.axis, *map(strand.site.axis, self.plates)


def stem(name: str) -> str:
    """A site's name without the numbers of its series and step."""
    return re.sub(r"[-_ .,\[(]*\d+[\])]?", "", name) or name
