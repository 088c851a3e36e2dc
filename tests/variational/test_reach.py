"""Models that start at unit size, on data near a million."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints
from zoo import vae


def positive(name):
    return pyro.param(name, torch.tensor(1.0), constraint=constraints.positive)


@pytest.mark.parametrize("inference", ["vae", "variational_em"])
def test_a_latent_far_from_its_initial_prior(inference):
    def model(x):
        prior = dist.Normal(pyro.param("mean", torch.tensor(0.0)), positive("sd"))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.sample("z", prior), 5e4), obs=x)

    x = 1e6 + 2e5 * torch.randn(100).double()
    fit = vae(model, x, inference=inference, starts=1)
    found = dist.Normal(fit.params["mean"], (fit.params["sd"] ** 2 + 5e4**2).sqrt())
    assert fit.converged
    assert found.log_prob(x).sum() > dist.Normal(x.mean(), x.std(correction=0)).log_prob(x).sum() - 0.5


@pytest.mark.parametrize("centred", [False, True])
def test_an_intercept_far_from_the_data(centred):
    def model(x):
        mean, sd, noise = pyro.param("mean", torch.tensor(0.0)), positive("sd"), positive("noise")
        with pyro.plate("rows", len(x)):
            effect = pyro.sample("z", dist.Normal(0.0, sd if centred else 1.0)) * (1.0 if centred else sd)
            pyro.sample("x", dist.Normal(mean + effect[:, None], noise).expand(x.shape).to_event(1), obs=x)

    x = 1e6 + 2e5 * torch.randn(100, 1).double() + 5e4 * torch.randn(100, 4)
    fit, within = vae(model, x, max_steps=5000, starts=1), x.var(1).mean()
    assert fit.params["mean"].item() == pytest.approx(x.mean().item(), rel=0.02)
    assert fit.params["noise"].item() == pytest.approx(within.sqrt().item(), rel=0.05)
    assert fit.params["sd"].item() == pytest.approx((x.mean(1).var(correction=0) - within / 4).sqrt().item(), rel=0.1)
