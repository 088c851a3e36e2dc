"""The joint state of a chain at one step: the latents that later steps depend on, with their lags."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import IntractableError
from ..families.forms import IMPOSSIBLE
from ..program import Site, Timeline
from .slots import Timed
from .terms import Term

MOST_JOINT_STATES = 1024  # of several latents or lags, crossed


def _digits(sizes: Sequence[int]) -> Tensor:
    """Every combination, as (len(sizes), their product). `torch.unravel_index` would import SymPy."""
    return torch.from_numpy(np.indices(sizes).reshape(len(sizes), math.prod(sizes)))


class States:
    """`outer` states carry what the next step needs. Each has `inner` sub-states, for the latents that it does not."""

    def __init__(self, timeline: Timeline, terms: Sequence[Timed]) -> None:
        self.timeline = timeline
        self.local = {variable.lags[0] for variable in timeline.variables if len(variable.lags) == 1}
        within = {lag for timed in terms if not self.may_move(timed) for lag in timed.term.scope}
        chained = [variable.lags for variable in timeline.variables if len(variable.lags) > 1]
        kept = [lags if lags[-1] in within else lags[:-1] for lags in chained]
        digits = [lag for lags in kept for lag in lags]
        self.outer, self.inner = (int(math.prod(site.num_states for site in some)) for some in (digits, self.local))
        digits += [variable.lags[0] for variable in timeline.variables if len(variable.lags) == 1]
        if len(digits) > 1 and self.outer * self.inner > MOST_JOINT_STATES:
            raise IntractableError(f"the chain of {timeline.variables[0].site.name!r} has too many joint states")
        places = _digits([int(site.num_states) for site in digits])
        self.now: dict[Site, Tensor] = dict(zip(digits, places, strict=True))  # each stand-in's state, by joint state

        # The same for each move, flattened from (state, next state).
        before, after = _digits([self.outer] * 2) * self.inner
        self.moving = {lag: self.now[lag][after] for lags in kept for lag in lags}
        possible = torch.ones(self.outer**2, dtype=torch.bool)
        for lags, own in zip(chained, kept, strict=True):
            for earlier, later in zip(own, lags[1:], strict=False):
                possible &= self.moving.setdefault(later, self.now[earlier][before]) == self.now[earlier][before]
        self.shifts = (~possible).double() * IMPOSSIBLE
        # Before a first step no state is earlier than the oldest lag, but the kernel gives them all a weight.
        oldest = [self.now[lags[-1]][before] > 0 for lags, own in zip(chained, kept, strict=True) if own is lags]
        self.entries = sum(oldest, torch.zeros(self.outer**2, dtype=torch.float64)).clamp(max=1) * IMPOSSIBLE

    def may_move(self, timed: Timed) -> bool:
        """Whether the term is best taken as part of the moves, so that its oldest lag need not be in the state."""
        return timed.is_prior and self.local.isdisjoint(timed.term.scope)

    def rules(self) -> Iterator[Timed]:
        """Terms that hold a latent at state 0 where it does not exist, and carry a series' class along."""
        timeline = self.timeline
        firsts, later = timeline.firsts, torch.ones(timeline.steps, dtype=torch.bool)
        later[firsts] = False
        for variable in timeline.variables:
            size = int(variable.site.num_states)
            other = torch.arange(size) > 0
            for lag in variable.lags[1 + variable.starts_early :]:
                yield self._rule((lag,), firsts, other)
            if variable.carried:
                yield self._rule(tuple(variable.lags), later.nonzero()[:, 0], ~torch.eye(size, dtype=torch.bool))
            elif (absent := variable.absent()) is not None:
                yield self._rule((variable.lags[0],), absent.nonzero()[:, 0], other)

    def _rule(self, scope: tuple[Site, ...], steps: Tensor, wrong: Tensor) -> Timed:
        plates, shape = self.timeline.variables[0].site.plates, (len(steps), *self.timeline.sizes)
        axes = tuple(range(len(shape)))
        base = (wrong.double() * IMPOSSIBLE).view(*wrong.shape, *[1] * len(shape))
        return Timed(Term(scope[0].name, scope, plates, shape, axes, base=base), steps, axes, True)

    @staticmethod
    def index(scope: Sequence[Site], digits: dict[Site, Tensor], count: int) -> Tensor:
        """For each joint state or move, its place among the flattened states of a scope."""
        index = torch.zeros(count, dtype=torch.long)
        for site in scope:
            index = index * int(site.num_states) + digits[site]
        return index
