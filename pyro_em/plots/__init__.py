"""Pictures of a fit. Each takes a matplotlib `ax`, or makes one, and returns it."""

from .climb import history, lower_bound
from .components import mixture, responsibilities
from .encoder import posteriors
from .series import states

__all__ = ["history", "lower_bound", "mixture", "posteriors", "responsibilities", "states"]
