"""`to_arviz` on fits by a VAE and by variational EM."""

import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro_em.models.vae import VAE
from subjects import fit, normals, two_groups

from pyro_em import FitWarning, IntractableError


def test_a_vae_has_latents_and_no_parameter_draws():
    network, x = VAE(4, 5, 2), torch.rand(40, 4).round()
    with pytest.warns(FitWarning):  # so brief a run does not converge
        fitted = fit(network.model, x, inference="vae", guide=network.guide, max_steps=20, starts=1)
    data = fitted.to_arviz(400)
    assert list(data.posterior.data_vars) == ["z"] and data.attrs["method"] == "point estimate"
    assert set(data) == {"posterior", "posterior_predictive", "observed_data", "history"}
    assert_allclose(data.posterior["z"].mean(("chain", "draw")), fitted.posterior()["z"].mean, atol=0.3)
    for refused in (fitted.errors, lambda: fitted.to_arviz(method="bootstrap")):
        with pytest.raises(IntractableError, match="network weights"):
            refused()


def test_svi_on_an_exact_likelihood_has_errors_only_near_a_maximum():
    x = two_groups(100)
    exact = fit(normals, x)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        near = fit(normals, x, inference="vae", init=exact, starts=1, max_steps=0)
        far = fit(normals, x, (-3.0, 9.0), inference="vae", starts=1, max_steps=0)
    assert_allclose(near.standard_errors["mean"], exact.standard_errors["mean"], 1e-3)
    assert set(near.to_arviz(20).posterior.data_vars) == {"share", "mean", "sd", "z"}
    with pytest.warns(FitWarning, match="below the nearest maximum"):
        assert list(far.to_arviz(20).posterior.data_vars) == ["z"]


def test_a_module_that_is_no_network_keeps_its_parameters_after_svi():
    class Model(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.mean = pyro.nn.PyroParam(torch.tensor([0.0, 4.0]))

        def forward(self, x):
            mean = self.mean
            with pyro.plate("rows", len(x)):
                pyro.sample("x", dist.Normal(mean[pyro.sample("z", dist.Bernoulli(0.5)).long()], 1.0), obs=x)

    exact = fit(Model(), two_groups(100))
    with pytest.warns(FitWarning):
        fitted = fit(Model(), two_groups(100), inference="vae", init=exact, starts=1, max_steps=1)
    assert_allclose(fitted.standard_errors["mean"], exact.standard_errors["mean"], 1e-3)
    assert_array_equal(fitted.to_arviz(5).point_estimate["mean"], fitted.params["mean"])


def test_variational_em_fits_a_q_to_new_and_to_repeated_rows():
    def model(y):
        with pyro.plate("rows", len(y)):
            level = pyro.sample("level", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0))
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    fitted = fit(model, [-4.0, 4.0], inference="variational_em", weights=[1, 2], fixed="mean", starts=1)
    found = fitted.posterior([-2.0, 6.0])["level"].mean
    assert not found.requires_grad
    assert_allclose(found, [-1, 3], atol=0.2)
    assert_allclose(fitted.predict([2.0])["level"], [1], atol=0.2)
    assert_allclose(fitted.to_arviz(500).posterior["level"].mean(("chain", "draw")), [-2, 2, 2], atol=0.2)
