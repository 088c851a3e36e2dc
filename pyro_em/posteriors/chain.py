"""The E-step for hidden chains: forward-backward on the joint state, fused with the scoring of the rows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..kernels import threads
from ..kernels.lanes import ChainPass, Lanes, Pieces
from ..program import Plate, Site, Timeline, broadcast_shape
from .elimination import with_infinity
from .features import Items
from .fused import Fused, fits_kernel
from .paths import Paths
from .schedule import require_room
from .slots import Slots, Timed
from .states import States
from .terms import KERNEL_SECONDS, Factor, Forms, Sums, Term


def _extent(timed: Timed) -> tuple[int, ...]:
    """The sizes of a term's log-density along time and the plates: 1 where it does not vary."""
    term = timed.term
    shapes: list[Sequence[int]] = [
        part.shape for part in (term.cell, term.codes, term.weight, term.base) if part is not None
    ]
    shapes += [] if term.columns is None else [term.columns.shape[:-1]]
    shapes += [term.cells.shape] if term.cells and term.cell is None else []
    shape = broadcast_shape(*shapes)
    return tuple(shape[len(term.scope) + axis] for axis in timed.axes)


class _Placed:
    """A term computed in torch, and where its entries go: to joint states or moves, in rows or kinds of move."""

    def __init__(self, timed: Timed, lines: Tensor, columns: Tensor) -> None:
        self.term, self.lines, self.columns = timed.term, lines, columns  # the last column stands for none
        self.extent, term = _extent(timed), timed.term
        self.sizes = [int(site.num_states) for site in term.scope]
        self.own = [1 + len(term.scope) + term.axes.index(axis) for axis in timed.axes]
        self.front = list(range(1 + len(term.scope), 1 + len(term.scope) + len(self.own)))
        self.others = [term.shape[axis] for axis in term.axes if axis not in timed.axes]
        self._in_order = torch.equal(lines, torch.arange(math.prod(self.sizes)))
        self.fixed = None if term.cells else self._values({})

    def _values(self, forms: Forms) -> np.ndarray:
        values = self.term.factor(forms).log_density.numpy()
        values = values if self.own == self.front else np.moveaxis(values, self.own, self.front)
        if (shape := (len(values), *self.sizes, *self.extent, *self.others)) != values.shape:
            values = np.broadcast_to(values, shape)
        values = values.reshape(len(values), math.prod(self.sizes), math.prod(self.extent), -1)
        padded = np.zeros((*values.shape[:2], values.shape[2] + 1))
        values.sum(3, out=padded[..., :-1])
        return (padded if self._in_order else padded.take(self.lines.numpy(), 1)).take(self.columns.numpy(), 2)

    def values(self, forms: Forms) -> np.ndarray:
        """The log-density, of shape (starts, lines, columns)."""
        return self._values(forms) if self.fixed is None else self.fixed

    def weights(self, shares: np.ndarray) -> Tensor:
        """The transpose of `values`: from posterior weights to those of the term's factor."""
        found, (starts, _, columns), count = torch.from_numpy(shares), shares.shape, math.prod(self.extent)
        if not self._in_order:
            found = found.new_zeros(starts, math.prod(self.sizes), columns).index_add_(1, self.lines, found)
        found = found.new_zeros(*found.shape[:2], count + 1).index_add_(2, self.columns, found)[..., :count]
        found = found.reshape(starts, *self.sizes, *self.extent, *[1] * len(self.others))
        found = found.expand(starts, *self.sizes, *self.extent, *self.others) if self.others else found
        return found if self.own == self.front else found.movedim(self.front, self.own)


class Chain(Slots):
    """Each term goes to the kernel, to offsets on the rows, or into the matrices of the moves."""

    description = "the fused forward-backward kernel"

    def __init__(
        self, timeline: Timeline, timed: Sequence[Timed], plate: Plate | None, weights: Tensor | None, ends: Tensor
    ) -> None:
        super().__init__(timeline, timed, plate, ends)
        self.states = states = States(timeline, timed)
        self.pieces = pieces = Pieces(ends.numpy())
        by_series = None if weights is None else weights[self.row_of].numpy()
        by_row = None if by_series is None else torch.from_numpy(pieces.packed(by_series.repeat(pieces.lengths)))
        self.total_weight = float(pieces.edges[-1] if by_series is None else by_series @ pieces.lengths)

        lines = states.outer * states.inner
        self._row_slots = pieces.packed(self.slots, self.slots[0])

        items, moving, self.offsets = {}, [], []
        self.base = np.zeros(1)
        for each in (*timed, *states.rules()):
            frequent = 4 * len(each.steps) > timeline.steps and not states.may_move(each)
            if frequent and fits_kernel(each.term, each.axes):
                items[each.term] = self._items(each)
            elif (frequent and math.prod(_extent(each)) > 1) or not states.local.isdisjoint(each.term.scope):
                everywhere = len(each.steps) == timeline.steps and math.prod(_extent(each)) == 1
                columns = self.columns(each, _extent(each), self._row_slots[: 1 if everywhere else None])
                self.offsets.append(_Placed(each, states.index(each.term.scope, states.now, lines), columns))
            else:
                moving.append(each)
        del self._row_slots
        self.fused = Fused(items, lines, pieces.rows, by_row)
        self.lanes = Lanes(self.fused.design, pieces, self._sort_moves(moving), by_series)
        has_base = len(self.base) > 1
        self.series_base = (
            np.add.reduceat(self.base[pieces.place], pieces.edges[:-1]) if has_base else np.zeros(len(ends))
        )
        self.base_total = float(self.series_base @ self.lanes.weights)
        del self.slots  # a pass does not need them

    def _items(self, timed: Timed) -> Items:
        term, extent = timed.term, [timed.term.shape[axis] for axis in timed.axes]
        columns, count = self.columns(timed, extent, self._row_slots), math.prod(extent)
        present = None if len(timed.steps) == self.timeline.steps else columns < count
        columns = columns if present is None else columns * present

        def by_row(tensor: Tensor, own: int = 0) -> Tensor:
            tail = tensor.shape[tensor.dim() - own :]
            tensor = tensor[(0,) * len(term.scope)].expand(*term.shape, *tail)
            tensor = tensor.movedim(timed.axes, tuple(range(len(extent)))).reshape(count, -1, *tail)
            return tensor.index_select(0, columns)

        values = by_row(term.codes) if term.columns is None else by_row(term.columns, 1)  # type: ignore[arg-type]
        seen = None if term.weight is None else by_row(term.weight)
        if present is not None:
            seen = present[:, None].expand(values.shape[:2]) if seen is None else seen & present[:, None]
        if term.base is not None:
            self.base = self.base + (by_row(term.base).sum(1) * (True if present is None else present)).numpy()
        shape = [1 if axis in timed.axes else size for axis, size in enumerate(term.shape)]
        cell = term.places.expand(*(int(site.num_states) for site in term.scope), *shape).reshape(-1, math.prod(shape))
        lines = self.states.index(term.scope, self.states.now, self.states.outer * self.states.inner)
        return Items(cell[lines], values, None if seen is None or seen.all() else seen)

    def _sort_moves(self, moving: list[Timed]) -> np.ndarray:
        """The kind of each step. Steps have one kind if every term that moves gives them the same entry."""
        states, count = self.states, 2
        kinds = np.zeros(len(self.slots), np.int64)
        kinds[self.pieces.edges[:-1]] = 1
        is_first = kinds.astype(bool)
        for each in moving:
            extent = _extent(each)
            if len(each.steps) < self.timeline.steps or math.prod(extent) > 1:
                kinds *= math.prod(extent) + 1
                kinds += self.columns(each, extent, self.slots).numpy()
                kinds, count = _renumbered(kinds, count * (math.prod(extent) + 1))
        kinds, count = _renumbered(kinds, count)
        require_room([variable.site for variable in self.timeline.variables], count * states.outer**2)
        examples = np.empty(count, np.int64)
        examples[kinds] = np.arange(len(kinds))
        placed = [
            _Placed(
                each,
                states.index(each.term.scope, states.moving, states.outer**2),
                self.columns(each, _extent(each), self.slots[examples]),
            )
            for each in moving
        ]
        self.moves = [each for each in placed if each.fixed is None]
        shifts = states.shifts[:, None].numpy() + states.entries[:, None].numpy() * is_first[examples]
        self._rules = sum((each.fixed for each in placed if each.fixed is not None), shifts[None])
        return kinds.astype(np.uint32)

    @property
    def all_in_kernel(self) -> bool:
        return all(math.prod(each.extent) < 1024 for each in (*self.offsets, *self.moves))

    @property
    def seconds(self) -> float:
        moves = 3 * self.pieces.rows * self.states.outer**2 * (1 + 3 * (self.lanes.common < 0).mean())
        slow = [each.term for each in (*self.offsets, *self.moves) if math.prod(each.extent) > 1]
        return KERNEL_SECONDS * (self.fused.work + moves / 3) + sum(term.seconds for term in slow)

    def describe(self, term: Term) -> str:
        varies = any(each.term is term and math.prod(each.extent) > 1 for each in (*self.offsets, *self.moves))
        return "torch, step by step" if varies else "fused kernel"

    def reweighted(self, weights: Tensor) -> "Chain":
        return Chain(self.timeline, self.timed, self.plate, weights, self.ends)

    def arguments(self, forms: Forms, extra: Sequence[Factor] = ()) -> tuple:
        """The natural parameters, table, offsets and log-matrices for `Lanes.run`."""
        logs = sum((each.values(forms) for each in self.moves), self._rules)
        offsets = [each.values(forms) for each in self.offsets]
        for factor in extra:
            (variable,) = (variable for variable in self.timeline.variables if variable.site is factor.scope[0])
            rows = factor.log_density.flatten(2).numpy().take(self.pieces.packed(self.slots), 2)
            offsets.append(rows.take(self.states.now[variable.lags[0]].numpy(), 1))
        natural, table, added = self.fused.arguments(forms, offsets, len(logs))
        logs = logs.swapaxes(1, 2).reshape(len(logs), -1, self.states.outer, self.states.outer)
        return natural, table, added, logs if len(logs) == len(natural) else logs.repeat(len(natural), 0)

    def run(self, arguments: tuple, *wanted: str) -> ChainPass:
        """One pass of the kernel."""
        with np.errstate(all="ignore"):  # a wild extrapolation may overflow; its objective then rejects it
            return self.lanes.run(*arguments, threads.available(), wanted)  # type: ignore[call-arg, arg-type]

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        arguments = self.arguments(forms, extra)
        fitted = [each for each in self.offsets if each.term.cells]
        done = self.run(arguments, "sums", *["shares"] * any(len(each.columns) > 1 for each in fitted))
        parts = self.fused.statistics(done, lambda: self.run(arguments, "shares").shares)
        for each in fitted:
            parts.append(
                each.term.statistics(each.weights(done.shares if len(each.columns) > 1 else done.sums[..., :1]), forms)
            )
        moves = done.moves.reshape(*done.moves.shape[:2], -1).swapaxes(1, 2)
        parts += [each.term.statistics(each.weights(moves), forms) for each in self.moves]
        rounding = self.total_weight * (self.fused.lost_digits + 4) + abs(self.base_total)
        return Sums(torch.from_numpy(done.log_likelihood + self.base_total), parts, 4e-16 * rounding)

    def pointwise(self, forms: Forms) -> Tensor:
        return with_infinity(self.by_row(self.run(self.arguments(forms)).pointwise + self.series_base))

    def occupancy(self, forms: Forms) -> dict[Site, Tensor]:
        """The weight of each latent's states over all the steps, for the first start."""
        total = torch.from_numpy(self.run(self.arguments(forms), "sums").sums[0, :, 0])
        return {own.site: self.states.now[own.lags[0]].bincount(total) for own in self.timeline.variables}

    @cached_property
    def whole(self) -> "Chain":
        """The chain with every step, observed or not."""
        ends = self.all_ends
        plain = torch.equal(ends, self.ends) and not len(self.fused.design.weights)
        return self if plain else Chain(self.timeline, self.timed, self.plate, None, ends)

    def posterior(self, forms: Forms) -> Paths:
        return Paths(self.whole, self.whole.arguments(forms))


def _renumbered(keys: np.ndarray, bound: int) -> tuple[np.ndarray, int]:
    """Numbers from 0 for keys below a bound, and how many there are."""
    if bound > 8 * len(keys):
        distinct, keys = np.unique(keys, return_inverse=True)
        return keys, len(distinct)
    used = np.zeros(bound, bool)
    used[keys] = True
    return (keys if used.all() else (used.cumsum() - 1)[keys]), int(used.sum())
