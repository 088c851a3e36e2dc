"""The whole E-step for hidden chains: score, forward, backward and sum, on TILE pieces of series side by side.

The rows are laid out as for `rows.e_step`, and scored and summed by the same code. A tile is one step of every piece in
a group. Each row has a kind, which picks the matrix that leads to it. A state may have `inner` sub-states, such as
the components of a mixture, on which the next step does not depend.

Probabilities are scaled, and held above FLOOR. That adds mass to the states that would have underflowed, and the share
of the posterior that it can reach is FLOOR / overlap. So the result is exact unless the least overlap is tiny.
"""

from typing import Any

from .rows import IMPOSSIBLE, TILE, inner_kernel, kernel, score, score_codes, sum_codes, sum_features
from .simd import choose, exp, full, load, log, maximum, minimum, store

FLOOR, LEAST_OVERLAP, LEAST_SHARE = 1e-140, 1e-70, 1e-60
BLOCK = 16  # steps whose sums are taken together


@inner_kernel
def _emit(scores: Any, offsets: Any, row: int, emitted: Any) -> Any:
    """The exponentials of a tile's scores, less their top, which is returned."""
    top = full(-1e308, TILE)
    for line in range(len(emitted)):
        own = load(scores, line * TILE, TILE)
        if len(offsets):
            own = own + maximum(full(IMPOSSIBLE, TILE), load(offsets, line * offsets.shape[1] + row, TILE))
            store(scores, line * TILE, own)
        top = maximum(own, top)
    for line in range(len(emitted)):
        store(emitted, line * TILE, exp(load(scores, line * TILE, TILE) - top))
    return top


@inner_kernel
def _emission(emitted: Any, state: int, inner: int) -> Any:
    total = load(emitted, state * inner * TILE, TILE)
    for line in range(state * inner + 1, (state + 1) * inner):
        total = total + load(emitted, line * TILE, TILE)
    return total


@inner_kernel
def _times_by_lane(vectors: Any, matrices: Any, kinds: Any, states: int, forward: bool, result: Any) -> None:
    for lane in range(TILE):
        matrix = matrices[kinds[lane]]
        for i in range(states):
            total = 0.0
            for j in range(states):
                total += vectors[j, lane] * (matrix[j, i] if forward else matrix[i, j])
            result[i, lane] = total


@inner_kernel
def _normalised(values: Any, states: int, real: Any, otherwise: Any, result: Any) -> Any:
    """Floor and normalise in the lanes that are real. Returns the mass."""
    mass = full(0.0, TILE)
    for state in range(states):
        mass = mass + maximum(full(FLOOR, TILE), load(values, state * TILE, TILE))
    factor = full(1.0, TILE) / mass
    for state in range(states):
        own = maximum(full(FLOOR, TILE), load(values, state * TILE, TILE)) * factor
        store(result, state * TILE, choose(real, own, load(otherwise, state * TILE, TILE)))
    return mass


@inner_kernel
def _share(alpha: Any, beta: Any, emitted: Any, states: int, inner: int, weight: Any, shares: Any) -> None:
    """The posterior of one step, times the weights."""
    mass = full(0.0, TILE)
    for state in range(states):
        mass = mass + load(alpha, state * TILE, TILE) * load(beta, state * TILE, TILE)
    factor = full(1.0, TILE) / mass
    for state in range(states):
        own = load(alpha, state * TILE, TILE) * load(beta, state * TILE, TILE) * factor
        own = choose(own - LEAST_SHARE, own * weight, own * 0.0)  # what the floor put in is taken out
        if inner == 1:
            store(shares, state * TILE, own)
            continue
        own = own / maximum(_emission(emitted, state, inner), 1e-300)
        for line in range(state * inner, (state + 1) * inner):
            store(shares, line * TILE, own * load(emitted, line * TILE, TILE))


@inner_kernel
def _copy(source: Any, target: Any, lines: int) -> None:
    for line in range(lines):
        store(target, line * TILE, load(source, line * TILE, TILE))


@kernel
def forward_backward(
    columns: Any,  # these eight are as for `rows.e_step`, but `natural`, `table` and `offsets` are for each start
    pairs: Any,
    codes: Any,
    weights: Any,
    natural: Any,
    table: Any,
    offsets: Any,
    features: int,
    matrices: Any,  # (starts, kinds, states, states), padded to an even size: from a state to the next, at most 1
    scales: Any,  # (starts, kinds): the logarithm of what was divided out of each
    kinds: Any,  # (tiles, TILE)
    common: Any,  # (tiles,): the kind of all the rows in a tile, or -1
    bounds: Any,  # (groups, 2): the tiles to pass over
    singles: Any,  # pairs that make a feature of each state: (state, states), padded to a multiple of 4
    ahead: Any,  # (starts, groups, states, TILE): the forward message into each piece, and then the one out of it
    behind: Any,  # likewise the backward message; empty for a forward pass alone
    results: Any,  # (starts, groups, 2, TILE): each piece's log-likelihood, and its least overlap
    shares_out: Any,  # like `offsets`, unless empty
    summing: bool,
    first: int,  # among starts × groups
    last: int,
    emitted: Any,  # scratch, (longest piece, states × inner, TILE)
    alphas: Any,  # scratch, (longest piece + 1, states + 1, TILE), with 1 in the last line
    shares: Any,  # scratch, as in `rows.e_step`, for BLOCK tiles
    arrivals: Any,  # scratch, (BLOCK + 3, states + 1 or more, TILE), zeroed; the last three have 1 in line `states`
    sums: Any,  # like `natural`, zeroed
    counts: Any,  # like `table`, zeroed
    moves: Any,  # (starts, kinds, next state, state), zeroed: times the matrices, they are the expected transitions
) -> None:
    """Pass over the groups `first` to `last`."""
    states, lines = ahead.shape[2], emitted.shape[1]
    inner = lines // states
    beta, vectors, product = arrivals[BLOCK], arrivals[BLOCK + 1], arrivals[BLOCK + 2]
    for item in range(first, last):
        start, group = item // len(bounds), item % len(bounds)
        low, high = bounds[group, 0], bounds[group, 1]
        total, least = full(0.0, TILE), full(1.0, TILE)
        _copy(ahead[start, group], alphas[0], states)
        for tile in range(low, high):
            step, real = tile - low, load(columns[tile], 0, TILE)
            score(columns[tile], pairs[:features], natural[start], shares[0])
            if codes.shape[1]:
                score_codes(codes[tile], table[start], shares[0])
            top = _emit(shares[0], offsets[start], tile * TILE, emitted[step])
            if common[tile] >= 0:
                score(alphas[step], singles[:states], matrices[start, common[tile]].T, product)
                top = top + scales[start, common[tile]]
            else:
                _times_by_lane(alphas[step], matrices[start], kinds[tile], states, True, product)
                for lane in range(TILE):
                    vectors[0, lane] = scales[start, kinds[tile, lane]]
                top = top + load(vectors, 0, TILE)
            for state in range(states):
                store(product, state * TILE, load(product, state * TILE, TILE) * _emission(emitted[step], state, inner))
            mass = _normalised(product, states, real, alphas[step], alphas[step + 1])
            total = total + choose(real, top + log(mass) + mass * 0.0, real)  # the product passes NaN on
        _copy(alphas[high - low], ahead[start, group], states)
        store(results[start, group], 0, total)
        if not len(behind):
            continue

        _copy(behind[start, group], beta, states)
        end = high
        while end > low:
            begin = end - 1
            while begin > max(low, end - BLOCK) and common[begin - 1] == common[end - 1]:
                begin -= 1
            for tile in range(end - 1, begin - 1, -1):
                step, real = tile - low, load(columns[tile], 0, TILE)
                weight = load(weights, tile * TILE, TILE) if len(weights) else real
                _share(alphas[step + 1], beta, emitted[step], states, inner, weight, shares[tile - begin])
                for line in range(shares_out.shape[1]):
                    place = line * shares_out.shape[2] + tile * TILE
                    store(shares_out[start], place, load(shares[tile - begin], line * TILE, TILE))
                for state in range(states):
                    own = load(beta, state * TILE, TILE) * _emission(emitted[step], state, inner)
                    store(vectors, state * TILE, own)
                if common[tile] >= 0:
                    score(vectors, singles[:states], matrices[start, common[tile]], product)
                else:
                    _times_by_lane(vectors, matrices[start], kinds[tile], states, False, product)
                overlap = full(1e-300, TILE)
                for state in range(states):
                    overlap = overlap + load(alphas[step], state * TILE, TILE) * load(product, state * TILE, TILE)
                least = minimum(least, choose(real, overlap, least))
                _normalised(product, states, real, beta, beta)
                if not summing:
                    continue
                weight = weight / overlap
                for state in range(states):
                    store(arrivals[tile - begin], state * TILE, load(vectors, state * TILE, TILE) * weight)
                if codes.shape[1]:
                    sum_codes(codes[tile], shares[tile - begin], counts[start])
                for lane in range(TILE if common[tile] < 0 else 0):
                    own_moves = moves[start, kinds[tile, lane]]
                    for j in range(states):
                        for i in range(states):
                            own_moves[j, i] += arrivals[tile - begin, j, lane] * alphas[step, i, lane]
            if summing:
                sum_features(columns[begin:end], pairs, shares, sums[start])
                if common[begin] >= 0:
                    sum_features(alphas[begin - low : end - low], singles, arrivals, moves[start, common[begin]])
            end = begin
        _copy(beta, behind[start, group], states)
        store(results[start, group], TILE, least)
