"""A hidden Markov model with Gaussian emissions, for one series y (steps,) or several (series, steps)."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import constraints

from ._parts import chain, deviation, spread_rows


def model(y: Tensor, states: int = 2) -> None:
    """Pad short series with NaN."""
    locs = pyro.param("locs", lambda: spread_rows(y[~y.isnan()], states))
    scales = pyro.param("scales", lambda: deviation(y.flatten()).repeat(states), constraint=constraints.positive)
    with pyro.plate("series", len(y)) if y.dim() > 1 else nullcontext():
        pyro.sample("y", chain(dist.Normal(locs, scales)), obs=y)


def guide(y: Tensor, states: int = 2) -> None:
    """Nothing is left to draw: `DiscreteHMM` sums its states out, so the ELBO is the log-likelihood."""
