"""The steps of a timeline's series, end to end: what the engines for discrete and Gaussian chains share."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..program import Plate, Timeline
from .terms import Term


class Timed(NamedTuple):
    """A term of a chain."""

    term: Term
    steps: Tensor
    axes: tuple[int, ...]  # of time and of the timeline's plates, in the term's shape
    is_prior: bool  # of a latent, so that it sums to 1


class Slots:
    """A slot is a step of the timeline at a place in its plates.

    `ends` counts the steps of each series, in the order (series of the timeline, place), up to its last observation:
    later ones would only slow EM down.
    """

    def __init__(self, timeline: Timeline, timed: Sequence[Timed], plate: Plate | None, ends: Tensor) -> None:
        self.timeline, self.timed, self.plate, self.ends = timeline, timed, plate, ends
        self.terms: Sequence[Term] = [each.term for each in timed]
        self.edges = np.concatenate([[0], ends.numpy().cumsum()])
        rows = 1 if plate is None else plate.size
        place = torch.arange(rows).view([-1 if own == plate else 1 for own in timeline.plates] or [1])
        place = place.expand(timeline.sizes or 1).flatten()
        self.row_of = (torch.arange(len(timeline.lengths))[:, None] * rows + place).flatten()  # of each series

    @cached_property
    def slots(self) -> np.ndarray:
        """Of each step."""
        width = self.timeline.width
        origins = (self.timeline.firsts[:, None] * width + torch.arange(width)).flatten().numpy()
        slots = np.repeat(origins - self.edges[:-1] * width, self.ends.numpy())
        slots += np.arange(0, len(slots) * width, width)
        return slots

    @property
    def all_ends(self) -> Tensor:
        """`ends` with every step, observed or not."""
        return torch.tensor(self.timeline.lengths).repeat_interleave(self.timeline.width)

    def columns(self, timed: Timed, extent: Sequence[int], slots: np.ndarray) -> Tensor:
        """For each slot, its entry among a term's flattened `extent`; one past the end where the term is absent."""
        timeline, places = self.timeline, math.prod(extent[1:])
        if tuple(extent) == (timeline.steps, *timeline.sizes):
            return torch.from_numpy(slots)
        by_step = np.full(timeline.steps, extent[0] * places)
        by_step[timed.steps.numpy()] = np.arange(extent[0]) * places
        columns = by_step[slots if timeline.width == 1 else slots // timeline.width]
        if places > 1:
            by_place = np.broadcast_to(np.arange(places).reshape(extent[1:]), timeline.sizes).ravel()
            columns = np.minimum(columns + by_place[slots % timeline.width], extent[0] * places)
        return torch.from_numpy(columns)

    def by_row(self, values: np.ndarray) -> Tensor:
        """Add up the last dimension from series to rows."""
        found = torch.from_numpy(values)
        return found.new_zeros(*found.shape[:-1], int(self.row_of[-1]) + 1).index_add_(-1, self.row_of, found)

    def by_slot(self, values: np.ndarray) -> Tensor:
        """If no step is left out: from (steps, ...) to (steps of the timeline, *plates, ...)."""
        if self.timeline.width > 1:
            values, steps = np.empty_like(values), values
            values[self.slots] = steps
        return torch.from_numpy(values).reshape(self.timeline.steps, *self.timeline.sizes, *values.shape[1:])
