"""The order in which to sum out latents and multiply out plates."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import IntractableError
from ..program import Plate, Site

MOST_ENTRIES = 2**28  # in one table, for one start: 2 GB


class Layout(NamedTuple):
    """The dimensions of a factor."""

    scope: tuple[Site, ...]
    plates: tuple[Plate, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*(int(latent.num_states) for latent in self.scope), *(plate.size for plate in self.plates))


class Step(NamedTuple):
    """Add some factors, then sum out a latent in log space, or else sum over plates. The result is the next factor."""

    inputs: tuple[int, ...]
    joint: Layout
    latent: Site | None
    result: Layout


class Schedule:
    """Steps that reduce factors to the row plate alone, or to a number. The last step's result is that total."""

    def __init__(
        self, factors: Sequence[Layout], latents: Sequence[Site], row_plate: Plate | None, in_order: bool = False
    ) -> None:
        self.in_order = in_order  # sum out the last latent first, so that each is conditioned on earlier ones alone
        self.layouts = list(factors)
        self.steps: list[Step] = []
        self._order = {latent: position for position, latent in enumerate(latents)}
        top = () if row_plate is None else (row_plate,)
        # The row plate may be a shortened one, to work on the first rows alone.
        shortened = {plate.dim: plate for plate in top}
        self._plates = {site: tuple(shortened.get(plate.dim, plate) for plate in site.plates) for site in latents}
        waiting: dict[tuple[Plate, ...], list[int]] = {top: []}
        for index, layout in enumerate(factors):
            waiting.setdefault(layout.plates, []).append(index)
        while True:
            plates = max(waiting, key=len)
            left = self._eliminate(waiting.pop(plates), plates)
            if plates == top:
                break
            for index in left:
                scope = self.layouts[index].scope
                outer = tuple(sorted({*top, *(plate for latent in scope for plate in self._plates[latent])}))
                if outer == plates:
                    raise IntractableError(
                        f"the latents {' and '.join(repr(latent.name) for latent in scope)} lie in crossed plates and "
                        'meet in one site, so they cannot be summed out row by row. Use inference="vae".'
                    )
                waiting.setdefault(outer, []).append(
                    self._add((index,), self.layouts[index], None, Layout(scope, outer))
                )
        self._add(tuple(left), Layout((), top), None, Layout((), top))

    @property
    def largest(self) -> int:
        """The number of entries in the largest table."""
        return max(math.prod(step.joint.sizes) for step in self.steps)

    def _add(self, inputs: tuple[int, ...], joint: Layout, latent: Site | None, result: Layout) -> int:
        require_room(joint.scope, math.prod(joint.sizes))
        self.steps.append(Step(inputs, joint, latent, result))
        self.layouts.append(result)
        return len(self.layouts) - 1

    def _eliminate(self, indices: list[int], plates: tuple[Plate, ...]) -> list[int]:
        """Sum out the latents of exactly these plates, the cheapest first, and return the factors that remain."""
        left = set(indices)
        users: dict[Site, set[int]] = {}
        for index in indices:
            for latent in self.layouts[index].scope:
                if self._plates[latent] == plates:
                    users.setdefault(latent, set()).add(index)

        def neighbours(latent: Site) -> set[Site]:
            return {other for index in users[latent] for other in self.layouts[index].scope}

        def entry(latent: Site) -> tuple[float, int, Site]:
            cost = 0 if self.in_order else math.prod(other.num_states for other in neighbours(latent))
            return cost, -self._order[latent], latent

        queue = sorted(map(entry, users))
        while queue:
            cost, _, latent = heapq.heappop(queue)
            if (now := entry(latent))[0] > cost:
                heapq.heappush(queue, now)
                continue
            scope = tuple(sorted(neighbours(latent), key=self._order.__getitem__))
            rest = tuple(other for other in scope if other is not latent)
            inputs = users.pop(latent)
            made = self._add(tuple(sorted(inputs)), Layout(scope, plates), latent, Layout(rest, plates))
            left = left - inputs | {made}
            for other in rest:
                if other in users:
                    users[other] = users[other] - inputs | {made}
        return sorted(left)


def require_room(scope: Sequence[Site], entries: float) -> None:
    """Refuse a table that is too large, before it is made."""
    if entries > MOST_ENTRIES and scope:
        names = ", ".join(repr(latent.name) for latent in scope[:6]) + (", ..." if len(scope) > 6 else "")
        raise IntractableError(
            f"summing out {names} needs a table of {float(min(entries, 1e300)):.3g} entries, and the limit is "
            f'{MOST_ENTRIES:.3g}. Use fewer latents or states in one site, or inference="vae".'
        )
