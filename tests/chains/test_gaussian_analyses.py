"""What users do with a fitted Gaussian chain, against the dense joint Normal of its states and observations."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import noise
from numpy.testing import assert_allclose
from oracle import positive, real

import pyro_em

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]
Y = noise(30).cumsum(0) + noise(30, seed=1)


def in_a_loop(y):
    level = pyro.sample("level_0", dist.Normal(0.0, 3.0))
    for t in pyro.markov(range(len(y))):
        level = pyro.sample(f"level_{t + 1}", dist.Normal(real("carry", 0.8) * level, positive("q", 1.0)))
        pyro.sample(f"y_{t}", dist.Normal(level, positive("r", 1.0)), obs=y[t])


def in_one_site(y, full=False):
    def centred(sd):
        return dist.Normal(torch.zeros(1), sd).to_event(1)

    r, carry = positive("r", 1.0), real("carry", 0.8).expand(1, 1)
    error = dist.MultivariateNormal(torch.zeros(1), scale_tril=r * torch.eye(1)) if full else centred(r)
    hmm = dist.GaussianHMM(centred(3.0), carry, centred(positive("q", 1.0)), torch.eye(1), error)
    pyro.sample("y", hmm, obs=y[:, None])


def dense(params, steps):
    """The mean and covariance of so many states, given Y."""
    lags = torch.arange(steps + 1)[:, None] - torch.arange(steps + 1)
    root = ((params["carry"] ** lags).tril() * torch.tensor([3.0, *[params["q"]] * steps]))[1:]
    prior = root @ root.T
    gain = prior[:, :30] @ (prior[:30, :30] + params["r"] ** 2 * torch.eye(30)).inverse()
    return gain @ Y, prior - gain @ prior[:30]


@pytest.mark.parametrize(
    "case", [(in_a_loop, Y), (in_one_site, Y), (in_one_site, Y, True)], ids=["loop", "site", "full"]
)
def test_reconstruction_forecasts_and_arviz(case):
    fit = pyro_em.fit(*case, starts=1, progress=False)
    (mean, covariance), r = dense(fit.params, 33), fit.params["r"]
    variance = covariance.diagonal()
    assert_allclose(fit.reconstruct(stacked=True)["y"].flatten(), mean[:30], atol=1e-8)
    expected = (dist.Normal(mean[:30], r).log_prob(Y) - variance[:30] / (2 * r**2)).sum()
    assert_allclose(fit.bound().reconstruction, expected, atol=0.4)

    ahead = fit.forecast(3, draws=4000, seed=0)
    (states,), draws = ahead.states.values(), ahead.observations["y"].view(4000, 3)
    assert_allclose(torch.stack([states.mean, states.variance]).view(2, 3), [mean[30:], variance[30:]], atol=1e-8)
    assert_allclose(draws.mean(0), mean[30:], atol=0.15)
    assert_allclose(draws.T.cov(), covariance[30:, 30:] + r**2 * torch.eye(3), rtol=0.15)

    data = fit.to_arviz(50, latents=True)
    state = data.posterior["level" if "level" in data.posterior else "y_state"]
    assert 0.5 < float(data.posterior_predictive.y.diff("time").std()) / float(Y.diff().std()) < 2
    assert all(own.dims[2] == "time" for own in (state, data.log_likelihood.y, data.posterior_predictive.y))
