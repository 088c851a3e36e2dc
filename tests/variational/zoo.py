"""Small models and data for the tests of the variational side."""

import pyro
import pyro.distributions as dist
import torch
from torch import nn
from torch.distributions import constraints

import pyro_em


def vae(model, *args, **options):
    return pyro_em.fit(model, *args, **{"inference": "vae", "seed": 0, "progress": False, **options})


def em(model, *args, **options):
    return pyro_em.fit(model, *args, seed=0, progress=False, **options)


def mixture(x):
    share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
    mean = pyro.param("mean", torch.tensor([-1.0, 1.0]))
    sd = pyro.param("sd", torch.ones(2), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(share))
        pyro.sample("x", dist.Normal(mean[z], sd[z]), obs=x)


def two_clumps(rows=200):
    return torch.randn(rows) * 0.7 + 4.0 * (torch.rand(rows) < 0.4) - 2


def factors(x):
    loadings = pyro.param("loadings", lambda: 0.3 * torch.randn(2, x.shape[1]))
    noise = pyro.param("noise", torch.ones(x.shape[1]), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(z @ loadings, noise).to_event(1), obs=x)


def factor_scores(rows=200, columns=5):
    return torch.randn(rows, 2) @ torch.randn(2, columns) + 0.7 * torch.randn(rows, columns)


def factor_log_likelihood(params, x):
    covariance = params["loadings"].T @ params["loadings"] + params["noise"].square().diag()
    return dist.MultivariateNormal(torch.zeros_like(params["noise"]), covariance).log_prob(x.double())


class Autoencoder(nn.Module):
    def __init__(self, *layers, columns=12, hidden=80, latents=3):
        super().__init__()
        self.latents = latents
        self.encoder = nn.Sequential(nn.Linear(columns, hidden), nn.Tanh(), nn.Linear(hidden, 2 * latents))
        self.decoder = nn.Sequential(nn.Linear(latents, hidden), *layers, nn.Tanh(), nn.Linear(hidden, columns))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(self.latents), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, -1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


def bits(rows=256, columns=12):
    return torch.bernoulli((2 * torch.randn(rows, 2) @ torch.randn(2, columns)).sigmoid())
