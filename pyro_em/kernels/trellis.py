"""One start's chains in log space, and the questions that can be put to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from . import paths


@dataclass(frozen=True)
class Trellis:
    """The arrays that `paths` describes. Log-weights are finite."""

    scores: np.ndarray  # (steps, states)
    kinds: np.ndarray
    logs: np.ndarray  # (kinds, state, next state)
    edges: np.ndarray

    @cached_property
    def _moves(self) -> tuple[np.ndarray, ...]:
        with np.errstate(over="ignore"):
            return self.kinds, self.logs, np.exp(self.logs), self.edges

    def _scratch(self) -> np.ndarray:
        return np.empty((4, self.scores.shape[1]))

    @cached_property
    def forward(self) -> tuple[np.ndarray, np.ndarray]:
        """The filtered log-probabilities, and each step's log-likelihood given the earlier ones."""
        filtered, terms = self.scores.copy(), np.empty(len(self.scores))
        paths.forward(filtered, *self._moves, terms, self._scratch())
        return filtered, terms

    def smoothed(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior probabilities and the expected moves of each kind, times each series' weight."""
        shares, moves = self.forward[0].copy(), np.zeros(self.logs.shape)
        paths.backward(shares, *self._moves, weights, moves, self._scratch())
        return shares, moves

    def best(self) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest path, and its log-weight in each series."""
        path, totals = np.zeros(len(self.scores), np.int64), np.zeros(len(self.edges) - 1)
        paths.viterbi(self.scores.copy(), self.kinds, self.logs, self.edges, path, totals, self._scratch())
        return path, totals

    def sample(self, last: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Paths (steps, draws) that end in the states `last` (series, draws)."""
        drawn = np.zeros(noise.shape, np.int64)
        drawn[self.edges[1:] - 1] = last
        paths.sample(self.forward[0], *self._moves, noise, drawn, self._scratch())
        return drawn
