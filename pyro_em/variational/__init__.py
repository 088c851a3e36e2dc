"""The learned E-step: q is in `guides` and `chains`, the loss in `elbo`, the loop in `loop`, a fit in `training`."""

from .fitted.approximation import Approximation
from .guides.amortized import AmortizedGuide
from .training.history import Step
from .training.run import train

__all__ = ["AmortizedGuide", "Approximation", "Step", "train"]
