"""Values for Gaussian latents from the data alone, on which one M-step gives a start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .affine import Affine, Resolved
from .blocks import Blocks

_MOST_FEATURES = 1024
_RIDGE = 1e-9


def principal(term: Affine, axes: Sequence[int]) -> Tensor:
    """The term's observations, standardised, with a line for each place along these axes."""
    assert term.columns is not None
    values = term.columns[(0,) * len(term.scope)].expand(*term.shape, -1)
    values = values.movedim(tuple(axes), tuple(range(len(axes)))).reshape(
        math.prod(term.shape[axis] for axis in axes), -1
    )
    values = values - values.mean(0)
    return (values / values.square().mean(0).sqrt()).nan_to_num(0, 0, 0)


def guessed(features: Sequence[Tensor], starts: int, places: int, size: int) -> Tensor:
    """Of shape (starts, places, size): the principal components of the features, and then random mixes of them."""
    guesses = torch.randn(starts, places, size, dtype=torch.float64)
    if features and places > 1:
        joined = torch.cat(list(features), 1)[:, :_MOST_FEATURES]
        values, vectors = torch.linalg.eigh(joined.T @ joined / places)
        count = min(size, int((values > 1e-9 * values[-1]).sum()))
        first = len(values) - count
        components = (joined @ (vectors[:, first:] / values[first:].sqrt())).flip(1)
        components = components * torch.where(vectors[:, first:].sum(0).flip(0) < 0, -1, 1)
        guesses[0, :, :count] = components
        mixes = torch.linalg.qr(torch.randn(starts - 1, size, size, dtype=torch.float64)).Q
        guesses[1:] = 0.9 * guesses[0] @ mixes + 0.4 * guesses[1:]
    return guesses


def _known_slopes(term: Affine) -> Tensor:
    return term.slopes[-1] if term.known_slopes is None else term.known_slopes


def standardised(term: Affine) -> tuple[Tensor, Tensor, Tensor]:
    """In deviations of the observations: those less their mean, those as they are, and the slopes that are known."""
    assert term.columns is not None
    values, weights = torch.broadcast_tensors(term.columns[None], term.weights[..., None])
    axes = tuple(range(values.dim() - 1))
    shares = weights / weights.sum(axes).clamp(min=1e-300)
    centred = values - (shares * values).sum(axes)
    deviation = (shares * centred.square()).sum(axes).sqrt()
    units = torch.where(deviation > 0, 1 / deviation, 0)
    return centred * units, values * units, _known_slopes(term)[None] * units[:, None]


def least_squares(blocks: Blocks, terms: Sequence[Affine], starts: int) -> tuple[Tensor, Tensor] | None:
    """Estimates of the values whose slopes are known, and a spread for each, which is 0 for the other values.

    Such values have the data's units, and EM hardly leaves a start whose variances are in other units. They may
    carry the data's mean or not, so every other start has it taken out.
    """
    found = []
    for term in terms:
        if term.is_prior or not _known_slopes(term).any():
            continue
        centred, values, gradient = standardised(term)
        residual = torch.cat([centred, values])
        found.append(blocks.information(term, Resolved(residual, residual, gradient, [], [], None)))
    if not found:
        return None
    precision, vector = (sum(parts[1:], parts[0]) for parts in zip(*found, strict=True))
    diagonal = precision.diagonal(0, -2, -1)
    spread = torch.where(diagonal > 0, diagonal.rsqrt(), 0)
    scaled = precision * spread[..., None] * spread[..., None, :] + _RIDGE * torch.eye(blocks.size, dtype=spread.dtype)
    mean = spread * torch.linalg.solve(scaled, (spread * vector)[..., None])[..., 0]
    return mean[torch.arange(starts) % 2], spread
