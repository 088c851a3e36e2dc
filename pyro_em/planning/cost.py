"""A rough cost of one EM step for one start, from sizes alone, so that the same seed always gives the same fit."""

import math

from ..posteriors.terms import TORCH_SECONDS
from .plan import Plan
from .sources import Reruns

_RUN_SECONDS = 1e-3  # of the model


def seconds_a_pass(plan: Plan) -> float:
    """It only has to tell cheap from costly."""
    total = 2e-8 * plan.size + sum(part.engine.seconds for part in plan.parts)
    for source in plan.numeric.sources:
        passes = 4 + min(plan.numeric.packing.size, 150) / 2
        total += TORCH_SECONDS * passes * sum(term.places.numel() for term in source.terms)
        total += 8 * _RUN_SECONDS * math.prod(source.sizes) if isinstance(source, Reruns) else 0
    return total + 1e-9
