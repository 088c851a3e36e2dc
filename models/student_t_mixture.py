"""A mixture with heavy tails, for data of shape (rows,) or (rows, columns)."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import class_weights, classify, deviation, products, spread_rows


def model(x: Tensor, components: int = 2) -> None:
    """Independent Student-t columns within a component, with one fitted number of degrees of freedom."""
    weights = class_weights(components)
    locs = pyro.param("locs", lambda: spread_rows(x, components))
    scales = pyro.param("scales", lambda: deviation(x).expand(locs.shape), constraint=constraints.positive)
    df = pyro.param("df", torch.tensor(5.0), constraint=constraints.interval(1.0, 1000.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.StudentT(df, locs[z], scales[z]).to_event(x.dim() - 1), obs=x)


def guide(x: Tensor, components: int = 2) -> None:
    """A small network, since the true log-odds level off in the tails."""
    features = products(x)
    with pyro.plate("rows", len(x)):
        classify("z", features, components, hidden=16)
