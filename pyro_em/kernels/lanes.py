"""Series cut into pieces and laid side by side for the chain kernel, and one exact pass over them.

A long series is cut so that it fills the vector lanes and the cores. Each piece then needs the messages from its
neighbours. A chain forgets, so a short run-up usually gives them, and the pass itself shows whether it did. If it
did not, they are computed from each piece's own transfer matrix.
"""

from dataclasses import dataclass

import numpy as np

from .chains import BLOCK, LEAST_OVERLAP, forward_backward
from .design import NOTHING, WORK_FOR_A_THREAD, Design, Pass, aligned, round_up, with_infinity
from .rows import IMPOSSIBLE, TILE
from .simd import LANES
from .threads import in_parts
from .trellis import Trellis

_SHORTEST, _LONGEST, _RUN_UP = 64, 512, 64  # steps in a piece, and in the run-up to one


class Pieces:
    """Where each step of each series lies among the kernel's rows."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths, self.edges = lengths, np.concatenate([[0], lengths.cumsum()])
        size = int(np.clip(self.edges[-1] // (2 * TILE), _SHORTEST, _LONGEST))
        counts = np.where(lengths > 2 * size, -(-lengths // size), 1)
        self.series = np.repeat(np.arange(len(lengths)), counts)  # of each piece, in order of time
        number = np.arange(len(self.series)) - np.repeat(counts.cumsum() - counts, counts)
        steps = np.where(number == counts[self.series] - 1, lengths[self.series] - number * size, size)
        order = np.argsort(-steps, kind="stable")
        self.group, self.lane = np.divmod(order.argsort(), TILE)
        tiles = np.concatenate([[0], steps[order[::TILE]].cumsum()])
        self.bounds, self.rows = np.stack([tiles[:-1], tiles[1:]], 1), int(tiles[-1]) * TILE
        self.longest, self.firsts, later = int(steps.max()), np.flatnonzero(number == 0), np.flatnonzero(number)
        # Where the two pieces at each cut lie among messages of shape (starts, groups, states, TILE).
        self.neighbours = [(slice(None), self.group[at], slice(None), self.lane[at]) for at in (later - 1, later)]
        # The row of each step, the series being end to end.
        self.place = np.repeat((tiles[self.group] - (steps.cumsum() - steps)) * TILE + self.lane, steps)
        self.place += np.arange(0, self.edges[-1] * TILE, TILE)

    def packed(self, values: np.ndarray, padding: float = 0) -> np.ndarray:
        """From a value for each step to one for each row."""
        rows = np.full(self.rows, padding, values.dtype)
        rows[self.place] = values
        return rows


@dataclass(frozen=True)
class ChainPass(Pass):
    """Here `pointwise` has an entry for each series."""

    moves: np.ndarray  # (starts, kinds, state, next state)


@dataclass
class _Run:
    ahead: np.ndarray
    behind: np.ndarray
    results: np.ndarray
    shares: np.ndarray
    totals: list[np.ndarray]


class Lanes:
    """A design whose rows are `pieces`, with the kind of each step."""

    def __init__(self, design: Design, pieces: Pieces, kinds: np.ndarray, weights: np.ndarray | None) -> None:
        self.design, self.pieces, self.step_kinds = design, pieces, kinds
        self.weights = np.ones(len(pieces.lengths)) if weights is None else weights
        real = pieces.packed(np.ones(len(kinds), bool)).reshape(-1, TILE)
        design.columns[:, 0] = real
        packed = pieces.packed(kinds).reshape(-1, TILE)
        self.kinds = np.where(real, packed, packed[:, :1])  # a group's first piece is its longest
        self.common = np.where((self.kinds == self.kinds[:, :1]).all(1), self.kinds[:, 0].astype(np.int64), -1)

    def run(
        self,
        natural: np.ndarray,
        table: np.ndarray | None,
        offsets: np.ndarray | None,
        logs: np.ndarray,
        threads: int,
        wanted: tuple[str, ...] = ("sums",),
    ) -> ChainPass:
        """As `Design.run`. `logs` (starts, kinds, state, next state) are the log-weights of the moves."""
        work = _Work(self, natural, table, offsets, logs, threads)
        run = work.exact(wanted)
        (_, lines, features), states, pieces = natural.shape, logs.shape[-1], self.pieces
        likelihood, overlap = run.results[:, pieces.group, :, pieces.lane].T
        pointwise = np.add.reduceat(likelihood, pieces.firsts, 1)
        sums, counts, moves = run.totals
        moves = moves[..., :states, :states].swapaxes(2, 3) * work.matrices[..., :states, :states]
        counts = counts.swapaxes(1, 2)[:, :lines]
        done = ChainPass(np.empty(len(sums)), sums[:, :lines, :features], counts, NOTHING, run.shares, pointwise, moves)
        for start in (overlap < LEAST_OVERLAP).any(1).nonzero()[0].tolist():
            if not np.isnan(likelihood[start].sum()):
                self._in_logarithms(
                    done, start, *self.trellis((natural, table, offsets, logs), start, threads), threads
                )
        done.log_likelihood[:] = with_infinity(pointwise @ self.weights)
        with_infinity(pointwise)
        return done

    def trellis(self, arguments: tuple, start: int, threads: int, maximise: bool = False) -> tuple[Trellis, np.ndarray]:
        """For one start among the arguments of `run`: the chain, and the scores (steps, states, sub-states)."""
        natural, logs = arguments[0][start, None], arguments[3][start]
        table, offsets = (None if part is None else part[start, None] for part in arguments[1:3])
        scores = self.design.run(natural, table, offsets, threads, ("scores",)).scores[0]
        split = scores.T[self.pieces.place].reshape(len(self.pieces.place), logs.shape[-1], -1)
        np.maximum(split, IMPOSSIBLE, out=split)
        joined = split[..., 0] if split.shape[2] == 1 else (np.maximum if maximise else np.logaddexp).reduce(split, 2)
        return Trellis(joined, self.step_kinds, np.maximum(logs, IMPOSSIBLE, order="C"), self.pieces.edges), split

    def _in_logarithms(self, done: ChainPass, start: int, trellis: Trellis, split: np.ndarray, threads: int) -> None:
        """Do one start again, in the way that cannot underflow."""
        pieces = self.pieces
        shares, done.moves[start] = trellis.smoothed(self.weights)
        done.pointwise[start] = np.add.reduceat(trellis.forward[1], pieces.edges[:-1])
        shares = (shares[..., None] * np.exp(split - trellis.scores[..., None])).reshape(len(shares), -1)
        scores = np.zeros((shares.shape[1], pieces.rows))
        scores[:, pieces.place] = shares.T
        if done.shares.size:
            done.shares[start] = scores
        with np.errstate(divide="ignore"):  # the row kernel sums any shares that it is given as its only scores
            natural, table = (np.zeros_like(part[:1]) for part in (done.sums, done.counts))
            summed = self.design.run(natural, table if table.size else None, np.log(scores)[None], threads)
        done.sums[start], done.counts[start] = summed.sums[0], summed.counts[0]


class _Work:
    """The kernel's arguments for one set of parameters."""

    def __init__(
        self,
        lanes: Lanes,
        natural: np.ndarray,
        table: np.ndarray | None,
        offsets: np.ndarray | None,
        logs: np.ndarray,
        threads: int,
    ) -> None:
        self.lanes, self.threads, design = lanes, threads, lanes.design
        (self.starts, self.lines, _), self.states = natural.shape, logs.shape[-1]
        self.natural = np.zeros((self.starts, round_up(self.lines, 2), len(design.pairs)))
        np.maximum(natural, IMPOSSIBLE, out=self.natural[:, : self.lines, : design.features])
        self.table = aligned(self.starts, 0 if table is None else table.shape[2], round_up(self.lines, LANES))
        if table is not None:
            np.maximum(table.swapaxes(1, 2), IMPOSSIBLE, out=self.table[..., : self.lines])
        self.offsets = np.empty((self.starts, 0, 0)) if offsets is None else offsets
        logs = np.maximum(logs, IMPOSSIBLE)
        self.scales = np.ascontiguousarray(logs.max((2, 3)))
        self.matrices = np.zeros((*logs.shape[:2], *[round_up(self.states, 2)] * 2))
        np.exp(logs - self.scales[..., None, None], out=self.matrices[..., : self.states, : self.states])
        self.singles = np.full((round_up(self.states, 4), 2), self.states, np.uint32)
        self.singles[: self.states, 0] = range(self.states)

    def exact(self, wanted: tuple[str, ...]) -> _Run:
        """A pass in which every piece had its neighbours' true messages."""
        pieces = self.lanes.pieces
        ones = np.ones((self.starts, len(pieces.bounds), self.states, TILE))
        if len(pieces.firsts) == len(pieces.series):
            return self._pass(pieces.bounds, ones, ones, wanted)
        if pieces.longest <= 2 * _RUN_UP:
            run = self._pass(pieces.bounds, ones, ones)
            messages = self._handed_on(run.ahead, run.behind)
        else:
            low, high = pieces.bounds.T
            ahead = self._pass(np.stack([np.maximum(low, high - _RUN_UP), high], 1), ones, None).ahead
            behind = self._pass(np.stack([low, np.minimum(high, low + _RUN_UP)], 1), ones, ones).behind
            messages = self._handed_on(ahead, behind)
        for _ in range(2):
            run = self._pass(pieces.bounds, messages[0], messages[1], wanted)
            used, messages = messages, self._handed_on(run.ahead, run.behind)
            if not (np.abs(used - messages) > 1e-11 * messages).any():
                return run
        messages = self._by_transfer()
        return self._pass(pieces.bounds, messages[0], messages[1], wanted)

    def _handed_on(self, ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
        """From the messages out of each piece to those into its neighbours, forward and then backward."""
        (before, after), into = self.lanes.pieces.neighbours, np.ones((2, *ahead.shape))
        into[0][after], into[1][before] = ahead[before], behind[after]
        return into

    def _by_transfer(self) -> np.ndarray:
        """The messages, from a short chain whose steps are whole pieces."""
        pieces = self.lanes.pieces
        count, shape = len(pieces.series), (self.starts, len(pieces.bounds), self.states, TILE)
        logs = np.empty((self.starts, count, self.states, self.states))
        for state, unit in enumerate(np.eye(self.states)):
            run = self._pass(pieces.bounds, np.broadcast_to(unit[:, None], shape), None)
            logs[:, :, state] = (np.log(run.ahead) + run.results[:, :, :1])[:, pieces.group, :, pieces.lane].swapaxes(
                0, 1
            )
        logs -= logs.max((2, 3), keepdims=True)
        edges = np.append(pieces.firsts, count)
        nothing, order, out = np.zeros((count, self.states)), np.arange(count, dtype=np.uint32), np.ones((2, *shape))
        for start, own in enumerate(logs):
            ahead = Trellis(nothing, order, own, edges).forward[0]
            behind = Trellis(nothing, order[::-1].copy(), own.swapaxes(1, 2).copy(), count - edges[::-1]).forward[0]
            out[:, start][:, pieces.group, :, pieces.lane] = np.exp(np.stack([ahead, behind[::-1]], 1))
        return self._handed_on(*out)

    def _pass(self, bounds: np.ndarray, ahead: np.ndarray, behind: np.ndarray | None, wanted: tuple = ()) -> _Run:
        lanes, design, states = self.lanes, self.lanes.design, self.states
        steps = bounds[:, 1] - bounds[:, 0]
        run = _Run(
            ahead.copy(),
            np.empty((0, 0, 0, 0)) if behind is None else behind.copy(),
            np.empty((self.starts, len(bounds), 2, TILE)),
            np.empty((self.starts, self.lines * ("shares" in wanted), design.padded)),
            [],
        )
        data = design.columns, design.pairs, design.codes, design.weights, self.natural, self.table, self.offsets
        chain = self.matrices, self.scales, lanes.kinds, lanes.common, bounds, self.singles

        def work(first: int, last: int) -> list[np.ndarray]:
            longest, even = int(steps.max()), self.matrices.shape[-1]
            alphas, arrivals = aligned(longest + 1, states + 1, TILE), aligned(BLOCK + 3, even + 1, TILE)
            alphas[:, states] = arrivals[BLOCK + 1, states] = 1
            scratch = aligned(longest, self.lines, TILE), alphas, aligned(BLOCK, self.table.shape[2] + 2 * LANES, TILE)
            totals = [np.zeros(self.natural.shape), aligned(*self.table.shape)]
            totals.append(np.zeros((*self.scales.shape, even, len(self.singles))))
            outputs = run.ahead, run.behind, run.results, run.shares, "sums" in wanted
            forward_backward(*data, design.features, *chain, *outputs, first, last, *scratch, arrivals, *totals)
            return totals

        each = self.lines * (2 * design.features + 4 * design.codes.shape[1] + 30) + 3 * states**2
        tiles, items = self.starts * int(steps.sum()), self.starts * len(bounds)
        count = min(self.threads, tiles * TILE * each // WORK_FOR_A_THREAD, items)
        if count > 1:  # each thread gets as many tiles
            sizes = np.tile(steps, self.starts).cumsum()
            parts = in_parts(lambda *ends: work(*np.searchsorted(sizes, ends, "right").tolist()), tiles, count)
        else:
            parts = [work(0, items)]
        run.totals = [sum(part[1:], part[0]) for part in zip(*parts, strict=True)]
        return run
