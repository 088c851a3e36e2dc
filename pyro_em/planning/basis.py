"""The slopes of a site's value and location in its Gaussian latents, from replays at zero and at each basis vector."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..posteriors.blocks import integral_of
from ..program import Program, Replay, Role, Site, Unit, Value, without_repeats
from .drafts import Draft, as_affine, padded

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
        columns, slopes = torch.zeros_like(slopes[..., 0]), without_repeats(both[..., 1:], lead)
    draft.term = as_affine(
        term, columns=columns, slopes=(slopes,), integrals=integrals, is_prior=site.role is Role.INTEGRATED
    )
    return draft
