"""The whole E-step for independent rows: score, normalise and sum, on one block of rows while it is in cache.

The kernel knows no family. A row has dense columns, of which column 0 is 1, and sparse codes. Feature f is the product
of columns `pairs[f]`, formed in registers and never stored. With states of all starts along one axis,

    score[state] = Σ_f natural[state, f] · feature[f] + Σ_codes table[code, state] + offset[state]

and the sums of each feature and code, weighted by the softmax of each start's scores, come back.
"""

from typing import Any

from numba import njit

from .simd import LANES, choose, exp, full, load, log, maximum, minimum, store, totals, transpose

TILE = 4 * LANES  # rows side by side: columns are stored as (tiles, columns, TILE)
IMPOSSIBLE = -1e200  # stands for log 0, since 0 × −inf is NaN

# Kernels allocate nothing, so they do without reference counts, which would cost an atomic operation for each view.
kernel = njit(nogil=True, cache=True, error_model="numpy", _nrt=False)
inner_kernel = njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, _nrt=False, forceinline=True)


@inner_kernel
def score(tile: Any, pairs: Any, natural: Any, scores: Any) -> None:
    """scores = natural @ features, four states at a time and then two."""
    state = 0
    while state + 4 <= len(natural):
        a = b = c = d = full(0.0, TILE)
        for f in range(len(pairs)):
            feature = load(tile, pairs[f, 0] * TILE, TILE) * load(tile, pairs[f, 1] * TILE, TILE)
            a, b = a + feature * natural[state, f], b + feature * natural[state + 1, f]
            c, d = c + feature * natural[state + 2, f], d + feature * natural[state + 3, f]
        store(scores, state * TILE, a)
        store(scores, (state + 1) * TILE, b)
        store(scores, (state + 2) * TILE, c)
        store(scores, (state + 3) * TILE, d)
        state += 4
    if state < len(natural):
        a = b = full(0.0, TILE)
        for f in range(len(pairs)):
            feature = load(tile, pairs[f, 0] * TILE, TILE) * load(tile, pairs[f, 1] * TILE, TILE)
            a, b = a + feature * natural[state, f], b + feature * natural[state + 1, f]
        store(scores, state * TILE, a)
        store(scores, (state + 1) * TILE, b)


@inner_kernel
def score_codes(codes: Any, table: Any, scores: Any) -> None:
    """Add each row's lines of the table. States lie across the lanes there, so the result is turned over."""
    width = table.shape[1]
    by_row, by_state = width * TILE, (width + LANES) * TILE  # spare room after the scores
    for state in range(0, width, LANES):
        for row in range(0, TILE, 4):
            a = b = c = d = full(0.0, LANES)
            for j in range(len(codes)):
                a = a + load(table, codes[j, row] * width + state, LANES)
                b = b + load(table, codes[j, row + 1] * width + state, LANES)
                c = c + load(table, codes[j, row + 2] * width + state, LANES)
                d = d + load(table, codes[j, row + 3] * width + state, LANES)
            store(scores, by_row + row * LANES, a)
            store(scores, by_row + (row + 1) * LANES, b)
            store(scores, by_row + (row + 2) * LANES, c)
            store(scores, by_row + (row + 3) * LANES, d)
        for row in range(0, TILE, LANES):
            transpose(scores, by_row + row * LANES, LANES, scores, by_state + row, TILE)
        for lane in range(LANES):
            place = (state + lane) * TILE
            store(scores, place, load(scores, place, TILE) + load(scores, by_state + lane * TILE, TILE))


@inner_kernel
def _normalise(scores: Any, first: int, states: int, weight: Any) -> Any:
    """Turn one start's scores into responsibilities times the rows' weights. The likelihood is e^top × mass."""
    top = load(scores, first * TILE, TILE)
    if states == 2:  # the larger share needs no exponential
        other = load(scores, (first + 1) * TILE, TILE)
        small = exp(minimum(top - other, other - top))
        factor = weight / (small + 1.0)
        store(scores, first * TILE, choose(top - other, factor, small * factor))
        store(scores, (first + 1) * TILE, choose(top - other, small * factor, factor))
        return maximum(top, other) + (top + other) * 0.0, small + 1.0  # the product passes NaN on
    for state in range(first + 1, first + states):
        top = maximum(load(scores, state * TILE, TILE), top)
    mass = full(0.0, TILE)
    for state in range(first, first + states):
        share = exp(load(scores, state * TILE, TILE) - top)
        store(scores, state * TILE, share)
        mass = mass + share
    factor = weight / mass
    for state in range(first, first + states):
        store(scores, state * TILE, load(scores, state * TILE, TILE) * factor)
    return top + mass * 0.0, mass


@inner_kernel
def sum_features(tiles: Any, pairs: Any, shares: Any, sums: Any) -> None:
    """sums += shares @ featuresᵀ, in pieces of four states by four features, and then two states by four."""
    columns, stride = tiles.shape[1] * TILE, shares.shape[1] * TILE
    for f in range(0, len(pairs), 4):
        i0, i1, i2, i3 = pairs[f, 0] * TILE, pairs[f + 1, 0] * TILE, pairs[f + 2, 0] * TILE, pairs[f + 3, 0] * TILE
        j0, j1, j2, j3 = pairs[f, 1] * TILE, pairs[f + 1, 1] * TILE, pairs[f + 2, 1] * TILE, pairs[f + 3, 1] * TILE
        for state in range(0, len(sums), 4):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = d0 = d1 = d2 = d3 = full(0.0, LANES)
            four = state + 4 <= len(sums)
            for tile in range(len(tiles)):
                for lane in range(0, TILE, LANES):
                    x, r = tile * columns + lane, tile * stride + state * TILE + lane
                    f0 = load(tiles, x + i0, LANES) * load(tiles, x + j0, LANES)
                    f1 = load(tiles, x + i1, LANES) * load(tiles, x + j1, LANES)
                    f2 = load(tiles, x + i2, LANES) * load(tiles, x + j2, LANES)
                    f3 = load(tiles, x + i3, LANES) * load(tiles, x + j3, LANES)
                    a, b = load(shares, r, LANES), load(shares, r + TILE, LANES)
                    a0, a1, a2, a3 = a0 + a * f0, a1 + a * f1, a2 + a * f2, a3 + a * f3
                    b0, b1, b2, b3 = b0 + b * f0, b1 + b * f1, b2 + b * f2, b3 + b * f3
                    if four:
                        c, d = load(shares, r + 2 * TILE, LANES), load(shares, r + 3 * TILE, LANES)
                        c0, c1, c2, c3 = c0 + c * f0, c1 + c * f1, c2 + c * f2, c3 + c * f3
                        d0, d1, d2, d3 = d0 + d * f0, d1 + d * f1, d2 + d * f2, d3 + d * f3
            _add_totals(sums, state, f, a0, a1, a2, a3)
            _add_totals(sums, state + 1, f, b0, b1, b2, b3)
            if four:
                _add_totals(sums, state + 2, f, c0, c1, c2, c3)
                _add_totals(sums, state + 3, f, d0, d1, d2, d3)


@inner_kernel
def _add_totals(sums: Any, state: int, f: int, a: Any, b: Any, c: Any, d: Any) -> None:
    place = state * sums.shape[1] + f
    store(sums, place, load(sums, place, 4) + totals(a, b, c, d))


@inner_kernel
def sum_codes(codes: Any, shares: Any, counts: Any) -> None:
    width = counts.shape[1]
    by_row = width * TILE
    for state in range(0, width, LANES):
        for row in range(0, TILE, LANES):
            transpose(shares, state * TILE + row, TILE, shares, by_row + row * LANES, LANES)
        for row in range(0, TILE, 2):
            a, b = load(shares, by_row + row * LANES, LANES), load(shares, by_row + (row + 1) * LANES, LANES)
            for j in range(len(codes)):
                first, second = codes[j, row] * width + state, codes[j, row + 1] * width + state
                store(counts, first, load(counts, first, LANES) + a)
                store(counts, second, load(counts, second, LANES) + b)


@kernel
def e_step(
    columns: Any,  # (tiles, columns, TILE)
    pairs: Any,  # (features, 2), features padded to a multiple of 4
    codes: Any,  # (tiles, codes, TILE): lines of `table`
    weights: Any,  # (tiles × TILE), or empty to use column 0, which is 0 in the rows that pad the last tile
    natural: Any,  # (starts × states, features), padded to an even number of lines
    table: Any,  # (categories, starts × states), padded to a multiple of LANES
    offsets: Any,  # (starts × states, tiles × TILE), or empty
    features: int,
    starts: int,
    states: int,
    scores_out: Any,  # like `offsets`: the scores, unless empty
    shares_out: Any,  # like `offsets`: the weighted responsibilities, unless empty
    pointwise_out: Any,  # (starts, tiles × TILE): each row's log-likelihood, unless empty
    summing: bool,
    first: int,
    last: int,
    scratch: Any,  # (tiles in a block, table's width + 2 × LANES, TILE), zeroed
    sums: Any,  # like `natural`, zeroed
    counts: Any,  # like `table`, zeroed
    likelihood: Any,  # (3, starts, TILE), zeroed: the sum, and room for a block's part of it
) -> None:
    """Add tiles `first` to `last` into `sums`, `counts` and `likelihood[0]`."""
    padded, tops, masses = len(columns) * TILE, starts * TILE, 2 * starts * TILE
    for block in range(first, last, len(scratch)):
        end = min(block + len(scratch), last)
        for place in range(0, tops, TILE):
            store(likelihood, tops + place, full(0.0, TILE))
            store(likelihood, masses + place, full(1.0, TILE))
        for tile in range(block, end):
            score(columns[tile], pairs[:features], natural, scratch[tile - block])
        for tile in range(block, end):
            scores, row = scratch[tile - block], tile * TILE
            if codes.shape[1]:
                score_codes(codes[tile], table, scores)
            for state in range(len(offsets)):
                offset = minimum(load(offsets, state * padded + row, TILE) * -1.0, -IMPOSSIBLE)
                store(scores, state * TILE, load(scores, state * TILE, TILE) - offset)
            for state in range(len(scores_out)):
                store(scores_out, state * padded + row, load(scores, state * TILE, TILE))
            weight = load(weights, row, TILE) if len(weights) else load(columns[tile], 0, TILE)
            for start in range(starts):
                top, mass = _normalise(scores, start * states, states, weight)
                place = start * TILE
                if len(weights) or len(pointwise_out):
                    top = top + log(mass)
                    if len(pointwise_out):
                        store(pointwise_out, start * padded + row, top)
                else:  # one logarithm serves the whole block
                    store(
                        likelihood,
                        masses + place,
                        load(likelihood, masses + place, TILE) * choose(weight, mass, weight + 1.0),
                    )
                store(likelihood, tops + place, load(likelihood, tops + place, TILE) + top * weight)
            for state in range(len(shares_out)):
                store(shares_out, state * padded + row, load(scores, state * TILE, TILE))
            if summing and codes.shape[1]:
                sum_codes(codes[tile], scores, counts)
        if summing:
            sum_features(columns[block:end], pairs, scratch, sums)
        for place in range(0, tops, TILE):  # summing by blocks loses fewer digits than one long sum
            part = load(likelihood, tops + place, TILE) + log(load(likelihood, masses + place, TILE))
            store(likelihood, place, load(likelihood, place, TILE) + part)
