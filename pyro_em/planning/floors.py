"""The scale of the data, and from it the least deviation that a fit may reach.

A Gaussian likelihood has no maximum, since a component can shrink onto one value. The floor is a tenth of the smallest
gap between distinct values, kept between 1e-10 and 1e-3 of the column's deviation: far below any real cluster.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..posteriors import Term
from ..posteriors.affine import Affine
from ..program import Plate, compact

_SAMPLE, _MOST_ENTRIES = 2048, 2**18


def sample_step(rows: int, most: int = _SAMPLE) -> int:
    """The step that leaves at most so many rows. A file's sample takes it too, and so gives the floors of all its rows.

    The data may have a period, in its gaps say, and a long step that shared a factor with it would see only one phase.
    """
    step = math.ceil(rows / most)
    return step if step < 11 else next(own for own in itertools.count(step) if math.gcd(own, 2 * 3 * 5 * 7) == 1)


def sample_of(
    term: Term, columns: Tensor, shape: Sequence[int], plate: Plate | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """Values (n, items, width), their weights (n, items), and the items' shape.

    An item is a place among cells of this shape, rows aside.
    """
    lead = len(term.scope)
    row_axis = term.axes[term.plates.index(plate)] if plate in term.plates else None
    values = columns[(0,) * lead].expand(*term.shape, -1)
    weight = values.new_ones(()) if term.weight is None else term.weight.reshape(-1, *term.weight.shape[lead:]).any(0)
    if weights is not None and row_axis is not None:
        weight = weight * weights.view(-1, *[1] * (len(term.shape) - row_axis - 1))
    kept = [axis for axis, size in enumerate(shape[lead:]) if size > 1 and axis != row_axis]
    order = sorted(range(len(term.shape)), key=lambda axis: (axis in kept, axis != row_axis))
    items = math.prod(term.shape[axis] for axis in kept)
    values, weight = values.permute((*order, -1)), weight.expand(term.shape).permute(order)
    # Thinned first, since reshaping may copy; but not where little would be left.
    step = sample_step(len(values)) if order and order[0] not in kept else 1
    if step > 1 and (compact(weight[::step]) != 0).double().mean() > 0.1:
        values, weight = values[::step], weight[::step]
    values, weight = values.reshape(-1, items, values.shape[-1]), weight.reshape(-1, items)
    step = math.ceil(len(values) / _SAMPLE)
    item_shape = (*[1] * lead, *(size if axis in kept else 1 for axis, size in enumerate(term.shape)))
    if step > 1 and weight.stride(0):  # thinning must not leave only the gaps
        useful = (compact(weight) != 0).any(1).nonzero()[:, 0]
        rows = useful[:: math.ceil(len(useful) / _SAMPLE) or 1] if len(useful) else slice(1)
        return values[rows], weight[rows].double(), item_shape
    return values[::step], weight[::step].double(), item_shape


def spread_and_floor(values: Tensor, weights: Tensor, joint: bool) -> tuple[Tensor, Tensor]:
    """The deviation and the floor of each column, each of shape (items, width). `joint` is for a full covariance."""
    weight = weights.numpy()[..., None]
    data = np.where(weight > 0, values.numpy(), np.nan)
    anchor = np.nan_to_num(np.fmax.reduce(data, 0))
    share = weight / np.maximum(weight.sum(0), 1e-300)
    centred = np.nan_to_num(data - anchor)
    centred -= (centred * share).sum(0)
    deviation = np.sqrt((centred * centred * share).sum(0))
    gaps = np.diff(np.sort(data, 0), axis=0)
    gap = np.where(gaps > 0, gaps, np.inf).min(0, initial=np.inf)
    # A covariance matrix cannot hold variances much further apart than 1e14.
    floor = np.clip(gap / 10, (1e-7 if joint else 1e-10) * deviation, 1e-3 * deviation)
    if joint and values.shape[-1] > 1:
        standard = torch.from_numpy(centred * np.sqrt(share) / np.where(deviation > 0, deviation, 1)).movedim(0, 1)
        correlation = standard.mT @ standard + torch.diag_embed(torch.from_numpy(deviation == 0).double())
        floor = np.where(torch.linalg.eigvalsh(correlation)[:, :1].numpy() < 1e-14, 1e-3 * deviation, floor)
    size = np.where(anchor == 0, 1.0, np.abs(anchor))
    lone = 1e-12 if len(data) == 1 and not joint else 1e-6
    return torch.from_numpy(np.where(deviation > 0, deviation, size)), torch.from_numpy(
        np.where(deviation > 0, floor, lone * size)
    )


def floor_factor(term: Term) -> float:
    """A latent's variance cannot make the likelihood unbounded, and has no data of its own to take a scale from."""
    return 1e-40 if isinstance(term, Affine) and term.is_prior else 1.0


def statistics_sample(
    term: Term, plate: Plate | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """`sample_of` a term's T(x), with any Gaussian latents at standard normal values."""
    assert term.cell is not None and term.columns is not None
    if not isinstance(term, Affine):
        return sample_of(term, term.columns, term.cell.shape, plate, weights)
    samples = [sample_of(term, block, term.cell.shape, plate, weights) for block in term.blocks]
    # Beside Gaussian latents only the spread matters, and a few rows tell it.
    step = math.ceil(sum(sample[0].numel() for sample in samples) / _MOST_ENTRIES) if term.integrals else 1
    rows = slice(None, None, min(step, _SAMPLE // 128) if len(samples[0][0]) > _SAMPLE // 2 else 1)
    values = torch.cat([sample[0][rows] for sample in samples], -1)
    if term.integrals:
        sizes = torch.cat([slope.square().sum(-1).reshape(-1, slope.shape[-2]).mean(0) for slope in term.slopes]).sqrt()
        if not term.is_prior:  # observations have units of their own, which may be far below 1
            sizes[-term.columns.shape[-1] :] = 0
        values = values + sizes * torch.randn(
            values.shape, dtype=values.dtype, generator=torch.Generator().manual_seed(0)
        )
    return values, samples[0][1][rows], samples[0][2]
