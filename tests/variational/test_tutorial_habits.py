"""Data, guides and losses as users of Pyro's tutorials bring them."""

from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import JitTrace_ELBO, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from zoo import Autoencoder, bits, em, factor_scores, factors, two_clumps, vae

import pyro_em


def test_a_prior_made_like_integer_data():
    def model(x):
        weights = pyro.param("weights", torch.linspace(-2, 2, 24).reshape(2, 12))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(len(x), 2), x.new_ones(len(x), 2)).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=z @ weights).to_event(1), obs=x)

    x = bits(40)
    whole, real = (vae(model, data, max_steps=10, tol=0, starts=1) for data in (x.to(torch.uint8), x))
    torch.testing.assert_close(whole.params, real.params)
    torch.testing.assert_close(whole.sample(seed=0)["x"].double(), real.sample(seed=0)["x"].double())


def test_a_compiled_loss_gives_the_fit_of_its_plain_form():
    x, fits = bits(40), []
    for kind in (JitTrace_ELBO, Trace_ELBO):
        torch.manual_seed(0)
        pair = Autoencoder()
        fits.append(vae(pair.model, x, guide=pair.guide, loss=kind(), batch_size=10, max_steps=5, tol=0))
    torch.testing.assert_close(fits[0].params, fits[1].params)


def test_a_point_mass_cannot_stand_for_an_integral():
    x = factor_scores(20)
    with pytest.raises(pyro_em.IntractableError, match="'z' must be integrated out"):
        vae(factors, x, guide=AutoDelta(factors))
    fit = vae(factors, x, guide=AutoNormal(factors), max_steps=2, tol=0, starts=1)
    with pytest.raises(pyro_em.IntractableError, match="'z' must be integrated out"):
        fit.bound(guide=AutoDelta(factors))


def test_a_chain_that_was_not_told_its_length():
    def model(x):
        means = pyro.param("means", torch.tensor([-9.0, 9.0]))
        pyro.sample("x", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), dist.Normal(means, 1.0)), obs=x)

    fit = em(model, torch.randn(60) + torch.tensor([-10.0, 10.0]).repeat(30), starts=1)
    drawn = fit.sample(seed=0)["x"]
    assert drawn.shape == (60,)
    assert drawn.abs().mean().item() == pytest.approx(10, abs=1)
    torch.testing.assert_close(fit.reconstruct()["x"], fit.params["means"].repeat(30))


def test_a_reconstruction_is_a_mean_where_there_is_no_formula_for_one():
    def model(x):
        mean = pyro.param("mean", torch.tensor(0.0))
        shifted = dist.TransformedDistribution(dist.Normal(mean, 1.0), dist.transforms.AffineTransform(3.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", shifted, obs=x)

    x = torch.randn(30).double()
    torch.testing.assert_close(em(model, x).reconstruct()["x"], x.mean().expand(30), atol=0.25, rtol=0)


@pytest.mark.parametrize("batch_size", [None, 2, 20])
@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
def test_a_plate_of_components_is_not_taken_for_the_rows(family, batch_size):
    def fitted(plated):
        def model(x):
            prior = family(torch.tensor([0.0, 1.5]), 2.0)
            with pyro.plate("components", 2) if plated else nullcontext():
                means = pyro.sample("means", prior if plated else prior.to_event(1))
            with pyro.plate("rows", len(x)):
                z = pyro.sample("z", dist.Bernoulli(0.4), infer={"enumerate": "parallel"})
                pyro.sample("x", dist.Normal(means[z.long()], 0.7), obs=x)

        guide = AutoNormal(pyro.poutine.block(model, hide=["z"]))
        return vae(model, x, guide=guide, batch_size=batch_size, max_steps=20, tol=0)

    x = two_clumps(60) + 3
    plated, plain = fitted(True), fitted(False)
    torch.testing.assert_close(plated.params, plain.params)
    assert plated.history.objective.tolist() == pytest.approx(plain.history.objective.tolist())
    assert plated.bound().elbo == pytest.approx(plain.bound().elbo)
    torch.testing.assert_close(plated.posterior(x[:7])["z"].probs, plain.posterior(x[:7])["z"].probs)
