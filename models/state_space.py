"""A linear-Gaussian state-space model, for one series y (steps, sensors) or several (series, steps, sensors)."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import average, deviation


def model(y: Tensor, states: int = 1) -> None:
    """state = state @ `moves` + unit noise, and y = `mean` + state @ `sensors` + `noise`. Mark gaps with NaN.

    The unit noise fixes the states' scale, but they are known only up to a rotation.
    """
    steps = y.flatten(0, -2)
    moves = pyro.param("moves", torch.linspace(0.9, 0.5, states).diag())
    sensors = pyro.param("sensors", lambda: 0.3 * torch.randn(states, y.shape[-1]) * deviation(steps))
    mean = pyro.param("mean", lambda: average(steps))
    noise = pyro.param("noise", lambda: deviation(steps), constraint=constraints.positive)
    start, shock = (dist.Normal(torch.zeros(states), scale).to_event(1) for scale in (10.0, 1.0))
    series = dist.GaussianHMM(start, moves, shock, sensors, dist.Normal(mean, noise).to_event(1), duration=y.shape[-2])
    with pyro.plate_stack("series", y.shape[:-2]):
        pyro.sample("y", series, obs=y)


def guide(y: Tensor, states: int = 1) -> None:
    """Nothing is left to draw: `GaussianHMM` integrates its states out, so the ELBO is the log-likelihood."""
