"""The learned E-step: an automatic guide, SVI, and a q for each row."""

from .approximation import Approximation
from .guide import AmortizedGuide
from .history import Step
from .training import train

__all__ = ["AmortizedGuide", "Approximation", "Step", "train"]
