"""Gaussian sites whose location is linear in Gaussian latents, or whose vector location is linear in parameters.

Once the operations have proved the degree, replays at zero and at each basis vector give the slopes. If those are
linear in the parameters too, the site is a regression on covariates that are affine in the latents.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import MULTIPLE_REGRESSION, REGRESSION
from ..posteriors import Term
from ..posteriors.blocks import integral_of
from ..program import Program, Replay, Role, Site, Unit, Value, broadcast_shape, inputs_of
from .drafts import Draft, Slot, as_affine, padded, trace_entries
from .entries import Entries, Pool, Unsuitable
from .linear import MOST_COVARIATES, is_linear

_FAR = 2.0**200  # so far out that an offset vanishes in the rounding, and leaves each slope exact


def basis_of(program: Program, unit: Unit, latents: Sequence[Site]) -> dict[str, Tensor]:
    """Values of the latents along a first dimension: all zero, and then each entry of u at `_FAR`, in every place."""
    integrals = [integral_of(latent, unit) for latent in latents]
    sizes = [own.size for own in integrals]
    vectors = torch.eye(sum(sizes) + 1, dtype=torch.float64)[:, 1:].mul(_FAR).split(sizes, 1)
    return {
        latent.name: part.reshape(len(part), *own.local).expand(len(part), *program.value(latent.value).shape)
        for latent, own, part in zip(latents, integrals, vectors, strict=True)
    }


def on_basis(
    draft: Draft,
    program: Program,
    value: Value | Replay,
    event: Sequence[int],
    params: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """A value's offset and slopes: (starts, *states, *shape, coordinates, 1 + the length of u)."""
    term = draft.term
    (found,) = program.over_states(draft.site, value if isinstance(value, Replay) else [value], params, draft.basis)
    lead, count = 1 + len(term.scope), max(map(len, draft.basis.values()), default=1)
    found = padded(found.double(), lead + 1, len(term.shape), event).movedim(lead, -1)
    found = found if event else found.unsqueeze(-2)
    if found.shape[-1] < count:
        return torch.nn.functional.pad(found, (0, count - 1))
    return torch.cat([found[..., :1], (found[..., 1:] - found[..., :1]) / _FAR], -1)


def _compact(tensor: Tensor, dims: int) -> Tensor:
    for dim in range(dims):
        if tensor.shape[dim] > 1 and torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor)):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def with_latents(program: Program, unit: Unit, draft: Draft) -> Draft:
    """The draft with an `Affine` term, whose only block is the site's value."""
    site, term = draft.site, draft.term
    integrals = program.integrals(site)
    draft = replace(draft, basis=basis_of(program, unit, integrals))
    assert term.columns is not None
    lead = term.columns.dim() - 1
    size = max(map(len, draft.basis.values())) - 1
    columns, slopes = term.columns, term.columns.new_zeros(*[1] * lead, term.columns.shape[-1], size)
    if site.role is Role.INTEGRATED:
        both = on_basis(draft, program, program.value(site.value), site.distribution.event_shape)[0]
        columns, slopes = torch.zeros_like(slopes[..., 0]), _compact(both[..., 1:], lead)
    draft.term = as_affine(
        term, columns=columns, slopes=(slopes,), integrals=integrals, is_prior=site.role is Role.INTEGRATED
    )
    return draft


class _Column(NamedTuple):
    ids: Tensor  # (*states, *shape, coordinates)
    values: Tensor  # (*states, *shape, 1 + the length of u)


def as_bilinear(program: Program, draft: Draft, pool: Pool) -> Draft:
    """The draft as a regression with tables of coefficients and scales, or `Unsuitable`."""
    slot, term = draft.slots["loc"], draft.term
    if not is_linear(slot.value, pool.parameters):
        raise Unsuitable("its location is not linear in the parameters")
    assert term.columns is not None
    lead = term.columns.dim() - 1
    replay = Replay([slot.value])
    zeros = {
        name: torch.zeros_like(pool.parameters[name].value)
        for name in sorted(inputs_of(slot.value) & pool.parameters.keys())
    }

    def at(values: Mapping[str, Tensor]) -> Tensor:
        params = {name: value[None] for name, value in {**zeros, **values}.items()}
        return on_basis(draft, program, replay, slot.event_shape, params)[0]

    fixed = at({})
    columns: list[_Column] = []
    for name, zero in zeros.items():
        marks = torch.arange(1, zero.numel() + 1, dtype=torch.float64)
        marks = (
            marks + 0.4 * torch.rand(len(marks), dtype=marks.dtype, generator=torch.Generator().manual_seed(0))
        ).view(zero.shape)
        for choices in _partitions(zero.shape):
            found: list[_Column] | None = []
            for chosen in choices:
                own = _columns(at({name: chosen}) - fixed, at({name: chosen * marks}) - fixed, marks, term)
                if own is None or found is None:
                    found = None
                    break
                found += own
            if found is not None:
                break
        else:
            raise Unsuitable(f"its location has more than {MOST_COVARIATES} covariates")
        first = pool.source(name).start - 1
        columns += [_Column(torch.where(ids > 0, ids + first, 0), values) for ids, values in found]
    columns = _merged(columns)
    if len(columns) > MOST_COVARIATES:
        raise Unsuitable(f"its location has more than {MOST_COVARIATES} covariates")

    # What the location has without any parameter is taken off the response.
    response = term.columns - _compact(fixed[..., 0], lead) if fixed[..., 0].any() else term.columns
    slopes = [_compact(own - fixed[..., 1:], lead) for own in getattr(term, "slopes", ())]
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
    slopes = [_compact(both[..., 1:], dims), *term.slopes] if term.slopes else []
    term = replace(term, covariates=_compact(both[..., 0], dims), slopes=tuple(slopes))
    scale = {name: entries for name, entries in draft.entries.items() if name != "loc"}
    family = MULTIPLE_REGRESSION if "tril" in scale else REGRESSION
    return replace(draft, family=family, term=term.simplified(), entries={"coef": Entries(coef), **scale})


def _partitions(shape: Sequence[int]) -> Iterator[Iterator[Tensor]]:
    """Ways to split a parameter's entries, coarsest first: not at all, along each dimension, and one by one."""
    size = math.prod(shape)
    numbers = torch.arange(size).view(shape)
    splits = [torch.zeros_like(numbers)]
    splits += [torch.unravel_index(numbers, shape)[dim] for dim in reversed(range(len(shape))) if 1 < shape[dim] < size]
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
    lead, found = len(term.scope), []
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
            found.append(_Column(_compact(own, own.dim() - 1), numbers * unit))
        else:  # each coordinate has a covariate of its own
            for coordinate, choice in enumerate(torch.eye(numbers.shape[-1], dtype=torch.long)):
                found.append(_Column(_compact(own * choice, own.dim() - 1), numbers[..., coordinate, None] * unit))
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
