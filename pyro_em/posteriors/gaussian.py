"""The E-step for Gaussian latents in independent blocks: rows, groups, or whatever crossed effects tie together.

Given the discrete states, a block's log joint is quadratic in its vector u. With P its precision and μ its mode,

    log ∫ exp(log joint) du = log joint(μ) − ½ log det(P / 2π)

and that is one more factor on the discrete latents.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import IntractableError
from ..families.forms import times
from ..families.gaussian import square_root
from ..program import Site, Unit
from .affine import Affine, Resolved
from .blocks import Blocks
from .elimination import sweep_over, with_infinity, with_infinity_
from .gaps import inverse_root
from .guesses import guessed, least_squares, principal
from .linear_rows import LinearRows
from .normals import Normals
from .terms import Factor, Forms, Sums, Term

_CHUNK = 2**19  # entries of the data that are centred at a time


class Solved(NamedTuple):
    """Tensors of shape (starts, *states, blocks or 1, ...)."""

    resolved: list[Resolved]
    mean: Tensor
    root: Tensor  # Rᵀ R is the covariance
    conditioning: float  # how many times its rounding the logarithm of the determinant may be off
    factors: list[Factor]  # of the other terms, and last that of the integral


class Gaussian:
    """`sites` has the site of each term that depends on the Gaussian latents; those all have one scope."""

    description = "exact Gaussian conditioning"
    noise: torch.Generator | None = None  # see `Affine.resolve`

    def __init__(
        self,
        unit: Unit,
        terms: Sequence[Term],
        sites: Mapping[Affine, Site],
        latents: Sequence[Site],
        weights: Tensor | None,
    ) -> None:
        self.unit, self.terms, self.sites, self.latents, self.weights = unit, terms, sites, latents, weights
        self.affine, self.others = list(sites), [term for term in terms if term not in sites]
        self.integrals = [latent for latent in latents if math.isinf(latent.num_states)]
        self.summed = [latent for latent in latents if latent not in self.integrals]
        self.scope, self.plates = self.affine[0].scope, () if unit.plate is None else (unit.plate,)
        for latent in self.scope:
            if not set(latent.plates) <= set(self.plates):
                raise IntractableError(
                    f"the discrete latent {latent.name!r} varies within the rows of the Gaussian latent "
                    f'{self.integrals[0].name!r}, so their joint posterior has too many states. Use inference="vae".'
                )
        self.blocks = Blocks(unit, sites, self.integrals)

    @cached_property
    def _data(self) -> dict[tuple[Affine, int], Tensor]:
        """The blocks that differ by row, with the rows first; none if anything else does, or there is a class."""
        plate = self.unit.plate
        if plate is None or self.others or self.scope or not self.blocks.aligned:
            return {}
        axes = {term: site.axis(plate) for term, site in self.sites.items()}
        for term, axis in axes.items():
            parts = [part for part in (*term.slopes, term.weight, term.missing, term.base) if part is not None]
            if term.kept[axis] > 1 or any(part.shape[axis] > 1 for part in parts):
                return {}
        data = {(term, n): block.movedim(axes[term], 0) for term in axes for n, block in enumerate(term.blocks)}
        data = {key: block for key, block in data.items() if len(block) > 1}
        return data if plate.size > 4 * sum(block[0].numel() for block in data.values()) else {}

    @cached_property
    def compressed(self) -> "Gaussian | None":
        """With complete data and no class, a few made-up rows with the data's first two moments give the same sums."""
        if not self._data:
            return None
        rows, total = _same_moments([block.flatten(1) for block in self._data.values()], self.weights)
        return self._on_rows(rows, rows.new_full((len(rows),), total / len(rows)))

    @cached_property
    def _linear(self) -> "tuple[LinearRows, Gaussian] | None":
        """Each row's mode and residuals are then affine in its data, so a few made-up rows give them for all."""
        if not self._data:
            return None
        rows = LinearRows([block.flatten(1) for block in self._data.values()])
        return rows, self._on_rows(rows.probes, None)

    def _on_rows(self, rows: Tensor, weights: Tensor | None) -> "Gaussian":
        """The engine for other values of `_data`, side by side."""
        plate, data = self.unit.plate, self._data
        assert plate is not None
        axes = {term: site.axis(plate) for term, site in self.sites.items()}
        sizes = [block[0].numel() for block in data.values()]
        few = replace(plate, size=len(rows))
        made = {key: part.view(-1, *data[key].shape[1:]) for key, part in zip(data, rows.split(sizes, 1), strict=True)}

        def shorter(item: Any, axis: int, **changes: Any) -> Any:
            shape = (*item.shape[:axis], few.size, *item.shape[axis + 1 :])
            return replace(item, shape=shape, plates=tuple(few if p == plate else p for p in item.plates), **changes)

        latents = {latent: shorter(latent, latent.axis(plate)) for latent in self.latents}
        sites = {}
        for term, axis in axes.items():
            *others, last = (
                made[term, n].movedim(0, axis) if (term, n) in made else b for n, b in enumerate(term.blocks)
            )
            integrals = tuple(latents[latent] for latent in term.integrals)
            own = shorter(term, axis, columns=last, covariates=next(iter(others), None), integrals=integrals)
            sites[own] = shorter(self.sites[term], axis)
        return Gaussian(Unit((), few), list(sites), sites, list(latents.values()), weights)

    @property
    def all_in_kernel(self) -> bool:
        return self.seconds < 1e-3  # then torch's threads would only spin

    @property
    def seconds(self) -> float:
        own = sum(term.seconds for term in self.terms) + 1e-10 * self.blocks.size**3
        return own if self.compressed is None else self.compressed.seconds

    def describe(self, term: Term) -> str:
        if term not in self.sites:
            return term.description
        return "Gaussian, row by row" if self.compressed is None else "Gaussian, from the data's moments"

    def reweighted(self, weights: Tensor) -> "Gaussian":
        return Gaussian(self.unit, self.terms, self.sites, self.latents, weights)

    def jittered(self, noise: torch.Generator) -> "Gaussian":
        """The engine on observations that are moved at random in each pass."""
        other = copy.copy(self.compressed or self)
        other.noise = noise
        return other

    def solve(self, forms: Forms) -> Solved:
        """The Gaussian posterior under each of the discrete states."""
        blocks, resolved = self.blocks, [term.resolve(forms, self.noise) for term in self.affine]
        matrices, vectors = zip(*map(blocks.information, self.affine, resolved), strict=True)
        precision = sum(matrices[1:], matrices[0])
        root, volume = inverse_root(
            precision if blocks.padding is None else precision + torch.diag_embed(blocks.padding)
        )
        total = volume if blocks.padding is None else volume - 0.5 * math.log(2 * math.pi) * blocks.padding.sum(-1)
        mean = times(root.mT, times(root, sum(vectors[1:], vectors[0])))
        for term, own in zip(self.affine, resolved, strict=True):
            total = total + blocks.by_block(term, term.weighted(own.log_density(blocks.by_entry(term, mean, 1))))
        total = total.expand(*total.shape[:-1], blocks.count)
        worst = float((root.diagonal(0, -2, -1).square() * precision.diagonal(0, -2, -1)).nan_to_num(0, 0, 0).max())
        integral = Factor(self.scope, self.plates, total if self.plates else total.sum(-1))
        return Solved(resolved, mean, root, worst, [*(term.factor(forms) for term in self.others), integral])

    def pointwise(self, forms: Forms) -> Tensor:
        if self._linear is None:
            return with_infinity(sweep_over(self.solve(forms).factors, self.summed, self.unit.plate).pointwise)
        rows, probe = self._linear
        solved, parts = probe.solve(forms), []
        first = solved.factors[-1].log_density[:, :1]
        for (term, site), own in zip(probe.sites.items(), solved.resolved, strict=True):
            residual = own.residual + times(own.gradient, probe.blocks.by_entry(term, solved.mean, 1))  # type: ignore[arg-type]
            residual = (residual * term.weights.sqrt()[..., None]).expand(len(first), *term.shape, -1)
            parts.append(residual.movedim(1 + site.axis(probe.unit.plate), 1).flatten(2))  # type: ignore[arg-type]
        residuals = torch.cat(parts, 2)
        peak = first + 0.5 * residuals[:, :1].square().sum(2)
        return with_infinity_(rows.mapped(residuals, lambda some: some.square_().sum(2)).mul_(-0.5).add_(peak))

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        """A factor in `extra` on a Gaussian latent asks for guesses in the place of its posterior, to start from."""
        starts = max((len(factor.log_density) for factor in extra if factor.scope[0] in self.integrals), default=0)
        if self.compressed is not None:
            marks = [factor._replace(scope=(self.compressed.integrals[0],)) for factor in extra]
            return self.compressed.expect(forms, marks)
        solved = self._guess(forms, starts) if starts else self.solve(forms)
        factors = [*solved.factors, *(factor for factor in extra if factor.scope[0] in self.summed)]
        sweep = sweep_over(factors, self.summed, self.unit.plate)
        found, blocks = sweep.backward(self.weights)[0], self.blocks
        parts = [term.statistics(own, forms) for term, own in zip(self.others, found, strict=False) if term.cells]
        weights, covariance = found[len(self.others)], solved.root.mT @ solved.root
        weights = weights if self.plates else weights[..., None].expand(*weights.shape, blocks.count)
        for term, resolved in zip(self.affine, solved.resolved, strict=True):
            own = (
                blocks.by_entry(term, values, rank) for rank, values in enumerate((weights, solved.mean, covariance))
            )
            parts.append(term.moments(resolved, *own))
        pointwise = sweep.pointwise
        total = pointwise.sum(1) if self.weights is None else pointwise @ self.weights
        entries = sum(math.prod(term.shape) for term in self.affine) * (
            1 if self.weights is None else float(self.weights.mean())
        )
        rows = blocks.count if self.weights is None else float(self.weights.sum())
        return Sums(with_infinity(total), parts, 1e-14 * entries + 2e-16 * rows * min(solved.conditioning, 1e10))

    def _guess(self, forms: Forms, starts: int) -> Solved:
        blocks, plate = self.blocks, self.unit.plate
        observed = [(term, site) for term, site in self.sites.items() if not term.is_prior and plate and blocks.aligned]
        features = [principal(term, [site.axis(plate)]) for term, site in observed]  # type: ignore[arg-type]
        lead = (starts, *[1] * len(self.scope))
        mean = guessed(features, starts, blocks.count, blocks.size).view(*lead, blocks.count, -1)
        spread = mean.new_ones(*lead, 1 if blocks.aligned else blocks.count, blocks.size)
        if (known := least_squares(blocks, self.affine, starts)) is not None:
            mean, spread = torch.where(known[1] > 0, known[0], mean), torch.where(known[1] > 0, known[1], spread)
        root = torch.diag_embed(0.1 * spread)
        nothing = Factor(self.scope, self.plates, mean.new_zeros(*lead, *[1] * len(self.plates)))
        resolved = [term.without_gaps().resolve(forms) for term in self.affine]
        return Solved(resolved, mean, root, 1.0, [*(term.factor(forms) for term in self.others), nothing])

    def posterior(self, forms: Forms) -> Normals:
        if self._linear is None:
            return Normals(self, self.solve(forms))
        rows, probe = self._linear
        solved = probe.solve(forms)
        nothing = Factor((), self.plates, solved.mean.new_zeros(1, 1))  # there is no class to weigh
        return Normals(self, solved._replace(mean=rows.mapped(solved.mean), factors=[nothing]))


def _same_moments(blocks: Sequence[Tensor], weights: Tensor | None) -> tuple[Tensor, float]:
    """Rows with the weighted mean and covariance of the blocks side by side, and the total weight."""
    count = len(blocks[0])
    share = torch.ones(count, dtype=torch.float64) if weights is None else weights
    total, width = float(share.sum()), sum(block.shape[1] for block in blocks)
    mean = torch.cat([share @ block for block in blocks]) / total
    scatter, step = mean.new_zeros(width, width), max(_CHUNK // width, 1)
    for first in range(0, count, step):
        centred = torch.cat([block[first : first + step] for block in blocks], 1).sub_(mean)
        scatter.addmm_(centred.T, centred if weights is None else centred * weights[first : first + step, None])
    spread = square_root(scatter) * math.sqrt(width / total)
    return torch.cat([mean + spread, mean - spread]), total
