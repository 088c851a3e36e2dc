"""A linear mixed model in long form: y = x · fixed + z · effects[group] + noise, with groups coded from 0."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import deviation, triangles


def model(group: Tensor, x: Tensor, z: Tensor, y: Tensor) -> None:
    """x and z are (rows, columns), with a column of ones for an intercept. The effects have the factor `tril`."""
    fixed = pyro.param("fixed", torch.zeros(x.shape[1]))
    tril = pyro.param("tril", lambda: deviation(y) * torch.eye(z.shape[1]), constraint=constraints.lower_cholesky)
    sd = pyro.param("sd", lambda: deviation(y), constraint=constraints.positive)
    with pyro.plate("groups", int(group.max()) + 1):
        effects = pyro.sample("effects", dist.MultivariateNormal(torch.zeros(z.shape[1]), scale_tril=tril))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(x @ fixed + (z * effects[group]).sum(-1), sd), obs=y)


def guide(group: Tensor, x: Tensor, z: Tensor, y: Tensor) -> None:
    """A Normal of its own for each group, in the units of y."""
    groups, unit = int(group.max()) + 1, deviation(y)
    locs = pyro.param("guide_locs", lambda: torch.zeros(groups, z.shape[1]))
    trils = triangles("guide_trils", groups, z.shape[1])
    with pyro.plate("groups", groups):
        pyro.sample("effects", dist.MultivariateNormal(unit * locs, scale_tril=unit * trils))
