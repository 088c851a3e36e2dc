"""Values of the Gaussian latents over which an average is the posterior expectation."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...posteriors.normals import Normals
from ...posteriors.smoothed import Smoothed
from ...program import Program, Role, Site
from ...program.mapping import mapped
from ...program.modules import module_mode
from ...program.series import given_states, hides_states
from ..observations import entries
from ..simulation.simulator import BLOCK

Read = Callable[[Site], Tensor]
Values = Mapping[str, Tensor]
MOST_DRAWS = 1000


def read_at(program: Program, params: Values, reads: Mapping[str, Read], latents: Values) -> dict[str, Tensor]:
    """Something of each named observed site, at one value of the latents."""
    with torch.no_grad(), module_mode(False, program.call.model):
        run = program.run(params, latents)
        with run.mode:
            return {
                site.name: reads[site.name](given_states(site, latents[site.name]) if hides_states(site) else site)
                for site in run.sites
                if site.role is Role.OBSERVED and site.name in reads
            }


def averaged(
    program: Program, params: Values, reads: Mapping[str, Read], blocks: Iterable[Values]
) -> dict[str, Tensor]:
    """The same, averaged over blocks of values that have a first dimension of points."""
    totals, count = dict.fromkeys(reads, torch.zeros(())), 0
    for block in blocks:
        found = mapped(lambda latents: read_at(program, params, reads, latents), block)
        totals = {name: total + found[name].sum(0) for name, total in totals.items()}
        count += len(next(iter(block.values())))
    return {name: total / count for name, total in totals.items()}


def points_at_once(program: Program) -> int:
    """How many values of the latents fit in a block."""
    return max(BLOCK // entries(program.sites), 1)


class SigmaPoints:
    """The mean ± √n times each of the n lines of the covariance's root: exact for anything quadratic in a block.

    Blocks are independent, so they all move at once. Each is given one combination of its discrete states.
    """

    def __init__(self, parts: Sequence[Normals], state: int) -> None:
        self.parts, self.size = parts, max(part.blocks.size for part in parts)
        self.means, self.roots, self.states = [], [], dict[str, Tensor]()
        for part in parts:
            at = tuple(map(int, torch.unravel_index(torch.tensor(state % math.prod(part.sizes)), part.sizes or [1])))
            at, root = at[: len(part.sizes)], part.solved.root[0]
            self.means.append(part.mean[at])
            self.roots.append(root.expand(*part.sizes, *root.shape[-3:])[at])
            self.states |= {
                site.name: site.spread(site.states)[own] for site, own in zip(part.engine.scope, at, strict=True)
            }

    def _at(self, lines: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        found = {name: value.expand(len(lines), *value.shape) for name, value in self.states.items()}
        for part, mean, root in zip(self.parts, self.means, self.roots, strict=True):
            steps = root.movedim(1, 0)[lines % part.blocks.size] * (lengths * (lines < part.blocks.size))[:, None, None]
            found |= part._values(mean + steps)
        return found

    @property
    def centre(self) -> dict[str, Tensor]:
        return {name: value[0] for name, value in self._at(torch.tensor([0]), torch.zeros(1)).items()}

    def around(self, at_once: int) -> Iterator[dict[str, Tensor]]:
        for some in torch.arange(2 * self.size).split(at_once):
            yield self._at(some // 2, (2 * (some % 2) - 1).double() * math.sqrt(self.size))


class DrawnPaths:
    """A chain has too many dimensions for sigma points, so it has draws, centred on the exact means."""

    def __init__(self, parts: Sequence[Smoothed]) -> None:
        self.parts, self.centre = parts, {name: value for part in parts for name, value in part.best().items()}

    def around(self, at_once: int) -> Iterator[dict[str, Tensor]]:
        drawn = [part.draw(min(max(at_once, 8), MOST_DRAWS)) for part in self.parts]
        yield {name: own - own.mean(0) + self.centre[name] for some in drawn for name, own in some.items()}
