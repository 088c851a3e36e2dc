"""A rough cost of one EM step for one start, from sizes alone, so that the same seed always gives the same fit."""

import math

from ..posteriors import Term
from ..posteriors.rows import Rows
from .plan import Plan
from .sources import Reruns

_KERNEL, _TORCH, _RUN = (
    1e-10,
    4e-9,
    1e-3,
)  # seconds: a multiply-add in the kernel, an entry in torch, a run of the model


def seconds_a_pass(plan: Plan) -> float:
    """It only has to tell cheap from costly."""
    total = 2e-8 * plan.size
    for part in plan.parts:
        engine, slow = part.engine, part.engine.terms
        if isinstance(engine, Rows):
            design, slow = (
                engine.design,
                [term for term in engine.side if term.cells and term.places.numel() >= engine.plate.size],
            )
            total += _KERNEL * design.rows * engine.states * (design.features + design.codes.shape[1] + 12)
        total += _TORCH * sum(map(_entries, slow))
    for source in plan.numeric.sources:
        total += (
            _TORCH * (4 + min(plan.numeric.packing.size, 150) / 2) * sum(term.places.numel() for term in source.terms)
        )
        total += 8 * _RUN * math.prod(source.sizes) if isinstance(source, Reruns) else 0
    return total + 1e-9


def _entries(term: Term) -> int:
    width = 1 if term.columns is None else term.columns.shape[-1]
    return int(math.prod(latent.num_states for latent in term.scope)) * math.prod(term.shape) * width
