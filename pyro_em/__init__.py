"""Fit an ordinary Pyro model by exact EM or as a VAE."""

from .em import ExactEM
from .errors import FitInterrupted, FitWarning, IntractableError
from .explaining import explain
from .fitting import fit
from .result import Fit

__all__ = ["ExactEM", "Fit", "FitInterrupted", "FitWarning", "IntractableError", "explain", "fit"]
