"""The E-step for many rows with missing coordinates: those that lack the same ones go through the kernel together.

In one pattern, the density of what is seen is a sum of squares again, and the completed statistics are affine in it.
So a pattern is one entry of an `Affine` term whose u is the row itself.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..families import Moments, Quadratic
from ..families.forms import TINY
from ..program import Plate, Site
from .affine import Affine, Resolved
from .elimination import Tables
from .rows import Rows, has_few_states
from .terms import Cells, Factor, Forms, Sums, Term, gather

_PASS_SECONDS = 1e-4  # what a pass of the kernel costs before its first row


def frequent_patterns(terms: Sequence[Term], latents: Sequence[Site], plate: Plate) -> list[Tensor]:
    """The rows of each pattern that has enough of them for a pass of its own; none if `Patterns` does not apply."""
    gappy = [term for term in terms if type(term) is not Term]
    if len(gappy) != 1 or not isinstance(term := gappy[0], Affine) or not has_few_states(latents, plate):
        return []
    lead = len(term.scope)
    parts = [part for part in (*term.blocks, term.missing, term.weight, term.base) if part is not None]
    if term.missing is None or term.shape != (plate.size,) or term.kept[-1] > 1:
        return []
    if any(part.shape[:lead].numel() > 1 for part in parts) or term.missing.shape[lead] == 1:
        return []
    keys = np.packbits(term.missing.flatten(0, -2).numpy(), 1)
    order = np.lexsort(keys.T)
    edges = np.flatnonzero((keys[order[1:]] != keys[order[:-1]]).any(1)) + 1
    least = _PASS_SECONDS * plate.size / term.seconds
    bounds = np.stack([np.append(0, edges), np.append(edges, plate.size)], 1)
    return [torch.from_numpy(order[first:last]) for first, last in bounds[np.diff(bounds)[:, 0] >= least]]


class Patterns:
    """One engine for each frequent pattern, and one that conditions the remaining rows one by one."""

    description = "the fused kernel, for each frequent pattern of gaps"

    def __init__(
        self,
        terms: Sequence[Term],
        latents: Sequence[Site],
        plate: Plate,
        weights: Tensor | None,
        frequent: list[Tensor],
    ) -> None:
        self.terms, self.latents, self.plate, self.frequent = terms, tuple(latents), plate, frequent
        (gappy,) = (term for term in terms if isinstance(term, Affine))
        self.gappy, self.by_pattern = gappy, _by_pattern(gappy, torch.stack([rows[0] for rows in frequent]))
        self.cells = [Cells((*gappy.full[:-1], 1), gappy.width, quadratic=True) for _ in frequent]
        rare = torch.ones(plate.size, dtype=torch.bool).index_fill_(0, torch.cat(frequent), False).nonzero()[:, 0]
        self.engines: list[tuple[Tensor, Rows]] = []
        for rows, cells in zip([*frequent, rare], [*self.cells, None], strict=True):
            if not len(rows):
                continue
            few = replace(plate, size=len(rows))
            own = [term.on_rows(plate, few, rows) for term in terms]
            if cells is not None:
                place = terms.index(gappy)
                own[place] = replace(own[place], cells=cells, cell=None, missing=None).simplified()  # type: ignore[attr-defined, call-arg]
            self.engines.append((rows, Rows(own, latents, few, None if weights is None else weights[rows])))

    @property
    def all_in_kernel(self) -> bool:
        return all(engine.all_in_kernel for _, engine in self.engines)

    @property
    def seconds(self) -> float:
        return sum(engine.seconds for _, engine in self.engines)

    def describe(self, term: Term) -> str:
        engine = self.engines[0][1]
        return engine.describe(engine.terms[self.terms.index(term)])

    def reweighted(self, weights: Tensor) -> "Patterns":
        return Patterns(self.terms, self.latents, self.plate, weights, self.frequent)

    def _with_marginals(self, forms: Forms) -> tuple[Forms, Resolved]:
        """The forms, and for each pattern that of the coordinates which it has."""
        resolved = self.by_pattern.resolve(forms)
        assert resolved.gradient is not None
        axis, shape = len(self.by_pattern.full), (len(resolved.residual), *self.by_pattern.full)
        parts = (
            resolved.constant.expand(shape),
            resolved.gradient.expand(*shape, -1, -1),
            -resolved.residual.expand(*shape, -1),
        )
        marginals = map(Quadratic, *(part.split(1, axis) for part in parts))
        return {**forms, **dict(zip(self.cells, marginals, strict=True))}, resolved

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        forms, resolved = self._with_marginals(forms)
        sums = [
            engine.expect(forms, [Factor(own.scope, (engine.plate,), own.log_density[..., rows]) for own in extra])
            for rows, engine in self.engines
        ]
        parts, patterns = [part for each in sums for part in each.parts], set(self.cells)
        seen = gather([part for part in parts if part.cells in patterns]).values()
        weight, mean, scatter = Moments(
            *(torch.cat(same, len(self.by_pattern.full)) for same in zip(*seen, strict=True))
        )
        completed = self.by_pattern.moments(resolved, weight, mean, scatter / weight.clamp(min=TINY)[..., None, None])
        return Sums(
            torch.stack([each.log_likelihood for each in sums]).sum(0),
            [completed, *(part for part in parts if part.cells not in patterns)],
            sum(each.rounding for each in sums),
        )

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """From each engine's rows to all of them, along the last dimension."""
        joined = parts[0].new_empty(*parts[0].shape[:-1], self.plate.size)
        for (rows, _), part in zip(self.engines, parts, strict=True):
            joined[..., rows] = part
        return joined

    def pointwise(self, forms: Forms) -> Tensor:
        forms = self._with_marginals(forms)[0]
        return self._joined([engine.pointwise(forms) for _, engine in self.engines])

    def factors(self, forms: Forms, rows: int | None = None) -> list[Factor]:
        forms = self._with_marginals(forms)[0]
        scores = self._joined([engine.factors(forms)[0].log_density for _, engine in self.engines])
        return [Factor(self.latents, (self.plate,), scores)]

    def posterior(self, forms: Forms) -> Tables:
        return Tables(self.factors(forms), self.latents, self.plate)


def _by_pattern(term: Affine, examples: Tensor) -> Affine:
    """The term with one entry for each of these rows, whose T is u."""
    assert term.missing is not None
    lead, widths = [1] * len(term.full), [block.shape[-1] for block in term.blocks]
    slopes = torch.eye(term.width, dtype=torch.float64).view(*lead, term.width, -1).split(widths, -2)
    *covariates, columns = (torch.zeros(*lead, width, dtype=torch.float64) for width in widths)
    plain = Term(term.name, term.scope, (), (len(examples),), (), term.cells, term.cell, columns)
    missing = term.missing[..., examples, :]
    return Affine(**plain.fields(), covariates=next(iter(covariates), None), slopes=slopes, missing=missing)
