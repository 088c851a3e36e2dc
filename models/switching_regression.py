"""A Markov-switching regression of one series y (steps,) on x (steps, columns). An intercept is added.

A column of x that holds y's own lags makes it an autoregression.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import chain, deviation, spread_rows


def model(x: Tensor, y: Tensor, states: int = 2) -> None:
    """Each regime has its own line and its own deviation."""
    intercept = pyro.param("intercept", lambda: spread_rows(y, states))
    slopes = pyro.param("slopes", torch.zeros(states, x.shape[1]))
    sd = pyro.param("sd", lambda: deviation(y).repeat(states), constraint=constraints.positive)
    pyro.sample("y", chain(dist.Normal(intercept + x @ slopes.T, sd)), obs=y)


def guide(x: Tensor, y: Tensor, states: int = 2) -> None:
    """Nothing is left to draw: `DiscreteHMM` sums its states out, so the ELBO is the log-likelihood."""
