"""Factor analysis, for x of shape (rows, columns) with NaN for gaps."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import average, deviation, standardised, triangles


def model(x: Tensor, factors: int = 1) -> None:
    """`loadings` is (factors, columns), and is known only up to a rotation. `noise` holds deviations."""
    mean = pyro.param("mean", lambda: average(x))
    loadings = pyro.param("loadings", lambda: 0.3 * torch.randn(factors, x.shape[1]) * deviation(x))
    noise = pyro.param("noise", lambda: deviation(x), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(factors), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(mean + z @ loadings, noise).to_event(1), obs=x)


def guide(x: Tensor, factors: int = 1) -> None:
    """A mean that is linear in the row, and one covariance for all: on complete rows, the true posterior's form."""
    slopes = pyro.param("guide_slopes", lambda: torch.zeros(x.shape[1], factors))
    loc = pyro.param("guide_offsets", lambda: torch.zeros(factors)) + standardised(x).nan_to_num() @ slopes
    tril = triangles("guide_tril", factors)
    with pyro.plate("rows", len(x)):
        pyro.sample("z", dist.MultivariateNormal(loc, scale_tril=tril))
