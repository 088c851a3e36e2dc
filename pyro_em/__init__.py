"""Fit an ordinary Pyro model by exact EM or as a VAE."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .comparing import compare, likelihood_ratio_test
from .em import ExactEM
from .errors import FitInterrupted, FitWarning, IntractableError
from .explaining import explain
from .fitting import fit
from .result import Fit
from .scaled import load

if TYPE_CHECKING:
    from . import plots
    from .variational import AmortizedGuide

__all__ = [
    "AmortizedGuide",
    "ExactEM",
    "Fit",
    "FitInterrupted",
    "FitWarning",
    "IntractableError",
    "compare",
    "explain",
    "fit",
    "likelihood_ratio_test",
    "load",
    "plots",
]


def __getattr__(name: str) -> Any:
    """The names whose modules a fit by EM need not wait for."""
    if name == "AmortizedGuide":
        return import_module(".variational", __name__).AmortizedGuide
    if name == "plots":
        return import_module(".plots", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
