"""A Gaussian site whose statistics T are not all known: they are affine in Gaussian latents, or have gaps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import Moments, Quadratic
from ..families.forms import times
from ..program import Site, broadcast_shape
from .gaps import Filled, Gaps
from .sums import Summer
from .terms import Forms, Part, Term


class Resolved(NamedTuple):
    """At given parameters, an entry's log-density is constant − ½ ‖residual + gradient · u‖², before its weight."""

    constant: Tensor
    residual: Tensor
    gradient: Tensor | None
    blocks: list[Tensor]  # T at u = 0, with the gaps filled
    slopes: list[Tensor]
    filled: Filled | None

    def log_density(self, u: Tensor | None) -> Tensor:
        residual = self.residual if u is None or self.gradient is None else self.residual + times(self.gradient, u)
        if residual.shape[-1] == 1:
            return torch.addcmul(self.constant, residual[..., 0], residual[..., 0], value=-0.5)
        return self.constant - 0.5 * residual.square().sum(-1)


@dataclass(eq=False)
class Affine(Term):
    """T is `covariates` and then `columns`, each plus its slopes times u, the latents' values at the entry's place.

    The two blocks are kept apart, since they repeat themselves along different dimensions.
    """

    covariates: Tensor | None = None
    slopes: tuple[Tensor, ...] = ()  # for each block, (..., its width, the length of u)
    missing: Tensor | None = None  # like `columns`
    is_prior: bool = False  # of one of the latents
    known_slopes: Tensor | None = None  # of the residual, those that no parameter moves, if they are not in `slopes`

    @property
    def blocks(self) -> list[Tensor]:
        return [block for block in (self.covariates, self.columns) if block is not None]

    @property
    def width(self) -> int:
        return sum(block.shape[-1] for block in self.blocks)

    @property
    def full(self) -> tuple[int, ...]:
        return (*(int(latent.num_states) for latent in self.scope), *self.shape)

    @cached_property
    def weights(self) -> Tensor:
        """`weight`, as numbers with a dimension of starts."""
        if self.weight is None:
            return torch.ones((1,) * (1 + len(self.full)), dtype=torch.float64)
        return self.weight[None].double()

    @property
    def kept(self) -> tuple[int, ...]:
        """The shape over which the cells vary."""
        assert self.cells is not None
        return self.cells.shape if self.cell is None else tuple(self.cell.shape)

    @cached_property
    def _moving(self) -> list[int]:
        """The blocks that depend on u, or on gaps that do."""
        gappy = len(self.slopes) - 1 if self.missing is not None else None
        return [block for block, slope in enumerate(self.slopes) if block == gappy or slope.any()] or [0][
            : len(self.slopes)
        ]

    @cached_property
    def _summer(self) -> Summer:
        return Summer(self.full, self.kept)

    @cached_property
    def _gaps(self) -> Gaps | None:
        if self.missing is None:
            return None
        lead = broadcast_shape(
            self.kept, *(part.shape[: len(self.full)] for part in (*self.blocks, *self.slopes)), self.weights.shape[1:]
        )
        lead = (*self.full[: len(self.scope)], *broadcast_shape(lead, self.missing.shape[:-1])[len(self.scope) :])
        return Gaps(self.missing.expand(*lead, -1), self.kept)

    def resolve(self, forms: Forms, noise: torch.Generator | None = None) -> Resolved:
        """With `noise`, the observations are moved at random, differently for each start."""
        assert self.cells is not None
        form = forms[self.cells] if self.cell is None else forms[self.cells].take(self.cells.shape, self.cell)
        assert isinstance(form, Quadratic)
        blocks, slopes = [block[None] for block in self.blocks], [slope[None] for slope in self.slopes]
        roots = form.root.split([block.shape[-1] for block in blocks], -1)
        if noise is not None and not self.is_prior:
            shape = len(form.root), *[1] * len(self.scope), *self.shape, blocks[-1].shape[-1]
            blocks[-1] = (
                blocks[-1] + torch.randn(shape, dtype=torch.float64, generator=noise) / roots[-1].norm(dim=-2).mean()
            )
        residual = sum(map(times, roots, blocks), -form.target)
        products = [_product(roots[block], slopes[block]) for block in self._moving]
        gradient = sum(products[1:], products[0]) if slopes else None
        if self._gaps is None or not roots[-1].any():  # a flat form, which makes a start, leaves the fillers in
            return Resolved(form.constant, residual, gradient, blocks, slopes, None)
        sides = [residual[..., None], *([] if gradient is None else [gradient])]
        lead = broadcast_shape(*(side.shape[:-1] for side in sides))
        both = torch.cat([side.expand(*lead, -1) for side in sides], -1)
        filled = self._gaps.fill(roots[-1], both)
        both = both + torch.einsum("...ij,...jk->...ik", roots[-1], filled.change)
        blocks[-1] = blocks[-1] + filled.change[..., 0]
        if slopes:
            slopes[-1], gradient = slopes[-1] + filled.change[..., 1:], both[..., 1:]
        return Resolved(form.constant + filled.constant, both[..., 0], gradient, blocks, slopes, filled)

    def moments(self, resolved: Resolved, weights: Tensor, mean: Tensor | None, covariance: Tensor | None) -> Part:
        """The statistics, given each entry's weight and the posterior moments of its u."""
        assert self.cells is not None
        if self.cells.constant:
            return self.cells.nothing(max(len(weights), len(resolved.residual), 1 if mean is None else len(mean)))
        blocks, slopes = resolved.blocks, None
        weights = weights if self.weight is None else weights * self.weight
        if mean is not None:
            blocks = [
                own + times(resolved.slopes[n], mean) if n in self._moving else own for n, own in enumerate(blocks)
            ]
            lead = broadcast_shape(*(slope.shape[:-2] for slope in resolved.slopes))
            slopes = torch.cat([slope.expand(*lead, -1, -1) for slope in resolved.slopes], -2)
        found = self._summer.moments(weights, blocks, slopes, covariance)
        if self._gaps is not None and resolved.filled is not None:
            before = self.width - self._gaps.size
            extra = torch.nn.functional.pad(self._gaps.scatter(resolved.filled, weights), (before, 0, before, 0))
            found = Moments(found.weight, found.mean, found.scatter + extra)
        return self.part(found)

    def entries(self, forms: Forms) -> Tensor:
        """At u = 0."""
        return self.weighted(self.resolve(forms).log_density(None))

    def summed(self, weights: Tensor, forms: Forms) -> Part:
        return self.moments(self.resolve(forms), weights, None, None)

    def given(self, values: Mapping[Site, Tensor], shape: Sequence[int]) -> Term:
        blocks = [self._at(block, values, shape) for block in self.blocks]
        if self.integrals:
            lead = broadcast_shape(*(values[latent].shape[:-1] for latent in self.integrals))
            u = torch.cat([values[latent].expand(*lead, -1) for latent in self.integrals], -1)
            blocks = [
                own + times(self._at(slope, values, shape), u) for own, slope in zip(blocks, self.slopes, strict=True)
            ]
        plain = super().given(values, shape).fields(columns=blocks[-1])
        return Affine(
            **plain, covariates=blocks[0] if len(blocks) > 1 else None, missing=self._at(self.missing, values, shape)
        )

    def without_gaps(self) -> "Affine":
        """With each gap at its filler, the column's mean."""
        return replace(self, missing=None)

    def simplified(self) -> Term:
        """A plain term, if nothing is unknown."""
        if self.integrals or self.missing is not None:
            return self
        lead = broadcast_shape(*(block.shape[:-1] for block in self.blocks))
        return Term(**self.fields(columns=torch.cat([block.expand(*lead, -1) for block in self.blocks], -1)))

    @property
    def seconds(self) -> float:
        return super().seconds * (8 + math.prod(self.slopes[0].shape[-1:]) if self.slopes else 8)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-1] == 1:
        return left * right
    return left @ right if left.numel() * right.numel() < 2**14 else torch.einsum("...ij,...jk->...ik", left, right)
