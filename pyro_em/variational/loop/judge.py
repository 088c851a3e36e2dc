"""Score the objective steadily enough to tell whether a round of steps has gained."""

import copy
import math

import torch
from torch import Tensor

from ..elbo.splitting import chunk_size
from .objective import Elbo, Objective

# A score is averaged over this many draws of a row's latents, so that its noise is small: with networks, and without.
SCORED_DRAWS, CHEAP_DRAWS = 2000, 16_000


class Judge:
    """The objective on the same rows and with the same noise each time, so that small gains show."""

    def __init__(self, objective: Objective, rows: Tensor | None) -> None:
        self.objective, pair = objective, objective.pair
        self.batches = list(objective.batcher.chunks(chunk_size(pair), rows))
        count = pair.layout.rows if rows is None else len(rows)
        cheap = not pair.layout.network_weights and isinstance(objective, Elbo)
        self.draws = min(math.ceil((CHEAP_DRAWS if cheap else SCORED_DRAWS) / count), 32) if pair.sampled else 1
        self.seed = 0

    def afresh(self) -> "Judge":
        """With other noise, since the best point was chosen to suit this noise."""
        other = copy.copy(self)
        other.seed = 1
        return other

    def __call__(self) -> float:
        with self.objective.pair.trial():
            torch.default_generator.manual_seed(self.seed)
            try:
                scores = [self.objective.estimate(batch) for batch in self.batches for _ in range(self.draws)]
            except torch.linalg.LinAlgError:
                return -math.inf
        return sum(scores) / len(scores) if all(map(math.isfinite, scores)) else -math.inf
