"""A mixture of linear regressions of y (rows,) on x (rows, columns). An intercept is added."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import class_weights, classify, deviation, products, spread_rows


def model(x: Tensor, y: Tensor, components: int = 2) -> None:
    """Each component has its own line and its own deviation."""
    weights = class_weights(components)
    intercept = pyro.param("intercept", lambda: spread_rows(y, components))
    slopes = pyro.param("slopes", torch.zeros(components, x.shape[1]))
    sd = pyro.param("sd", lambda: deviation(y).repeat(components), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(intercept[z] + (slopes[z] * x).sum(-1), sd[z]), obs=y)


def guide(x: Tensor, y: Tensor, components: int = 2) -> None:
    """Log-odds that are quadratic in x and y, as the true posterior's are."""
    features = products(torch.cat([x, y[:, None]], 1))
    with pyro.plate("rows", len(x)):
        classify("z", features, components)
