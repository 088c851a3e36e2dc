"""A Markov-switching regression of one series y (steps,) on x (steps, columns). An intercept is added.

A column of x that holds y's own lags makes it an autoregression.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import chain_of_states, deviation, follow, spread_rows


def model(x: Tensor, y: Tensor, states: int = 2) -> None:
    """Each regime has its own line and its own deviation."""
    intercept = pyro.param("intercept", lambda: spread_rows(y, states))
    slopes = pyro.param("slopes", torch.zeros(states, x.shape[1]))
    sd = pyro.param("sd", lambda: deviation(y).repeat(states), constraint=constraints.positive)
    for t, state in chain_of_states(y, states):
        pyro.sample(f"y_{t}", dist.Normal(intercept[state] + (slopes[state] * x[t]).sum(-1), sd[state]), obs=y[t])


def guide(x: Tensor, y: Tensor, states: int = 2) -> None:
    """Each step's evidence is quadratic in x and y, as the true posterior's is."""
    follow(torch.cat([x, y[:, None]], 1), states)
