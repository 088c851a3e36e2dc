"""A Gaussian site as a regression on covariates that are affine in its Gaussian latents, or with a vector response.

Each slope of the location must be an entry of a parameter times a number. Replays at marked entries tell which.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import MULTIPLE_REGRESSION, REGRESSION
from ..posteriors import Term
from ..program import Program, broadcast_shape, without_repeats
from .basis import on_basis
from .drafts import Draft, Slot, as_affine, trace_entries
from .entries import Entries, Pool, Unsuitable
from .linear import MOST_COVARIATES, linear_location, require_few


class _Column(NamedTuple):
    ids: Tensor  # (*states, *shape, coordinates)
    values: Tensor  # (*states, *shape, 1 + the length of u)


def as_bilinear(program: Program, draft: Draft, pool: Pool) -> Draft:
    """The draft as a regression with tables of coefficients and scales, or `Unsuitable`."""
    slot, term = draft.slots["loc"], draft.term
    replay, zeros = linear_location(draft, pool)
    assert term.columns is not None
    lead = term.columns.dim() - 1

    def at(values: Mapping[str, Tensor]) -> Tensor:
        params = {name: value[None] for name, value in {**zeros, **values}.items()}
        return on_basis(draft, program, replay, slot.event_shape, params)[0]

    fixed = at({})
    columns: list[_Column] = []
    for name, zero in zeros.items():
        first = pool.source(name).start - 1
        found = _columns_of(lambda value, name=name: at({name: value}) - fixed, zero.shape, term)  # type: ignore[misc]
        columns += [_Column(torch.where(ids > 0, ids + first, 0), values) for ids, values in found]
    columns = _merged(columns)
    require_few(len(columns))

    # What the location has without any parameter is taken off the response.
    response = term.columns - without_repeats(fixed[..., 0], lead) if fixed[..., 0].any() else term.columns
    slopes = [without_repeats(own - fixed[..., 1:], lead) for own in getattr(term, "slopes", ())]
    draft = replace(draft, term=as_affine(term, columns=response, slopes=tuple(slopes)))
    draft.slots = draft.slots | {
        "loc": Slot(torch.zeros(slot.event_shape, dtype=torch.float64), slot.event_shape, (), "")
    }
    trace_entries(draft, pool)
    if not columns:
        return replace(draft, term=as_affine(draft.term).simplified())
    ids, values = (torch.broadcast_tensors(*parts) for parts in zip(*columns, strict=True))
    coef, both, term = torch.stack(ids, -1), torch.stack(values, -2), as_affine(draft.term)
    if not slot.event_shape:
        coef = coef[..., 0, :]
    elif len(term.shape) > lead - len(term.scope):  # a diagonal covariance has made its coordinates entries
        both = both.unsqueeze(lead)
    else:
        coef = coef.flatten(-2)
    dims = both.dim() - 2
    slopes = [without_repeats(both[..., 1:], dims), *term.slopes] if term.slopes else []
    term = replace(term, covariates=without_repeats(both[..., 0], dims), slopes=tuple(slopes))
    scale = {name: entries for name, entries in draft.entries.items() if name != "loc"}
    family = MULTIPLE_REGRESSION if "tril" in scale else REGRESSION
    return replace(draft, family=family, term=term.simplified(), entries={"coef": Entries(coef), **scale})


def _columns_of(slopes_at: Callable[[Tensor], Tensor], shape: torch.Size, term: Term) -> list[_Column]:
    """The covariates of one parameter, with its entries counted from 1."""
    marks = torch.arange(1, shape.numel() + 1, dtype=torch.float64)
    marks += 0.4 * torch.rand(len(marks), dtype=marks.dtype, generator=torch.Generator().manual_seed(0))
    marks = marks.view(shape)
    for choices in _partitions(shape):
        found: list[_Column] = []
        for chosen in choices:
            if (own := _columns(slopes_at(chosen), slopes_at(chosen * marks), marks, term)) is None:
                break
            found += own
        else:
            return found
    raise Unsuitable(f"its location has more than {MOST_COVARIATES} covariates")


def _partitions(shape: Sequence[int]) -> Iterator[Iterator[Tensor]]:
    """Ways to split a parameter's entries, coarsest first: not at all, along each dimension, and one by one."""
    size = math.prod(shape)
    numbers = torch.arange(size).view(shape)
    splits = [torch.zeros_like(numbers)]
    splits += [
        numbers // numbers.stride(dim) % shape[dim] for dim in reversed(range(len(shape))) if 1 < shape[dim] < size
    ]
    for labels in (*splits, numbers):
        if (count := int(labels.max()) + 1) <= MOST_COVARIATES:
            yield ((labels == label).double() for label in range(count))


def _columns(values: Tensor, marked: Tensor, marks: Tensor, term: Term) -> list[_Column] | None:
    """If each slope of each entry is one parameter entry times a number: those entries, counted from 1, and numbers."""
    used = values != 0
    ids = torch.where(used, marked / values, 0).floor().clamp(0, marks.numel()).long()
    expected = values * torch.cat([marks.new_zeros(1), marks.flatten()])[ids]
    if not ((marked - expected).abs() <= 1e-9 * marked.abs() + 1e-13 * marked.abs().max()).all():
        return None
    lead, found = len(term.scope), list[_Column]()
    for side in used.flatten(0, -2).any(0).nonzero()[:, 0].tolist():
        own, numbers = ids[..., side], values[..., side]
        for axis in term.axes:  # where a covariate is 0, any coefficient will do
            own = _agreed(own, own > 0, lead + axis)
        numbers = torch.where(own > 0, numbers, 0)
        for dim in range(numbers.dim()):
            numbers = (
                _agreed(numbers, (own > 0).expand(broadcast_shape(own.shape, numbers.shape)), dim)
                if numbers.shape[dim] > 1
                else numbers
            )
        unit = torch.eye(values.shape[-1], dtype=values.dtype)[side]
        if numbers.shape[-1] == 1:
            # The shocks of a running sum all have one coefficient, and would fill the memory if kept apart.
            found[-1:] = _merged([*found[-1:], _Column(without_repeats(own, own.dim() - 1), numbers * unit)])
        else:  # each coordinate has a covariate of its own
            for coordinate, choice in enumerate(torch.eye(numbers.shape[-1], dtype=torch.long)):
                found.append(
                    _Column(without_repeats(own * choice, own.dim() - 1), numbers[..., coordinate, None] * unit)
                )
    longest = max(term.axes, key=term.shape.__getitem__, default=None)
    if longest is None or not any(column.ids.shape[lead + longest] > 1 for column in found):
        return found
    # Coefficients that are picked by row make a cell for each; a few are quicker as columns.
    return None if marks.numel() <= min(64, term.shape[longest] - 1) and len(ids.unique()) > 2 else found


def _agreed(values: Tensor, matter: Tensor, dim: int) -> Tensor:
    """The values with size 1 along a dimension, if those that matter agree along it."""
    values = values.expand(matter.shape)
    first = values.take_along_dim(matter.byte().argmax(dim, keepdim=True), dim)
    return first if ((values == first) | ~matter).all() else values


def _merged(columns: list[_Column]) -> list[_Column]:
    """Add up the covariates that have the same coefficients."""
    found: dict[tuple, _Column] = {}
    for ids, values in columns:
        key = ids.shape, ids.numpy().tobytes()
        found[key] = _Column(ids, values + found[key].values if key in found else values)
    return list(found.values())
