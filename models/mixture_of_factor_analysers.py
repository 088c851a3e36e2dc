"""A mixture of factor analysers, for x of shape (rows, columns) with NaN for gaps."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import class_weights, classify, deviation, products, spread_rows, standardised, triangles


def model(x: Tensor, classes: int = 2, factors: int = 1) -> None:
    """Each class has its own `means` and `loadings` (classes, columns, factors). They share the deviations `noise`."""
    weights, means = class_weights(classes), pyro.param("means", lambda: spread_rows(x, classes))
    loadings = pyro.param("loadings", lambda: 0.3 * torch.randn(classes, x.shape[1], factors) * deviation(x)[:, None])
    noise = pyro.param("noise", lambda: deviation(x), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        k = pyro.sample("k", dist.Categorical(weights))
        z = pyro.sample("z", dist.Normal(torch.zeros(factors), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(means[k] + (loadings[k] @ z[..., None])[..., 0], noise).to_event(1), obs=x)


def guide(x: Tensor, classes: int = 2, factors: int = 1) -> None:
    """The class, and then factors that are linear in the row: on complete rows, the true posterior's form."""
    slopes = pyro.param("guide_factor_slopes", lambda: torch.zeros(classes, factors, x.shape[1]))
    offsets = pyro.param("guide_factor_offsets", lambda: torch.zeros(classes, factors))
    trils = triangles("guide_trils", classes, factors)
    with pyro.plate("rows", len(x)):
        k = classify("k", products(x), classes)
        loc = offsets[k] + (slopes[k] @ standardised(x).nan_to_num()[..., None])[..., 0]
        pyro.sample("z", dist.MultivariateNormal(loc, scale_tril=trils[k]))
