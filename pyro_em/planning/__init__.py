"""Structure in; an engine for each set of rows and an update for each parameter out."""

from .build import make_plan
from .packing import Packing
from .plan import Expectation, Plan

__all__ = ["Expectation", "Packing", "Plan", "make_plan"]
