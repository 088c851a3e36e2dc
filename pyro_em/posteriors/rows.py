"""The E-step for independent rows that each have a short list of states: one fused, threaded pass over the data."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels import Pass, threads
from ..program import Plate, Site
from .elimination import Tables, with_infinity_
from .features import Items
from .fused import Fused, fits_kernel
from .terms import KERNEL_SECONDS, Factor, Forms, Sums, Term

# Several latents are crossed into one while that takes no more states than this.
MOST_JOINT_STATES = 128


def _fits(term: Term, plate: Plate) -> bool:
    return fits_kernel(term, [term.axes[term.plates.index(plate)]])


def has_few_states(latents: Sequence[Site], plate: Plate) -> bool:
    """Whether each row has one of each latent, and their joint states can be listed."""
    few = len(latents) == 1 or math.prod(latent.num_states for latent in latents) <= MOST_JOINT_STATES
    return few and all(latent.plates == (plate,) for latent in latents)


def suits(terms: Sequence[Term], latents: Sequence[Site], plate: Plate) -> bool:
    """Whether `Rows` can and should take these terms."""
    return has_few_states(latents, plate) and any(_fits(term, plate) for term in terms)


class Rows:
    """Terms that fit the kernel go through it. The others are computed in torch, and reach it as offsets."""

    description = "the fused kernel for independent rows"

    def __init__(self, terms: Sequence[Term], latents: Sequence[Site], plate: Plate, weights: Tensor | None) -> None:
        self.terms, self.latents, self.plate = terms, tuple(latents), plate
        self.sizes = tuple(int(latent.num_states) for latent in latents)
        self.states = math.prod(self.sizes)
        self.side = [term for term in terms if not _fits(term, plate)]
        self.base = torch.zeros(1, dtype=torch.float64)
        inside = [term for term in terms if term not in self.side]
        for term in inside:
            if term.base is not None:
                self.base = self.base + self._by_row(term, term.base).sum(1)
        self.base = self.base.expand(plate.size)
        self.base_total = float(self.base.sum() if weights is None else self.base @ weights)
        self.total_weight = plate.size if weights is None else float(weights.sum())

        self.all_in_kernel = not any(term.cells and term.places.numel() >= plate.size for term in self.side)
        self.fused = Fused({term: self._items(term) for term in inside}, self.states, plate.size, weights)
        self.design = self.fused.design

    @property
    def seconds(self) -> float:
        slow = [term for term in self.side if term.cells and term.places.numel() >= self.plate.size]
        return KERNEL_SECONDS * self.fused.work + sum(term.seconds for term in slow)

    def describe(self, term: Term) -> str:
        return term.description if term in self.side and term.differs_by_row else "fused kernel"

    def reweighted(self, weights: Tensor) -> "Rows":
        return Rows(self.terms, self.latents, self.plate, weights)

    def posterior(self, forms: Forms) -> Tables:
        return Tables(self.factors(forms), self.latents, self.plate)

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

    def _run(self, forms: Forms, wanted: str, rows: int | None = None) -> Pass:
        factors = [self._by_state(term.factor(forms)) for term in self.side]
        return self.design.run(*self.fused.arguments(forms, factors), threads.available(), (wanted,), rows)

    def pointwise(self, forms: Forms) -> Tensor:
        return with_infinity_(torch.from_numpy(self._run(forms, "pointwise").pointwise).add_(self.base))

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
        inputs = (*self.fused.arguments(forms, factors), threads.available())
        by_row = any(factor.shape[-1] > 1 and term.cells for term, factor in zip(self.side, factors, strict=False))
        done = self.design.run(*inputs, ("sums", "shares") if by_row else ("sums",))

        parts = self.fused.statistics(done, lambda: self.design.run(*inputs, ("shares",)).shares)
        for term, factor in zip(self.side, factors, strict=False):
            if term.cells is not None:
                parts.append(
                    term.statistics(
                        self._weights(term, done.shares if factor.shape[-1] > 1 else done.sums[..., :1]), forms
                    )
                )
        rounding = self.total_weight * self.fused.lost_digits + abs(self.base_total)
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
