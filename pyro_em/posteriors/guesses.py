"""Values for Gaussian latents from the data alone, on which one M-step gives a start."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .affine import Affine

_MOST_FEATURES = 1024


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
