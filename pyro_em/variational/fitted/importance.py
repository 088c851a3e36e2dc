"""The log-likelihood by importance sampling, with the guide as the proposal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..elbo import picks
from ..elbo.scoring import Wanted
from .answers import Answers

LEAST_DRAWS, MOST_DRAWS = 100, 2000
_BLOCKS = 4


class Likelihood(NamedTuple):
    """For each row: the estimate, its variance, and how much it rose from a quarter of the draws to all of them."""

    pointwise: Tensor
    variance: Tensor
    drift: Tensor

    def error(self, frequencies: Tensor) -> float:
        """The Monte Carlo error of the total. The drift stands for the remaining bias, which does not average out."""
        variance, drift = (part.nan_to_num(0.0, 0.0, 0.0) for part in (self.variance, self.drift))
        return math.sqrt(float(frequencies.square() @ variance + (frequencies @ drift) ** 2))


def log_likelihood(answers: Answers, draws: int | None = None) -> Likelihood:
    """Listed latents are summed out, and the others are drawn from the guide, with its tails made heavier."""
    each = (draws or answers.affordable(LEAST_DRAWS, MOST_DRAWS)) // _BLOCKS if answers.pair.sampled else 1
    # Half of a row's draws should be the guide's own throughout, however many places its latents have.
    places = sum(
        math.prod(p.size for p in site.plates) for site in answers.layout.latents if site.name in answers.pair.sampled
    )
    share = 0.5 / max(1, places / answers.pair.program.rows)
    way = {"wanted": Wanted.WEIGHTS, "adjust": lambda site, _: picks.widen(site, share)}
    parts = []
    for batch in answers.chunks():
        stream = answers.repeat(lambda terms: [terms.log_weights()], each * _BLOCKS, batch, **way)
        sums = torch.stack(
            [_power_sums(torch.stack([next(stream)[0] for _ in range(each)])) for _ in range(_BLOCKS)], 1
        )
        pointwise, variance = _log_mean(sums.logsumexp(1), each * _BLOCKS)
        parts.append((pointwise, variance, pointwise - _log_mean(sums, each)[0].mean(0)))
    pointwise, variance, drift = (torch.cat(same) for same in zip(*parts, strict=True))
    scale = 1.0 if answers.layout.common_scale is None else answers.layout.common_scale
    return Likelihood(pointwise * scale, variance * scale**2, drift * scale)


def _power_sums(log_weights: Tensor) -> Tensor:
    """log Σw and log Σw² over dimension 0."""
    return torch.stack([log_weights.logsumexp(0), (2 * log_weights).logsumexp(0)])


def _log_mean(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """log E[w] and its variance, by the delta method. The log of a mean is low by half that variance."""
    variance = ((sums[1] - 2 * sums[0]).exp() - 1 / count).nan_to_num(0.0).clamp(min=0)
    return sums[0] - math.log(count) + variance / 2, variance
