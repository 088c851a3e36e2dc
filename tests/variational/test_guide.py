"""The automatic guide: what it covers, and its use with Pyro's own SVI."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from torch.distributions import constraints
from zoo import Autoencoder, bits, em, factor_log_likelihood, factor_scores, factors, mixture, two_clumps, vae

from pyro_em import IntractableError
from pyro_em.variational import AmortizedGuide


def train(model, guide, loss, *args, steps=150):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), loss)
    return [svi.step(*args) for _ in range(steps)]


def test_plain_svi_sums_the_classes_out():
    x = two_clumps()
    losses = train(mixture, AmortizedGuide(mixture, hidden=16), TraceEnum_ELBO(max_plate_nesting=1), x)
    assert -losses[-1] == pytest.approx(em(mixture, x).log_likelihood, abs=0.5)


def test_plain_svi_follows_a_subsampled_plate_and_a_prior():
    def model(x):
        centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(x), subsample_size=50) as rows:
            z = pyro.sample("z", dist.Normal(centre, 1.0))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x[rows])

    x, guide = 1 + 2**0.5 * torch.randn(300), AmortizedGuide(model, hidden=())
    pyro.param("centre_mode", torch.tensor(0.0))
    losses = train(model, guide, Trace_ELBO(), x, steps=250)
    exact = dist.Normal(x.mean(), 2**0.5).log_prob(x).sum() + dist.Normal(0.0, 10.0).log_prob(x.mean())
    assert -sum(losses[-100:]) / 100 == pytest.approx(float(exact), rel=0.03)
    assert guide(x)["z"].shape == (50,)


def test_plain_svi_takes_new_batches_and_a_custom_encoder():
    pair, x = Autoencoder(), bits()
    encoder = torch.nn.Sequential(torch.nn.LazyLinear(8), torch.nn.Tanh())
    guide = AmortizedGuide(pair.model, encoder=encoder)
    svi = SVI(pair.model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    losses = [svi.step(x[torch.randperm(256)[:100]]) for _ in range(60)]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert encoder[0].in_features == 12 and guide(x[:1])["z"].shape == (1, 3)


def test_its_size_does_not_depend_on_the_rows():
    def size(rows):
        guide = AmortizedGuide(factors)
        guide(factor_scores(rows))
        return sum(weight.numel() for weight in guide.parameters())

    assert size(30) == size(3000)


def test_the_fitted_pair_works_with_pyros_tools():
    x = two_clumps()
    fit = vae(mixture, x)
    assert -TraceEnum_ELBO(max_plate_nesting=1).loss(fit.model, fit.guide, x) == pytest.approx(fit.bound().elbo)
    draws = Predictive(fit.model, guide=fit.guide, num_samples=20, return_sites=["z"])(x[:7])["z"]
    assert (draws.double().mean(0) - fit.posterior(x[:7])["z"].probs[:, 1]).abs().max() < 0.3
    assert not pyro.get_param_store().keys()


def test_a_linear_gaussian_posterior_is_learned():
    x = factor_scores()
    fit, new = vae(factors, x, starts=1), x[:20] + 0.1
    loadings, noise = fit.params["loadings"], fit.params["noise"]
    covariance = torch.linalg.inv(torch.eye(2) + loadings / noise**2 @ loadings.T)
    mean = new.double() / noise**2 @ loadings.T @ covariance
    posterior = fit.posterior(new)["z"]
    torch.testing.assert_close(posterior.mean, mean, atol=0.15, rtol=0)
    torch.testing.assert_close(posterior.covariance_matrix.mean(0), covariance, atol=0.03, rtol=0)
    torch.testing.assert_close(fit.predict(new)["z"], posterior.mean)
    assert fit.bound().elbo > factor_log_likelihood(fit.params, x).sum() - 0.01 * len(x)


def test_a_positive_latent():
    def model(counts):
        shape = pyro.param("shape", torch.tensor(2.0), constraint=constraints.positive)
        with pyro.plate("rows", len(counts)):
            pyro.sample("count", dist.Poisson(pyro.sample("rate", dist.Gamma(shape, 0.2))), obs=counts)

    counts = dist.GammaPoisson(5.0, 0.2).sample((200,)).double()
    fit = vae(model, counts)
    exact = dist.GammaPoisson(fit.params["shape"], 0.2).log_prob(counts)
    assert fit.params["shape"] == pytest.approx(5, abs=0.6) and fit.bound().elbo > exact.sum() - 0.02 * 200
    torch.testing.assert_close(fit.score(pointwise=True), exact, atol=0.08, rtol=0)


def test_a_simplex_latent():
    def model(words):
        prior = pyro.param("prior", torch.ones(3), constraint=constraints.positive)
        with pyro.plate("rows", len(words)):
            pyro.sample("words", dist.Multinomial(30, pyro.sample("topics", dist.Dirichlet(prior))), obs=words)

    words = dist.DirichletMultinomial(torch.tensor([3.0, 4.0, 6.0]), 30).sample((150,)).double()
    fit = vae(model, words)
    exact = dist.DirichletMultinomial(fit.params["prior"], 30).log_prob(words).sum()
    assert exact - 0.04 * 150 < fit.bound().elbo < exact + 0.5
    assert fit.log_likelihood == pytest.approx(float(exact), abs=1.0)
    torch.testing.assert_close(fit.predict()["topics"].sum(1), torch.ones(150).double())


def noisy_mixture(x, labels=None):
    mean = pyro.param("mean", torch.tensor([-1.0, 1.0]))
    with pyro.plate("rows", len(x)):
        y = pyro.sample("y", dist.Categorical(torch.ones(2) / 2), obs=labels)
        z = pyro.sample("z", dist.Normal(mean[y], 0.6))
        pyro.sample("x", dist.Normal(z, 0.8), obs=x)


def test_a_class_and_a_code_together():
    x = torch.randn(200).double() + 3 * (torch.arange(200) % 2) - 1.5
    fit = vae(noisy_mixture, x)
    joint = dist.Normal(fit.params["mean"], 1.0).log_prob(x[:, None]) + torch.tensor(0.5).log()
    assert fit.bound().elbo == pytest.approx(float(joint.logsumexp(1).sum()), abs=1.5)
    posterior, weights = fit.posterior(), joint.softmax(1)
    torch.testing.assert_close(posterior["y"].probs, weights, atol=0.08, rtol=0)
    mean = 0.64 * weights @ fit.params["mean"] + 0.36 * x
    torch.testing.assert_close(posterior["z"].mean, mean, atol=0.2, rtol=0)
    draws = fit._estimate.outcome.approximation.draw(fit._estimate.program, 300)
    assert draws["y"].dtype == torch.long and (draws["z"].mean(0) - posterior["z"].mean).abs().max() < 0.25


def test_partly_known_labels():
    truth = torch.arange(200) % 2
    x = torch.randn(200).double() - 3 * truth + 1.5  # the labels go against the initial values
    labels = torch.where(torch.arange(200) < 100, truth, torch.nan)
    fit = vae(noisy_mixture, x, labels)
    assert fit.params["mean"].tolist() == pytest.approx([1.5, -1.5], abs=0.3)
    assert torch.equal(fit.predict()["y"][:100], truth[:100])
    assert (fit.predict(x, None)["y"] == truth).double().mean() > 0.88
    joint = dist.Normal(fit.params["mean"], 1.0).log_prob(x[:, None]) + torch.tensor(0.5).log()
    assert fit.score(x, truth) == pytest.approx(float(joint[torch.arange(200), truth].sum()), abs=1.0)


def zero_inflated(counts):
    share = pyro.param("share", torch.tensor(0.5), constraint=constraints.unit_interval)
    rate = pyro.param("rate", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("rows", len(counts)):
        active = pyro.sample("active", dist.Bernoulli(share))
        pyro.sample("count", dist.Poisson(rate * active), obs=counts)


def test_impossible_states_are_masked():
    counts = dist.Poisson(2.0).sample((200,)) * (torch.rand(200) < 0.6)
    fit = vae(zero_inflated, counts, starts=1)
    assert fit.bound().elbo == pytest.approx(em(zero_inflated, counts).log_likelihood, abs=0.1)
    assert fit.posterior(torch.tensor([7.0]))["active"].probs.item() == 1


def test_a_guide_with_mass_on_an_impossible_state_is_refused():
    def guide(counts):
        with pyro.plate("rows", len(counts)):
            pyro.sample("active", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    with pytest.raises(ValueError, match=r"'count' is impossible in row 2 under a state of 'active'"):
        vae(zero_inflated, torch.tensor([0.0, 0.0, 3.0, 0.0, 1.0]), guide=guide)


def test_faulty_guides_are_refused():
    def flat(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(IntractableError, match="'z' is a continuous latent that the guide does not draw"):
        vae(factors, factor_scores(), guide=lambda x: None)
    with pytest.raises(ValueError, match=r"'z' has shape \(200, 2\) in the model and \(200,\) in the guide"):
        vae(factors, factor_scores(), guide=flat)
    with pytest.raises(ValueError, match="hidden="):
        AmortizedGuide(factors, hidden=[0])
