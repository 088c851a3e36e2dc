"""Data laid out for the row kernel, and one pass over it."""

import math
from dataclasses import dataclass

import numpy as np

from .rows import IMPOSSIBLE, TILE, e_step
from .simd import LANES
from .threads import in_parts

_CACHE_BYTES = 40 * 1024  # of a block's columns and scores, which are to stay in the first cache
WORK_FOR_A_THREAD = 2_000_000  # multiply-adds; waking a thread costs about as much
NOTHING = np.empty((0, 0))


@dataclass(frozen=True)
class Pass:
    """What one pass gives. States run along the second axis of each."""

    log_likelihood: np.ndarray  # (starts,)
    sums: np.ndarray  # (starts, states, features)
    counts: np.ndarray  # (starts, states, categories)
    scores: np.ndarray  # (starts, states, rows), if asked for
    shares: np.ndarray  # (starts, states, rows), if asked for
    pointwise: np.ndarray  # (starts, rows), if asked for


def aligned(*shape: int) -> np.ndarray:
    """Zeros that begin on a cache line, so that no vector straddles two."""
    count = math.prod(shape)
    buffer = np.zeros(count + 8)
    skip = -buffer.__array_interface__["data"][0] % 64 // 8
    return buffer[skip : skip + count].reshape(shape)


class Design:
    """Rows of dense columns and sparse codes, in tiles. Column 0 is 1."""

    def __init__(self, rows: int, columns: int, codes: int, pairs: np.ndarray, weights: np.ndarray | None) -> None:
        tiles = -(-rows // TILE)
        self.rows, self.padded, self.features = rows, tiles * TILE, len(pairs)
        self.columns = aligned(tiles, columns, TILE)
        self.codes = np.zeros((tiles, codes, TILE), np.uint32)
        self.pairs = np.zeros((round_up(len(pairs), 4), 2), np.uint32)
        self.pairs[: len(pairs)] = pairs
        self.weights = np.empty(0) if weights is None else np.pad(weights, (0, self.padded - rows))
        self.fill(self.columns, 0, np.broadcast_to(1.0, (rows, 1)))

    @staticmethod
    def fill(target: np.ndarray, first: int, values: np.ndarray, shift: np.ndarray | float = 0) -> None:
        """Write `values + shift`, of shape (rows, n), into `columns` or `codes` from position `first`."""
        whole, width = len(values) // TILE, values.shape[1]
        place = target[:, first : first + width].transpose(0, 2, 1)
        np.add(values[: whole * TILE].reshape(whole, TILE, width), shift, out=place[:whole], casting="unsafe")
        if rest := len(values) - whole * TILE:
            np.add(values[-rest:], shift, out=place[whole, :rest], casting="unsafe")

    def run(
        self,
        natural: np.ndarray,
        table: np.ndarray | None,
        offsets: np.ndarray | None,
        threads: int,
        wanted: tuple[str, ...] = ("sums",),
        rows: int | None = None,
    ) -> Pass:
        """One pass over the first `rows` rows, or all. `wanted` is among "sums", "scores", "shares" and "pointwise".

        After (starts, states), `natural` runs over features, `table` over categories and `offsets` over padded rows.
        """
        starts, states, _ = natural.shape
        lines, rows = starts * states, self.rows if rows is None else rows
        tiles, width = -(-rows // TILE), round_up(lines, LANES)
        padded = tiles * TILE
        dense = np.zeros((round_up(lines, 2), len(self.pairs)))
        np.maximum(natural.reshape(lines, -1), IMPOSSIBLE, out=dense[:lines, : self.features])
        sparse = np.empty((0, width)) if table is None else aligned(table.shape[2], width)
        if table is not None:
            np.maximum(table.reshape(lines, -1).T, IMPOSSIBLE, out=sparse[:, :lines])
        added = NOTHING if offsets is None else np.ascontiguousarray(offsets.reshape(lines, -1)[:, :padded])
        scores, shares, pointwise = (
            np.empty((count, padded)) if name in wanted else NOTHING
            for name, count in (("scores", lines), ("shares", lines), ("pointwise", starts))
        )
        block = min(max(_CACHE_BYTES // (8 * TILE * (self.columns.shape[1] + width)), 4), 32, tiles)
        data = self.columns[:tiles], self.pairs, self.codes[:tiles], self.weights, dense, sparse, added

        def work(first: int, last: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            totals = (
                np.zeros(dense.shape),
                aligned(*sparse.shape) if len(sparse) else sparse,
                aligned(3, starts, TILE),
            )
            scratch = aligned(block, width + 2 * LANES * (table is not None), TILE)
            e_step(
                *data,
                self.features,
                starts,
                states,
                scores,
                shares,
                pointwise,
                "sums" in wanted,
                first,
                last,
                scratch,
                *totals,
            )
            return totals

        cost = rows * lines * (2 * self.features + 4 * self.codes.shape[1] + 30)
        parts = in_parts(work, tiles, max(min(threads, cost // WORK_FOR_A_THREAD, tiles), 1))
        sums, counts, likelihood = (sum(part[1:], part[0]) for part in zip(*parts, strict=True))
        return Pass(
            with_infinity(likelihood[0].sum(-1)),
            sums[:lines, : self.features].reshape(starts, states, -1),
            counts.T[:lines].reshape(starts, states, -1),
            with_infinity(scores).reshape(starts, states, -1)[..., :rows] if len(scores) else scores,
            shares.reshape(starts, states, -1)[..., :rows] if len(shares) else shares,
            with_infinity(pointwise)[:, :rows] if len(pointwise) else pointwise,
        )


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def with_infinity(values: np.ndarray) -> np.ndarray:
    values[values < -1e150] = -np.inf
    return values
