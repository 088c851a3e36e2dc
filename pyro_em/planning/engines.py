"""Choose the E-step for each set of rows."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import IntractableError
from ..posteriors import Chain, Engine, Term, engine_for
from ..posteriors.affine import Affine
from ..posteriors.gathered import Gathered
from ..posteriors.gaussian import Gaussian
from ..posteriors.kalman import Kalman
from ..posteriors.slots import Timed
from ..program import Program, Role, Site, Timeline, Unit
from .drafts import evidence
from .plan import Part
from .rows import Rows


def parts_of(program: Program, rows: Mapping[Unit, Rows], terms: Mapping[Site, Term]) -> list[Part]:
    """An engine for each unit. It has each site's term, followed by one for its known labels if it has any."""
    parts = []
    for unit, own in rows.items():
        by_site = [[terms[site], *([] if site.label is None else [evidence(program, site)])] for site in unit.sites]
        if unit.timeline is None:
            latents, engine = own.latents, _for_rows(unit, by_site, own)
        else:
            latents = [variable.site for variable in unit.timeline.variables]
            engine = _for_chain(program, unit, by_site, own.weights)
        parts.append(Part(engine, latents, unit, own.scale, own.weights))
    return parts


def _for_rows(unit: Unit, by_site: Sequence[Sequence[Term]], rows: Rows) -> Engine:
    terms, gaussian = list[Term](), {}
    for site, (term, *labels) in zip(unit.sites, by_site, strict=True):
        if isinstance(term, Affine) and term.integrals:
            gaussian[term] = site
        elif unit.row_of and site not in rows.latents:
            terms += [_gathered(term, unit, site), *labels]
            continue
        terms += [term, *labels]
    if gaussian:
        return Gaussian(unit, terms, gaussian, rows.latents, rows.weights)
    return engine_for(terms, rows.latents, unit.plate, rows.weights)


def _gathered(term: Term, unit: Unit, site: Site) -> Term:
    assert unit.plate is not None
    group = unit.row_of[site][(..., *[None] * (len(term.shape) - len(site.shape)))]
    return Gathered(
        term.name, term.scope, (unit.plate,), (unit.rows,), (0,), term.cells, term.cell, inner=term, group=group
    )


def _for_chain(program: Program, unit: Unit, terms: Sequence[Sequence[Term]], weights: Tensor | None) -> Engine:
    timeline = unit.timeline
    assert timeline is not None
    timed = [
        Timed(term, strand.steps, timeline.axes(strand), strand.site.role is not Role.OBSERVED and term is some[0])
        for strand, some in zip(timeline.strands, terms, strict=True)
        for term in some
    ]
    roles = {variable.site.role: variable.site for variable in timeline.variables}
    if len(roles) > 1:
        raise IntractableError(
            f"the discrete latent {roles[Role.SUMMED].name!r} and the Gaussian latent {roles[Role.INTEGRATED].name!r} "
            'are in one chain, whose posterior then has a Gaussian for every path. Use inference="vae".'
        )
    return (Chain if Role.SUMMED in roles else Kalman)(timeline, timed, unit.plate, weights, _ends(program, timeline))


def _ends(program: Program, timeline: Timeline) -> Tensor:
    """The steps of each series up to its last observation, and at least 1."""
    observed = torch.zeros(timeline.steps, *timeline.sizes, dtype=torch.bool)
    for strand in timeline.strands:
        site, axes = strand.site, timeline.axes(strand)
        if site.role is Role.OBSERVED or site.label is not None:
            seen = torch.ones((), dtype=torch.bool)
            for mask in (site.mask, site.seen):
                seen = seen & mask if mask is not None and isinstance(program.value(mask), Tensor) else seen
            if seen.dim():
                seen = seen.expand(site.shape).movedim(axes, tuple(range(len(axes))))
                seen = seen.reshape(*seen.shape[: len(axes)], -1).any(-1)
            observed[strand.steps] |= seen
    series = observed.view(timeline.steps, -1).split(timeline.lengths)
    return torch.cat([(len(some) - some.flip(0).byte().argmax(0)).where(some.any(0), 1) for some in series])
