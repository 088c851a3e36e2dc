"""Structure in; an engine for each set of rows and an update for each parameter out."""

from .build import make_plan
from .packing import Packing
from .plan import Expectation, Plan
from .tractable import require_fittable

__all__ = ["Expectation", "Packing", "Plan", "make_plan", "require_fittable"]
