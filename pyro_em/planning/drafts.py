"""A site with a known family, on its way to becoming a term."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError
from ..families import MATRICES, NORMAL, Argument, Family, family_of
from ..families.forms import IMPOSSIBLE
from ..families.maps import Chain
from ..posteriors import Term
from ..posteriors.affine import Affine
from ..program import Node, Plate, Program, Role, Site, Value, inputs_of, without_repeats
from ..program.sites import JOINT_NORMALS
from ..program.validation import first_row
from .entries import Entries, Pool, Tracer, Unsuitable
from .repeats import on_distinct_rows

_CATEGORICAL = family_of(dist.Categorical(torch.ones(1)))


class Slot(NamedTuple):
    """An argument of a family, as dataflow."""

    value: Value
    event_shape: tuple[int, ...]
    chain: Chain
    matrix: str


@dataclass(eq=False)
class Draft:
    """The term has its data; its cells are still to be chosen."""

    site: Site
    family: Family
    slots: dict[str, Slot]
    term: Term
    plate: Plate | None = None  # of the rows
    row_weights: Tensor | None = None
    row_place: Tensor | None = None  # if `entries` has only the distinct rows: each row's place among them
    basis: dict[str, Tensor] = field(default_factory=dict)  # of its Gaussian latents; see `basis.basis_of`
    entries: dict[str, Entries] = field(default_factory=dict)  # of shape (*states, *shape, *event), where 1 broadcasts

    @property
    def width(self) -> int:
        """The length of T(x)."""
        if isinstance(self.term, Affine):
            return self.term.width
        if self.term.columns is not None:
            return self.term.columns.shape[-1]
        return (*next(iter(self.slots.values())).event_shape, 2)[0]

    @property
    def matrix(self) -> str:
        return "".join(slot.matrix for slot in self.slots.values())


def bare_term(site: Site, scope: tuple[Site, ...]) -> Term:
    """A term with the site's dimensions and nothing else."""
    return Term(site.name, scope, site.plates, site.shape, tuple(map(site.axis, site.plates)))


def padded(tensor: Tensor, lead: int, rank: int, event_shape: Sequence[int] = ()) -> Tensor:
    """Give a compact value `rank` dimensions between its `lead` first ones and its event, which is made whole."""
    missing = lead + rank + len(event_shape) - tensor.dim()
    if missing:
        tensor = tensor.reshape((*tensor.shape[:lead], *[1] * missing, *tensor.shape[lead:]))
    return tensor.expand(*tensor.shape[: lead + rank], *event_shape) if event_shape else tensor


def draft_of(program: Program, site: Site, outer: Tensor | float) -> Draft | None:
    """The site as a family's statistics, or None if it has none or its data depends on parameters."""
    # A subclass that keeps the `log_prob`, as OrderedLogistic does, only computes the probabilities.
    listed = type(site.distribution).log_prob is dist.Categorical.log_prob
    family = _CATEGORICAL if listed else family_of(site.distribution)
    if family is None:
        return None
    masks = () if site.role is not Role.OBSERVED else tuple(mask for mask in (site.mask, site.seen) if mask is not None)
    given = family.given(site.distribution)
    values = [_picked(program, site, item, 0) for item in given]
    values += [program.value(item) for item in (site.value, site.scale, *masks)]
    if not inputs_of(*values).isdisjoint(program.parameters):
        return None

    scope = program.scope(site)
    found = iter(program.over_states(site, [value for value in values if isinstance(value, Node | Tensor)]))

    def take(event_shape: Sequence[int] = ()) -> Tensor:
        return padded(next(found)[0], len(scope), len(site.shape), event_shape)

    extras = [take().double() for _ in given]
    value = take(site.distribution.event_shape)
    scale = (take() if isinstance(site.scale, Tensor) else site.scale) / outer
    term = bare_term(site, scope)
    for _ in masks:
        term.weight = take() if term.weight is None else term.weight & take()
    if torch.as_tensor(scale != 1).any():
        scale = padded(torch.as_tensor(scale, dtype=torch.float64), 0, len(scope) + len(site.shape))
        term.weight = scale if term.weight is None else term.weight * scale

    term.codes = family.codes(value)
    if term.codes is None:
        term.columns, term.base = family.columns(value.double(), *extras), family.base(value.double(), *extras)
        _require_finite(program, site, term)
    if term.base is not None:
        term.base = term.base.clamp(min=IMPOSSIBLE)
        term.base = term.base if term.weight is None else torch.where(term.weight == 0, 0, term.base * term.weight)
    if site.present is not None and isinstance(site.distribution, JOINT_NORMALS):
        missing = ~padded(site.present, 0, len(scope) + len(site.shape), site.distribution.event_shape)
        if (missing.any(-1) & ~missing.all(-1)).any():
            term = as_affine(term, missing=missing)
    with program.tape:
        arguments = family.read(site.distribution)
    slots = {name: _slot(program, site, family, name, item) for name, item in arguments.items()}
    return Draft(site, family, slots, term)


def as_affine(term: Term, **changes: Any) -> Affine:
    """The term as an `Affine` one, with some fields changed. Values that do not count move to their column's mean."""
    found = replace(term if isinstance(term, Affine) else Affine(**term.fields()), **changes)
    if isinstance(term, Affine) or found.is_prior or (found.missing is None and found.weight is None):
        return found
    assert found.columns is not None
    seen = (found.weights[0, ..., None] != 0) & (True if found.missing is None else ~found.missing)
    columns = found.columns.where(seen, math.nan)
    axes = [len(term.scope) + max(term.axes, key=term.shape.__getitem__)] if term.axes else list(range(columns.dim()))
    return replace(found, columns=found.columns.where(seen, columns.nanmean(axes, keepdim=True).nan_to_num()))


def _require_finite(program: Program, site: Site, term: Term) -> None:
    assert term.columns is not None
    if term.columns.sum().isfinite():
        return
    bad = ~term.columns.isfinite().all(-1)
    bad = bad if term.weight is None else bad & (term.weight != 0)
    if bad.any():
        row = first_row(program, site, bad.reshape(-1, *bad.shape[len(term.scope) :]).any(0))
        raise DataError(
            site.name,
            f"{row} lies on the edge of the "
            f"support of a {type(site.distribution).__name__}, where the density can be 0 or infinite. "
            "Move such values inside, or model them apart.",
        )
    term.columns = term.columns.nan_to_num(0, 0, 0)


def _picked(program: Program, site: Site, tensor: Tensor, event_dim: int) -> Value:
    return program.value(tensor) if site.component is None else program.recorded(lambda: site.pick(tensor, event_dim))


def _slot(program: Program, site: Site, family: Family, name: str, argument: Argument) -> Slot:
    tensor, event_dim = argument.tensor, family.domains[name].event_dim
    event_shape = tuple(tensor.shape[tensor.dim() - event_dim :])
    return Slot(_picked(program, site, tensor, event_dim), event_shape, argument.chain, argument.matrix)


def evidence(program: Program, site: Site) -> Term:
    """The term that rules out every state of a partly known latent but the known one."""
    assert site.label is not None and site.present is not None
    (latent,) = (own for own in program.scope(site) if own.name in inputs_of(program.value(site.value)))
    term = bare_term(site, (latent,))
    matches = site.spread(site.states) == site.label[None]
    wrong = (
        ~matches
        & site.present
        & (True if site.mask is None else site.mask[(..., *[None] * len(site.distribution.event_shape))])
    )
    wrong = wrong.flatten(len(site.shape) + 1).any(-1) if site.distribution.event_shape else wrong
    term.base = wrong.double() * IMPOSSIBLE
    return term


def trace_entries(draft: Draft, pool: Pool) -> None:
    """Fill in `draft.entries`, or raise `Unsuitable`."""
    term = draft.term
    states = math.prod(latent.num_states for latent in term.scope)
    rows, values = max(term.shape, default=1), [slot.value for slot in draft.slots.values()]
    if not draft.family.has_floor and term.shape.count(rows) == 1 and (fewer := on_distinct_rows(values, rows)):
        values, draft.row_place = fewer
    if any(states * math.prod(value.shape) > 2**25 for value in values):
        raise Unsuitable("its arguments differ in too many places to list")
    tracer = Tracer(pool, term.scope)
    found = {}
    for (name, slot), value in zip(draft.slots.items(), values, strict=True):
        entries = tracer.trace(value, slot.chain)
        ids = padded(entries.ids, len(term.scope), len(term.shape), slot.event_shape)
        found[name] = replace(entries, ids=without_repeats(ids, len(term.scope) + len(term.shape)))
    draft.entries = found
    if draft.matrix and _is_diagonal(found["tril"].ids):
        _as_independent_normals(draft, pool)


def _is_diagonal(ids: Tensor) -> bool:
    return not ids.tril(-1).any() and not ids.triu(1).any()


def _as_independent_normals(draft: Draft, pool: Pool) -> None:
    term, loc, matrix = draft.term, draft.entries["loc"], draft.entries["tril"]
    assert term.columns is not None
    scale = pool.mapped(matrix.ids.diagonal(0, -2, -1), MATRICES[draft.matrix][2])
    weight = None if term.weight is None else term.weight[..., None]
    shape = (*term.shape, term.columns.shape[-1])
    draft.term = Term(
        term.name, term.scope, term.plates, shape, term.axes, columns=term.columns[..., None], weight=weight
    )
    if isinstance(term, Affine):
        if term.missing is not None:
            draft.term.weight = ~term.missing if weight is None else weight * ~term.missing
        slopes = tuple(slope.unsqueeze(-2) for slope in term.slopes)
        own = Affine(**draft.term.fields(integrals=term.integrals), slopes=slopes, is_prior=term.is_prior)
        draft.term = own.simplified()
    draft.entries = {"loc": loc, "scale": Entries(scale, matrix.normalised, matrix.slack)}
    draft.family, draft.slots = NORMAL, {}
