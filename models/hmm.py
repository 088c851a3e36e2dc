"""A hidden Markov model with Gaussian emissions, for one series y (steps,) or several (series, steps)."""

import pyro
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import constraints

from ._parts import chain_of_states, deviation, follow, spread_rows


def model(y: Tensor, states: int = 2) -> None:
    """Pad short series with NaN."""
    locs = pyro.param("locs", lambda: spread_rows(y.flatten(), states))
    scales = pyro.param("scales", lambda: deviation(y.flatten()).repeat(states), constraint=constraints.positive)
    for t, state in chain_of_states(y, states):
        pyro.sample(f"y_{t}", dist.Normal(locs[state], scales[state]), obs=y[..., t])


def guide(y: Tensor, states: int = 2) -> None:
    """Each step's evidence is quadratic in its observation, as the true posterior's is."""
    follow(y[..., None], states)
