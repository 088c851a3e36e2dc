"""What amortization costs: the gain in the ELBO when each row's q is tuned on its own, within the guide's family."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td

from ...posteriors.listed import Listed, state_of
from ...program import Site
from ...program.drawing import expanded
from ..elbo.batches import Batch
from ..elbo.divergence import is_point_mass
from ..elbo.grid import NEVER
from ..elbo.pair import Way
from ..elbo.splitting import chunk_size
from ..loop.objective import gradients_of
from ..loop.optimisers import Adam
from ..replay.capture import Captured
from .answers import Answers

RATE = 0.1
Offset = Callable[[Tensor], Tensor]  # gives the next offset, in the shape of its argument


def amortization_gap(answers: Answers, frequencies: Tensor) -> float:
    """The total gain. Where the data are large it is scaled up from a random sample of the rows."""
    steps, rows = 300, answers.layout.rows
    count = max(256, rows * answers.affordable(0, steps, 1e11) // steps)
    sample = torch.randperm(rows)[:count] if count < rows and answers.batcher.style else None
    batches = answers.batcher.chunks(chunk_size(answers.pair), sample)
    shares = frequencies.expand(rows)
    gain = sum(_gain(answers, b, shares if b.rows is None else shares[b.rows], steps) for b in batches)
    return gain if sample is None else gain * rows / count


def _gain(answers: Answers, batch: Batch, frequencies: Tensor, steps: int) -> float:
    offsets = _Offsets()
    way = Way(adjust=offsets.adjust)

    def bound(scored: bool = False) -> Tensor:
        return answers.pair.evaluate(answers.values, batch, way).bound(scored=scored).over(frequencies)

    def average() -> float:
        draws = answers.affordable(16, 256, 1e10, len(frequencies)) if answers.pair.sampled else 1
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)  # the same noise before and after, so that most of it cancels
            estimate = Captured(lambda: [bound()], owners=answers.pair.owners)
            return sum(float(estimate()[0]) for _ in range(draws)) / draws

    before = average()
    leaves = {str(key): leaf.requires_grad_() for key, leaf in offsets.leaves.items()}
    if not leaves:
        return 0.0
    moving = list(leaves.values())
    gradients = Captured(lambda: gradients_of(bound(True), moving), moving, answers.pair.owners)
    optimiser = Adam(leaves, lambda: dict.fromkeys(leaves, torch.tensor(RATE)))
    optimiser.refresh()
    if not answers.pair.sampled:
        for step in range(steps):
            optimiser.step(gradients(), min(1.0, 1.3 * (1 - step / steps)) ** 2)
        return average() - before

    def mean_iterate(count: int, rate: float) -> list[Tensor]:
        means = [torch.zeros_like(leaf) for leaf in moving]
        for _ in range(count):
            optimiser.step(gradients(), rate)
            for mean, leaf in zip(means, moving, strict=True):
                mean.add_(leaf.detach(), alpha=1 / count)
        return means

    def average_at(point: list[Tensor]) -> float:
        for leaf, value in zip(moving, point, strict=True):
            leaf.detach().copy_(value)
        return average()

    # Noisy gradients leave the mean of n iterates short of the best q by a multiple of 1/n, which is extrapolated away.
    _, first, second = mean_iterate(steps // 5, 1.0), *(mean_iterate(2 * steps // 5, 0.5) for _ in range(2))
    both = [(one + other) / 2 for one, other in zip(first, second, strict=True)]
    return 2 * average_at(both) - (average_at(first) + average_at(second)) / 2 - before


class _Offsets:
    """A shift for each argument of each of the guide's distributions, each place and each earlier listed state."""

    def __init__(self) -> None:
        self.leaves: dict[tuple[str, int], Tensor] = {}

    def adjust(self, site: Site, before: Mapping[Site, Tensor]) -> None:
        context, count = torch.zeros(1, dtype=torch.long), 1
        for earlier, state in before.items():
            context = context * len(earlier.states) + state_of(earlier.states, state).reshape(1)
            count *= len(earlier.states)
        position = iter(range(1000))

        def offset(like: Tensor) -> Tensor:
            key = site.name, next(position)
            if key not in self.leaves:
                self.leaves[key] = torch.zeros(count, *like.shape)
            return self.leaves[key].index_select(0, context)[0]

        if not is_point_mass(site):
            site.distribution = _shifted(expanded(site), offset)


def _shifted(q: Any, offset: Offset) -> Any:
    """Another member of the same family. Gaussians move in units of their own spread."""
    if isinstance(q, td.Independent):
        return dist.Independent(_shifted(q.base_dist, offset), q.reinterpreted_batch_ndims)
    if isinstance(q, td.TransformedDistribution):
        return dist.TransformedDistribution(_shifted(q.base_dist, offset), q.transforms)
    if isinstance(q, td.Normal):
        return dist.Normal(q.loc + q.scale * offset(q.loc), q.scale * offset(q.scale).exp())
    if isinstance(q, td.MultivariateNormal):
        tril = q.scale_tril @ (offset(q.scale_tril).tril(-1) + offset(q.loc).exp().diag_embed())
        return dist.MultivariateNormal(q.loc + (q.scale_tril @ offset(q.loc)[..., None])[..., 0], scale_tril=tril)
    if isinstance(q, Listed | td.Categorical | td.OneHotCategorical | td.Bernoulli):
        logits = torch.where(q.probs == 0, NEVER, q.logits + 3 * offset(q.logits))
        if isinstance(q, td.Bernoulli):
            return dist.Bernoulli(logits=torch.where(q.probs == 1, -NEVER, logits))
        return Listed(q.states, logits) if isinstance(q, Listed) else type(q)(logits=logits)
    arguments = {}
    for name, constraint in q.arg_constraints.items():
        try:
            transform = td.transform_to(constraint)
        except NotImplementedError:
            return q
        free = transform.inv(getattr(q, name))
        arguments[name] = transform(free + offset(free))
    try:
        return type(q)(**arguments)
    except (TypeError, ValueError):  # its constructor takes other arguments than it holds
        return q
