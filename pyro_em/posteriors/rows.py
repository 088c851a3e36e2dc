"""The E-step for independent rows that each have a short list of states: one fused, threaded pass over the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import Design, Pass, threads
from ..program import Plate, Site
from .elimination import with_infinity
from .features import Codes, Columns, Items, Space, Squares
from .terms import Cells, Factor, Forms, Sums, Term

# Several latents are crossed into one while that takes no more states than this.
MOST_JOINT_STATES = 128


def fits_kernel(term: Term, plate: Plate) -> bool:
    """Whether the term's cells are the same in every row, and its data and mask the same in every state."""
    data = term.columns if term.codes is None else term.codes
    if term.cells is None or data is None:
        return False
    scope, axis = len(term.scope), len(term.scope) + term.axes[term.plates.index(plate)]
    if (term.cells.shape if term.cell is None else term.cell.shape)[axis] > 1 or data.shape[axis] != plate.size:
        return False
    constant = all(math.prod(part.shape[:scope]) == 1 for part in (data, term.weight, term.base) if part is not None)
    return constant and (term.weight is None or term.weight.dtype == torch.bool)


def suits(terms: Sequence[Term], latents: Sequence[Site], plate: Plate | None) -> bool:
    """Whether `Rows` can and should take these terms."""
    if plate is None or any(latent.plates != (plate,) for latent in latents):
        return False
    few = len(latents) == 1 or math.prod(latent.num_states for latent in latents) <= MOST_JOINT_STATES
    return few and any(fits_kernel(term, plate) for term in terms)


class Rows:
    """Terms that fit the kernel go through it. The others are computed in torch, and reach it as offsets."""

    description = "the fused kernel for independent rows"

    def __init__(self, terms: Sequence[Term], latents: Sequence[Site], plate: Plate, weights: Tensor | None) -> None:
        self.terms, self.latents, self.plate = terms, tuple(latents), plate
        self.sizes = tuple(int(latent.num_states) for latent in latents)
        self.states = math.prod(self.sizes)
        self.side = [term for term in terms if not fits_kernel(term, plate)]
        self.base = torch.zeros(1, dtype=torch.float64)
        by_cells: dict[Cells, list[Term]] = {}
        for term in terms:
            if term not in self.side:
                assert term.cells is not None
                by_cells.setdefault(term.cells, []).append(term)
                if term.base is not None:
                    self.base = self.base + self._by_row(term, term.base).sum(1)
        self.base = self.base.expand(plate.size)
        self.base_total = float(self.base.sum() if weights is None else self.base @ weights)
        self.total_weight = plate.size if weights is None else float(weights.sum())

        self.all_in_kernel = not any(term.cells and term.places.numel() >= plate.size for term in self.side)
        space = Space()
        self.features: list[Any] = []
        for cells, some in by_cells.items():
            kind = Squares if cells.quadratic else Columns if some[0].codes is None else Codes
            self.features.append(kind(cells, [self._items(term) for term in some], space))
        self.squares = [features for features in self.features if isinstance(features, Squares)]
        self.categories = space.categories
        pairs, row_weights = np.concatenate(space.pairs), None if weights is None else weights.numpy()
        self.design = Design(plate.size, space.columns, space.codes, pairs, row_weights)
        for features in self.features:
            features.fill(self.design)

    def _by_row(self, term: Term, tensor: Tensor, own: int = 0) -> Tensor:
        """A tensor that is the same in every state, as (rows, items, ...)."""
        tail = tensor.shape[tensor.dim() - own :]
        tensor = tensor[(0,) * len(term.scope)].expand(*term.shape, *tail)
        return tensor.movedim(term.axes[term.plates.index(self.plate)], 0).reshape(self.plate.size, -1, *tail)

    def _items(self, term: Term) -> Items:
        shape = list(term.shape)
        shape[term.axes[term.plates.index(self.plate)]] = 1
        cell = self._joint(term.scope, term.places[None]).expand(1, *self.sizes, *shape).reshape(self.states, -1)
        values = self._by_row(term, term.codes) if term.columns is None else self._by_row(term, term.columns, 1)  # type: ignore[arg-type]
        return Items(cell, values, None if term.weight is None else self._by_row(term, term.weight))

    def _joint(self, scope: Sequence[Site], tensor: Tensor) -> Tensor:
        """Give a tensor of shape (starts, *scope, ...) a dimension for every latent."""
        if len(scope) == len(self.latents):
            return tensor
        return tensor[(slice(None), *(slice(None) if latent in scope else None for latent in self.latents))]

    def _by_state(self, factor: Factor) -> np.ndarray:
        """A factor as (starts, joint states, rows or 1)."""
        tensor = self._joint(factor.scope, factor.log_density)
        if len(factor.plates) > 1:
            lead = 1 + len(self.latents)
            tensor = tensor.expand(
                *tensor.shape[:lead],
                *(
                    1 if p == self.plate and n == 1 else p.size
                    for p, n in zip(factor.plates, tensor.shape[lead:], strict=True)
                ),
            )
            tensor = tensor.sum([lead + axis for axis, plate in enumerate(factor.plates) if plate != self.plate])
        if len(self.latents) != 1:
            tensor = tensor.expand(len(tensor), *self.sizes, -1).reshape(len(tensor), self.states, -1)
        return tensor.numpy()

    def _prepare(self, forms: Forms, factors: Sequence[np.ndarray]) -> tuple[np.ndarray, Any, Any]:
        """The kernel's natural parameters, its table of codes and its offsets."""
        starts = max([*map(len, factors), *(len(forms[features.cells][0]) for features in self.features)])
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
        rows = offsets[..., : self.plate.size]
        for factor in varying:
            rows += factor
        for features in self.squares:
            for (start, state), form in features.sharp.items():
                rows[start, state] += features.exact_log_density(form).numpy()
        return natural, table, offsets

    def _run(self, forms: Forms, wanted: str, rows: int | None = None) -> Pass:
        factors = [self._by_state(term.factor(forms)) for term in self.side]
        return self.design.run(*self._prepare(forms, factors), threads.available(), (wanted,), rows)

    def pointwise(self, forms: Forms) -> Tensor:
        return with_infinity(torch.from_numpy(self._run(forms, "pointwise").pointwise) + self.base)

    def factors(self, forms: Forms, rows: int | None = None) -> list[Factor]:
        scores = torch.from_numpy(self._run(forms, "scores", rows).scores)
        plate = Plate(self.plate.dim, scores.shape[-1], self.plate.name)
        scores = (
            scores.add_(self.base[: plate.size]).unflatten(1, self.sizes)
            if self.sizes
            else scores[:, 0] + self.base[: plate.size]
        )
        return [Factor(self.latents, (plate,), scores)]

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        side = [term.factor(forms) for term in self.side]
        factors = [self._by_state(factor) for factor in (*side, *extra)]
        inputs = (*self._prepare(forms, factors), threads.available())
        by_row = any(factor.shape[-1] > 1 and term.cells for term, factor in zip(self.side, factors, strict=False))
        done = self.design.run(*inputs, ("sums", "shares") if by_row else ("sums",))

        parts, shares = [], done.shares
        for features in self.features:
            if not isinstance(features, Squares):
                parts.append(features.statistics(done.sums, done.counts))
                continue
            with np.errstate(all="ignore"):
                moments, lost = features.moments(done.sums)
            if not len(shares) and lost.any():
                shares = self.design.run(*inputs, ("shares",)).shares
            parts.append(features.statistics(moments, lost, shares))
        for term, factor in zip(self.side, factors, strict=False):
            if term.cells is not None:
                parts.append(
                    term.statistics(self._weights(term, shares if factor.shape[-1] > 1 else done.sums[..., :1]))
                )
        rounding = self.total_weight * sum(features.worst for features in self.squares) + abs(self.base_total)
        return Sums(torch.from_numpy(done.log_likelihood + self.base_total), parts, 4e-16 * rounding)

    def _weights(self, term: Term, shares: np.ndarray) -> Tensor:
        """Weights by joint state, as the weights of a term's factor."""
        weights = torch.from_numpy(shares)
        if len(term.scope) == len(term.plates) == len(self.latents) == 1:
            return weights
        weights = weights.reshape(len(weights), *self.sizes, -1)
        others = [axis for axis, latent in enumerate(self.latents, 1) if latent not in term.scope]
        weights = weights.sum(others) if others else weights
        spread = weights[(..., *(slice(None) if plate == self.plate else None for plate in term.plates))]
        return spread.expand(*weights.shape[:-1], *(-1 if plate == self.plate else plate.size for plate in term.plates))
