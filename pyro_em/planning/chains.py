"""From a rolled-up unit and its terms to the engine for a chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import IntractableError
from ..posteriors import Chain, Engine, Term
from ..posteriors.kalman import Kalman
from ..posteriors.slots import Timed
from ..program import Program, Role, Timeline, Unit


def chain_of(program: Program, unit: Unit, terms: Sequence[Sequence[Term]], weights: Tensor | None) -> Engine:
    """`terms` has, for each strand, its own term and then any for its known labels."""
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
