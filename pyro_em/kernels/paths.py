"""Chains in log space, one step after another. Nothing here can underflow.

Series lie end to end, and `edges` has the first step of each, then the end. Each step has a kind, which picks the
matrix of log-weights that leads to it; before a first step, every state has weight 1.
"""

import math
from typing import Any

from .rows import inner_kernel, kernel

_SMALL = 1e-250  # a sum of products below this may have lost terms, and is done again in logarithms


@inner_kernel
def _arrive(before: Any, weights: Any, logs: Any, matrix: Any, state: int, parents: Any) -> float:
    """The log-weight of reaching a state. `parents` gets the probabilities of the states that it came from."""
    total, top = 0.0, 0.0
    for i in range(len(before)):
        parents[i] = weights[i] * matrix[i, state]
        total += parents[i]
    if not _SMALL < total < 1 / _SMALL:
        total, top = 0.0, -math.inf
        for i in range(len(before)):
            top = max(top, before[i] + logs[i, state])
        for i in range(len(before)):
            parents[i] = math.exp(before[i] + logs[i, state] - top)
            total += parents[i]
    for i in range(len(before)):
        parents[i] /= total
    return top + math.log(total)


@inner_kernel
def _load(filtered: Any, step: int, is_first: bool, before: Any, weights: Any) -> None:
    for i in range(len(before)):
        before[i] = 0.0 if is_first else filtered[step - 1, i]
        weights[i] = math.exp(before[i])


@kernel
def forward(scores: Any, kinds: Any, logs: Any, matrices: Any, edges: Any, terms: Any, scratch: Any) -> None:
    """Turn `scores` (steps, states) into filtered log-probabilities. `terms` gets each step's part of the total."""
    before, weights, parents = scratch[0], scratch[1], scratch[2]
    for series in range(len(edges) - 1):
        for step in range(edges[series], edges[series + 1]):
            _load(scores, step, step == edges[series], before, weights)
            top, mass = -math.inf, 0.0
            for j in range(len(before)):
                scores[step, j] += _arrive(before, weights, logs[kinds[step]], matrices[kinds[step]], j, parents)
                top = max(top, scores[step, j])
            for j in range(len(before)):
                mass += math.exp(scores[step, j] - top)
            terms[step] = top + math.log(mass)
            for j in range(len(before)):
                scores[step, j] = scores[step, j] - top - math.log(mass)


@kernel
def backward(
    filtered: Any, kinds: Any, logs: Any, matrices: Any, edges: Any, weights: Any, moves: Any, scratch: Any
) -> None:
    """Turn filtered log-probabilities into posterior probabilities times each series' weight, and add up `moves`."""
    before, linear, parents, earlier = scratch[0], scratch[1], scratch[2], scratch[3]
    for series in range(len(edges) - 1):
        for step in range(edges[series + 1] - 1, edges[series] - 1, -1):
            for j in range(len(before)):
                last = step == edges[series + 1] - 1
                filtered[step, j] = weights[series] * math.exp(filtered[step, j]) if last else earlier[j]
                earlier[j] = 0.0
            _load(filtered, step, step == edges[series], before, linear)
            for j in range(len(before)):
                if filtered[step, j] != 0:
                    _arrive(before, linear, logs[kinds[step]], matrices[kinds[step]], j, parents)
                    for i in range(len(before)):
                        earlier[i] += filtered[step, j] * parents[i]
                        moves[kinds[step], i, j] += filtered[step, j] * parents[i]


@kernel
def sample(
    filtered: Any, kinds: Any, logs: Any, matrices: Any, edges: Any, noise: Any, paths: Any, scratch: Any
) -> None:
    """Complete `paths` (steps, draws) backwards from the last step of each series. `noise` is uniform."""
    before, weights, parents = scratch[0], scratch[1], scratch[2]
    for series in range(len(edges) - 1):
        for step in range(edges[series + 1] - 1, edges[series], -1):
            _load(filtered, step, False, before, weights)
            for draw in range(paths.shape[1]):
                _arrive(before, weights, logs[kinds[step]], matrices[kinds[step]], paths[step, draw], parents)
                left = noise[step, draw]
                for i in range(len(before)):
                    if parents[i] > 0 and left >= 0:
                        paths[step - 1, draw] = i
                        left -= parents[i]


@kernel
def viterbi(scores: Any, kinds: Any, logs: Any, edges: Any, path: Any, totals: Any, scratch: Any) -> None:
    """The likeliest `path`, and its log-weight for each series. `scores` is overwritten."""
    best, states = scratch[0], scores.shape[1]
    for series in range(len(edges) - 1):
        for step in range(edges[series], edges[series + 1]):
            matrix, top = logs[kinds[step]], -math.inf
            for j in range(states):
                best[j] = -math.inf
            for i in range(states):
                before = 0.0 if step == edges[series] else scores[step - 1, i]
                for j in range(states):
                    own = before + matrix[i, j]
                    best[j] = own if own > best[j] else best[j]
            for j in range(states):
                top = max(top, scores[step, j] + best[j])
            for j in range(states):
                scores[step, j] = scores[step, j] + best[j] - top
            totals[series] += top
        for step in range(edges[series + 1] - 1, edges[series] - 1, -1):
            top, last = -math.inf, step == edges[series + 1] - 1
            for i in range(states):
                own = scores[step, i] + (0.0 if last else logs[kinds[step + 1], i, path[step + 1]])
                if own > top:
                    top, path[step] = own, i
