"""For each distribution: its statistics, its natural parameters and its estimate."""

from typing import Any

import pyro.distributions
import torch

from . import continuous, discrete, gaussian
from .base import Argument, Family, Layout, Tables, Tie
from .forms import Form, Linear, Moments, Quadratic, Statistics, Totals
from .gaussian import MATRICES

# By exact type, since a subclass may have another density.
_FAMILIES: dict[type, Family] = {
    getattr(library, name): family()
    for module in (continuous, discrete, gaussian)
    for family in vars(module).values()
    if isinstance(family, type) and issubclass(family, Family)
    for name in vars(family).get("types", ())
    for library in (torch.distributions, pyro.distributions)
}
NORMAL = _FAMILIES[torch.distributions.Normal]
REGRESSION, MULTIPLE_REGRESSION = gaussian.Regression(), gaussian.MultipleRegression()


def family_of(distribution: Any) -> Family | None:
    """The family that has statistics for this distribution, if any has."""
    return _FAMILIES.get(type(distribution))


__all__ = [
    "MATRICES",
    "MULTIPLE_REGRESSION",
    "NORMAL",
    "REGRESSION",
    "Argument",
    "Family",
    "Form",
    "Layout",
    "Linear",
    "Moments",
    "Quadratic",
    "Statistics",
    "Tables",
    "Tie",
    "Totals",
    "family_of",
]
