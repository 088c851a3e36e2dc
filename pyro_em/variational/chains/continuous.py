"""An amortized q that follows a chain of continuous latents.

Every site gives residuals, which are made linear in the path. The encoder gives each one a weight and a target at each
step, and q is the Gaussian whose log-density is −½ Σ (weight × (residual − target))². So q has the model's own
dependence between steps, and its family holds the posterior of any linear-Gaussian chain.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import DataError
from ...planning.priors import Priors
from ...program import Program
from ...program.templates import Irregular
from ..elbo.batches import Batch
from ..elbo.grid import added
from ..elbo.pair import Proposal, Way
from ..elbo.scoring import Wanted
from ..elbo.terms import Terms
from .banded import Pattern, Solution
from .encoder import StepEncoder, kinds_of
from .path import PATH, Path, Thread
from .residuals import Residuals
from .whole import RowTerms, Simulator, WholePair

# Where a residual is not linear, it is made so at the encoder's guess, and then again at each q's mean.
PASSES, SECANT = 3, 1e-3
# Draws in one evaluation: as many pairs of opposite noise as give about this many entries.
ENTRIES, MOST_PAIRS = 2000, 4
# Beyond these, a step would take seconds: replays of the model for one slope, and multiplications in one solution.
MOST_DIRECTIONS, MOST_WORK = 256, 1e9

Numbers = dict[Thread, Tensor]  # of shape (members, places, log weight and target and, for a latent, guess; residuals)


class ChainPair(WholePair):
    """A model whose latents are all continuous and in chains. Raises `Irregular` for any other."""

    @torch.no_grad()
    def __init__(self, program: Program, encoder: StepEncoder | None = None) -> None:
        self.path = path = Path(program)
        self.rules = {thread: Residuals(path, thread) for thread in path.threads if thread.columns.numel()}
        initial = {name: item.value for name, item in program.parameters.items()}
        counts = {thread: own.shape[-1] for thread, own in self._residuals(initial, torch.zeros(2, path.size)).items()}
        self.kinds = dict(zip(counts, kinds_of(list(counts), list(counts.values())), strict=True))
        self.shapes = {thread: (2 + thread.is_latent, count) for thread, count in counts.items()}
        outputs = {self.kinds[thread]: parts * count for thread, (parts, count) in self.shapes.items()}
        self.encoder = encoder or StepEncoder.of(path, self.kinds, outputs)
        self._require_known_kinds()
        self.features = self.encoder.features(path, self.kinds)
        self.directions, self.direction_of = _directions(path)
        places = max(thread.columns.shape[-1] for thread in counts)
        lines = [_padded(thread.columns, places)[:, :, None].expand(-1, -1, counts[thread], -1) for thread in counts]
        self.pattern = Pattern(torch.cat([own.flatten(0, 2) for own in lines]), path.size)
        if len(self.directions) > MOST_DIRECTIONS or len(self.pattern.columns) * self.pattern.width**2 > MOST_WORK:
            raise Irregular
        self.own = {t: torch.stack([path.index[site.name] for site in t.members]) for t in counts if t.is_latent}
        self.row_of = torch.zeros(path.size, dtype=torch.long)
        for thread, index in self.own.items():
            self.row_of[thread.arranged(index)] = thread.rows[..., None]
        self.linear = self._is_linear(program)
        self._priors = Priors(program, program.priors) if program.priors else None
        self._simulator = Simulator(path.recording, [thread.site for thread in path.threads], len(path.neighbours))
        super().__init__(program, Proposal(names=tuple(path.index), parameters=self.encoder.parameters()))

    def on(self, program: Program) -> "ChainPair":
        try:
            return ChainPair(program, self.encoder)
        except Irregular:
            raise DataError(
                program.sites[-1].name, "on this data the model is not a chain like the one fitted. Pass longer series."
            ) from None

    def evaluate(self, values: Mapping[str, Tensor], batch: Batch | None = None, way: Way | None = None) -> Terms:
        way, numbers = way or Way(), self.numbers(values)
        if way.wanted is Wanted.WEIGHTS:
            noise = torch.randn(len(self.pattern.columns), 1)
        else:
            noise = torch.randn(len(self.pattern.columns), min(max(ENTRIES // self.path.size, 1), MOST_PAIRS))
            noise = torch.cat([noise, -noise], 1)
            numbers = numbers if way.adjust is None else {t: _adjusted(t, own, way) for t, own in numbers.items()}
        q, zeros = self.solve(values, numbers, noise), torch.zeros(self.program.rows)
        log_q = (q.log_q - self.path.constrained(q.draws)[1]).mean(0)
        data, divergence = dict[str, Tensor](), dict[str, Tensor]()
        with pyro.validation_enabled(False):
            for thread, log_p in zip(self.path.threads, self.path.log_densities(values, q.draws), strict=True):
                terms = log_p.mean(0)
                if thread.is_latent:
                    terms = log_q[thread.arranged(self.own[thread])].sum(-1) - terms
                by_row = zeros.index_add(0, thread.rows.flatten(), terms.flatten())
                (divergence if thread.is_latent else data)[thread.site.name] = by_row
        penalty = {"prior": self._priors({k: v[None] for k, v in values.items()})[0]} if self._priors else {}
        return RowTerms(self.grid, data=data, divergence=divergence, penalty=penalty)

    def numbers(self, values: Mapping[str, Tensor]) -> Numbers:
        """What the encoder gives each thread."""
        found = self.encoder(values, self.features)
        return {
            thread: found[kind][thread.slots].unflatten(-1, self.shapes[thread])
            if kind in found
            else torch.zeros(*thread.slots.shape, *self.shapes[thread])
            for thread, kind in self.kinds.items()
        }

    def solve(self, values: Mapping[str, Tensor], numbers: Numbers, noise: Tensor) -> Solution:
        """q, with a draw for each column of `noise`."""
        point = torch.zeros(self.path.size)
        if not self.linear:
            for thread, index in self.own.items():
                point = point.index_put((thread.arranged(index),), numbers[thread][:, :, 2])
            for _ in range(PASSES - 1):
                point = self.pattern.solve(*self._linearised(values, numbers, point), noise[:, :0]).mean
        return self.pattern.solve(*self._linearised(values, numbers, point), noise)

    def simulated_score(self, values: Mapping[str, Tensor]) -> Tensor:
        numbers = self.numbers(values)
        with torch.no_grad():
            path = self.path.constrained(
                self.solve(values, numbers, torch.randn(len(self.pattern.columns), 1)).draws[0]
            )
        scores = []
        for own in numbers.values():  # a target's unit is the deviation that its weight stands for
            noise = torch.randn(own.shape)
            scores += [(own * noise).sum() + (own[:, :, 1] * own[:, :, 0].detach().expm1() * noise[:, :, 1]).sum()]
        return self._simulator({**values, PATH: path[0]}) + added(scores) / len(self.path.neighbours) ** 0.5

    def _linearised(self, values: Mapping[str, Tensor], numbers: Numbers, point: Tensor) -> tuple[Tensor, Tensor]:
        """R and r, for which the weighted residuals are about R u − r near the point."""
        step, lines, targets = 1.0 if self.linear else SECANT, [], []
        for thread, found in self._residuals(values, point + step * pad(self.directions, (0, 0, 1, 0))).items():
            changes = ((found[1:] - found[0]) / step).movedim(0, -1)
            slopes = changes.take_along_dim(self.direction_of[thread.columns][:, :, None], -1)
            weight, target = numbers[thread][:, :, 0].exp(), numbers[thread][:, :, 1] - found[0]
            target = target if self.linear else target + (slopes * point[thread.columns][:, :, None]).sum(-1)
            lines.append(pad(weight[..., None] * slopes, (0, self.pattern.columns.shape[1] - slopes.shape[-1])))
            targets.append((weight * target).flatten())
        return torch.cat([own.flatten(0, 2) for own in lines]), torch.cat(targets)

    def _residuals(self, values: Mapping[str, Tensor], paths: Tensor) -> dict[Thread, Tensor]:
        with pyro.validation_enabled(False):
            found = self.path.over(
                values, paths, lambda t, site, free: self.rules[t](site, free) if t in self.rules else None
            )
        return {self.path.threads[position]: own for position, own in found.items()}

    def _is_linear(self, program: Program) -> bool:
        """By trial. A wrong answer would only make q worse: the bound is always the model's own."""
        generator = torch.Generator().manual_seed(0)
        values = program.nudged(generator)
        ends = torch.randn(3, self.path.size, generator=generator) * torch.tensor([[1.0], [3.0], [0.0]])
        found = self._residuals(values, torch.cat([ends, ends.sum(0, keepdim=True)])).values()
        return all((own[0] + own[1] - own[2] - own[3]).abs().max() <= 1e-9 * own.abs().max() for own in found)

    def _require_known_kinds(self) -> None:
        for thread, kind in self.kinds.items():
            if kind not in self.encoder.outputs and not self.rules[thread].self_contained:
                raise DataError(
                    thread.site.name,
                    "the training data had no site of this kind and size in its chain, so the encoder has nothing for "
                    "it. Fit the model to data that has one.",
                )


def _padded(columns: Tensor, places: int) -> Tensor:
    return torch.cat([columns, columns[..., :1].expand(-1, -1, places - columns.shape[-1])], -1)


def _adjusted(thread: Thread, numbers: Tensor, way: Way) -> Tensor:
    """The numbers, after `way.adjust` has changed the Normal that each weight and target stand for."""
    assert way.adjust is not None
    normal: Any = dist.Normal(numbers[:, :, 1], numbers[:, :, 0].neg().exp(), validate_args=False)
    way.adjust(site := replace(thread.site, distribution=normal, shape=tuple(normal.batch_shape)), {})
    changed = torch.stack([-site.distribution.scale.log(), site.distribution.loc], 2)
    return torch.cat([changed, numbers[:, :, 2:]], 2)


def _directions(path: Path) -> tuple[Tensor, Tensor]:
    """A few paths of 0 and 1 that show every slope, as no site depends on two entries of one; and each entry's path."""
    met: dict[int, set[int]] = {}
    firsts = [own.reshape(thread.columns.shape[1], -1) for thread in path.threads for own in thread.columns]
    for columns in firsts:  # all the places of a series are alike
        for column in (together := columns[0].tolist()):
            met.setdefault(column, set()).update(together)
    colours: dict[int, int] = {}
    for column in sorted(met):
        taken = {colours.get(other) for other in met[column]}
        colours[column] = next(colour for colour in itertools.count() if colour not in taken)
    direction = torch.zeros(path.size, dtype=torch.long)
    for columns in firsts:
        direction[columns] = torch.tensor([colours[column] for column in columns[0].tolist()], dtype=torch.long)
    return (direction == torch.arange(int(direction.max()) + 1)[:, None]).double(), direction
