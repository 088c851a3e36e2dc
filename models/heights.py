"""Adult heights in centimetres, with the sexes unknown."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import classify, products


def model(x: Tensor) -> None:
    """Two Normals. State 0 of "sex" starts as the shorter."""
    share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
    mean = pyro.param("mean", torch.tensor([163.0, 175.0]))
    sd = pyro.param("sd", torch.tensor([7.0, 7.0]), constraint=constraints.positive)
    with pyro.plate("people", len(x)):
        sex = pyro.sample("sex", dist.Categorical(share))
        pyro.sample("height", dist.Normal(mean[sex], sd[sex]), obs=x)


def guide(x: Tensor) -> None:
    """Log-odds that are quadratic in the height, as the true posterior's are."""
    features = products(x)
    with pyro.plate("people", len(x)):
        classify("sex", features, 2)
