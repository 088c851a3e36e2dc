"""A mixture of Gaussians, for data of shape (rows, columns)."""

import pyro
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import constraints

from ._parts import class_weights, classify, deviation, products, spread_rows


def model(x: Tensor, components: int = 2, covariance: str = "full") -> None:
    """`covariance` is "full", "tied", "diag" or "spherical"."""
    weights = class_weights(components)
    locs = pyro.param("locs", lambda: spread_rows(x, components))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        if covariance == "full":
            covs = pyro.param(
                "covs", lambda: deviation(x).square().diag().repeat(components, 1, 1), constraints.positive_definite
            )
            component = dist.MultivariateNormal(locs[z], covs[z])
        elif covariance == "tied":
            cov = pyro.param("cov", lambda: deviation(x).square().diag(), constraints.positive_definite)
            component = dist.MultivariateNormal(locs[z], cov)
        elif covariance == "diag":
            scales = pyro.param("scales", lambda: deviation(x).repeat(components, 1), constraints.positive)
            component = dist.Normal(locs[z], scales[z]).to_event(1)
        elif covariance == "spherical":
            scales = pyro.param("scales", lambda: deviation(x).mean().repeat(components), constraints.positive)
            component = dist.Normal(locs[z], scales[z][..., None]).to_event(1)
        else:
            raise ValueError(f"covariance={covariance!r} is not one of 'full', 'tied', 'diag', 'spherical'")
        pyro.sample("x", component, obs=x)


def guide(x: Tensor, components: int = 2, covariance: str = "full") -> None:
    """Log-odds that are quadratic in the row, as the true posterior's are."""
    features = products(x)
    with pyro.plate("rows", len(x)):
        classify("z", features, components)
