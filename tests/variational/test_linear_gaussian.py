"""Models whose maximum is known, fitted with the automatic guide: from EM's start, and by SVI alone."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import positive, real
from torch.distributions import constraints
from zoo import em, vae

pytestmark = pytest.mark.usefixtures("float64")


def principal_components(x):
    loadings = pyro.param("loadings", lambda: 0.3 * torch.randn(3, x.shape[1]))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        loc = pyro.param("mean", torch.zeros(x.shape[1])) + z @ loadings
        pyro.sample("x", dist.Normal(loc, positive("sd", 1.0)).to_event(1), obs=x)


@pytest.mark.parametrize(("starts", "noise"), [(None, 0.02), (1, 0.8)])
def test_principal_components_reach_the_closed_form(starts, noise):
    x = torch.randn(200, 3) @ torch.randn(3, 7) + noise * torch.randn(200, 7) + 2
    values = torch.linalg.eigvalsh(x.T.cov(correction=0))
    best = -100 * float(7 * math.log(2 * math.pi * math.e) + values[4:].log().sum() + 4 * values[:4].mean().log())
    bound = vae(principal_components, x, starts=starts).bound()
    assert bound.exact and best - 0.01 * len(x) < bound.elbo < best + 3 * bound.elbo_error


def slopes(wording):
    def model(group, x, y):
        mean, count = real("mean", [0.0, 0.0]), int(group.max()) + 1
        tril = pyro.param("tril", torch.eye(2), constraint=constraints.lower_cholesky)
        if wording == "one site":
            effects = pyro.sample("effects", dist.MultivariateNormal(mean, scale_tril=tril).expand([count]).to_event(1))
        else:
            with pyro.plate("groups", count):
                effects = mean + pyro.sample("shocks", dist.Normal(torch.zeros(2), 1.0).to_event(1)) @ tril.T
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, positive("sd", 1.0)), obs=y)

    return model


@pytest.mark.parametrize(("wording", "starts"), [("one site", None), ("not centred", None), ("not centred", 1)])
def test_random_slopes_in_long_form(wording, starts):
    group, x, effects = torch.arange(30).repeat(6), 3 * torch.rand(180), torch.randn(30, 2)
    data = group, x, effects[group, 0] + effects[group, 1] * x + 0.5 * torch.randn(180)
    bound = vae(slopes(wording), *data, starts=starts).bound()
    assert bound.exact and bound.elbo == pytest.approx(em(slopes(wording), *data).log_likelihood, abs=0.7)


def test_missing_coordinates_are_integrated_out():
    def model(x):
        cov = pyro.param("cov", torch.eye(3), constraint=constraints.positive_definite)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.MultivariateNormal(real("mean", [0.0] * 3), cov), obs=x)

    x = (20 * torch.randn(60, 3) @ torch.randn(3, 3) + 100).masked_fill(torch.rand(60, 3) < 0.2, math.nan)
    fit = vae(model, x)
    mean, cov = fit.params["mean"], fit.params["cov"]
    rows = [(row[seen], seen) for row in x if (seen := ~row.isnan()).any()]
    total = sum(dist.MultivariateNormal(mean[seen], cov[seen][:, seen]).log_prob(row) for row, seen in rows)
    assert fit.history.elbo.iloc[-1] == pytest.approx(float(total))
    assert float(total) == pytest.approx(em(model, x).log_likelihood, abs=0.1)


def test_classes_in_long_form():
    def model(item, vote):
        rate = pyro.param("rate", torch.tensor([0.3, 0.6]), constraint=constraints.unit_interval)
        with pyro.plate("items", 40):
            truth = pyro.sample("truth", dist.Categorical(logits=real("logits", [0.0, 0.0])))
        with pyro.plate("votes", len(vote)):
            pyro.sample("vote", dist.Bernoulli(rate[truth[item]]), obs=vote)

    item = torch.randint(40, (300,))
    vote = torch.bernoulli(0.15 + 0.7 * (item % 2))
    fit, exact = vae(model, item, vote, starts=1), em(model, item, vote)
    assert fit.bound().elbo == pytest.approx(exact.log_likelihood, abs=0.05)
    assert torch.equal(fit.predict()["truth"], exact.predict()["truth"])


def test_a_gaussian_hmm():
    def model(y):
        def noise(scale):
            return dist.Normal(torch.zeros(1), scale).to_event(1)

        drift, sd = positive("drift", 1.0), positive("sd", 1.0)
        pyro.sample("y", dist.GaussianHMM(noise(50.0), torch.eye(1), noise(drift), torch.eye(1), noise(sd)), obs=y)

    y = 5 * (torch.randn(80, 1).cumsum(0) + torch.randn(80, 1))
    fit, exact = vae(model, y, starts=1), em(model, y)
    assert fit.history.elbo.iloc[-1] == pytest.approx(exact.log_likelihood, abs=0.02)
    torch.testing.assert_close(fit.posterior()["y"].mean, exact.posterior()["y"].mean, atol=0.2, rtol=0)
