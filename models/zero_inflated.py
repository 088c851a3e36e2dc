"""Zero-inflated Poisson regression of counts (rows,) on a design (rows, columns) that has its own intercept."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor


def model(design: Tensor, counts: Tensor) -> None:
    """A row is either one that never counts anything, or a Poisson."""
    count_coef = pyro.param("count_coef", torch.zeros(design.shape[1]))
    zero_coef = pyro.param("zero_coef", torch.zeros(design.shape[1]))
    with pyro.plate("rows", len(counts)):
        never = pyro.sample("never", dist.Bernoulli(logits=design @ zero_coef))
        pyro.sample("counts", dist.Poisson(torch.where(never == 1, 0.0, (design @ count_coef).exp())), obs=counts)


def guide(design: Tensor, counts: Tensor) -> None:
    """A row that counted something is certainly a Poisson; for a zero, the log-odds have the posterior's form."""
    slopes = pyro.param("guide_slopes", torch.zeros(design.shape[1], 2))
    linear, log_rate = (design @ slopes).unbind(-1)
    chance = torch.where(counts > 0, 0.0, (linear + log_rate.exp()).sigmoid())
    with pyro.plate("rows", len(counts)):
        pyro.sample("never", dist.Bernoulli(chance), infer={"enumerate": "parallel"})
