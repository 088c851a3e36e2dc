"""Terms whose cells are the same in every row, laid out for the kernels. Independent rows and chains share this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import Design, Pass
from .features import Codes, Columns, Items, Space, Squares
from .terms import Cells, Forms, Part, Term


def fits_kernel(term: Term, axes: Sequence[int]) -> bool:
    """Whether the term's cells are the same along these axes, and its data and mask the same in every state."""
    data, scope = term.columns if term.codes is None else term.codes, len(term.scope)
    if term.cells is None or data is None or type(term) is not Term:
        return False
    cells = term.cells.shape if term.cell is None else term.cell.shape
    if any(cells[scope + axis] > 1 or data.shape[scope + axis] != term.shape[axis] for axis in axes):
        return False
    parts = [part for part in (data, term.weight, term.base) if part is not None]
    return all(part.shape[:scope].numel() == 1 for part in parts) and (
        term.weight is None or term.weight.dtype == torch.bool
    )


class Fused:
    """Turns forms into a kernel's arguments, and its sums into statistics."""

    def __init__(self, items: Mapping[Term, Items], states: int, rows: int, weights: Tensor | None) -> None:
        by_cells: dict[Cells, list[Term]] = {}
        for term in items:
            assert term.cells is not None
            by_cells.setdefault(term.cells, []).append(term)
        space, self.states = Space(), states
        self.features: list[Any] = []
        for cells, some in by_cells.items():
            kind = Squares if cells.quadratic else Columns if some[0].codes is None else Codes
            self.features.append(kind(cells, [items[term] for term in some], space))
        self.squares = [features for features in self.features if isinstance(features, Squares)]
        self.categories = space.categories
        pairs, row_weights = np.concatenate(space.pairs), None if weights is None else weights.numpy()
        self.design = Design(rows, space.columns, space.codes, pairs, row_weights)
        for features in self.features:
            features.fill(self.design)

    @property
    def work(self) -> int:
        """About how many multiply-adds a pass takes."""
        return self.design.rows * self.states * (self.design.features + self.design.codes.shape[1] + 12)

    def arguments(self, forms: Forms, factors: Sequence[np.ndarray], starts: int = 1) -> tuple[np.ndarray, Any, Any]:
        """The natural parameters, the table of codes and the offsets. `factors` are (starts, states, rows or 1)."""
        starts = max([starts, *map(len, factors), *(len(forms[features.cells][0]) for features in self.features)])
        natural = np.zeros((starts, self.states, self.design.features))
        table = np.zeros((starts, self.states, self.categories)) if self.categories > 1 else None
        with np.errstate(all="ignore"):  # a wild extrapolation may overflow; its objective then rejects it
            for features in self.features:
                features.add_natural(forms[features.cells], natural, table)
        varying = [factor for factor in factors if factor.shape[-1] > 1]
        for factor in factors:
            if factor.shape[-1] == 1:
                natural[..., :1] += factor
        if not varying and not any(features.sharp for features in self.squares):
            return natural, table, None
        offsets = np.zeros((starts, self.states, self.design.padded))
        rows = offsets[..., : self.design.rows]
        for factor in varying:
            rows += factor
        for features in self.squares:
            for (start, state), form in features.sharp.items():
                rows[start, state] += features.exact_log_density(form).numpy()
        return natural, table, offsets

    def statistics(self, done: Pass, shares_again: Callable[[], np.ndarray]) -> list[Part]:
        """The statistics of a pass. A scatter that rounding swallowed is computed again from the shares."""
        parts, shares = [], done.shares
        for features in self.features:
            if not isinstance(features, Squares):
                parts.append(features.statistics(done.sums, done.counts))
                continue
            with np.errstate(all="ignore"):
                moments, lost = features.moments(done.sums)
            if not shares.size and lost.any():
                shares = shares_again()
            parts.append(features.statistics(moments, lost, shares))
        return parts

    @property
    def lost_digits(self) -> float:
        """The rounding of a row's log-density in the last pass, in units of the last place."""
        return sum(features.worst for features in self.squares)
