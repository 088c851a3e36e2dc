"""Iterates and maxima against scikit-learn and published figures."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_em.models import gaussian_mixture, heights
from sklearn.mixture import GaussianMixture
from torch.distributions import constraints

import pyro_em
from pyro_em.planning import Plan

pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_each_step_equals_scikit_learns(covariance, steps):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3001, 4)) @ rng.normal(size=(4, 4)) + 2 * rng.normal(size=(3, 4))[rng.integers(3, size=3001)]
    unit = {"full": np.tile(np.eye(4), (3, 1, 1)), "tied": np.eye(4), "diag": np.ones((3, 4)), "spherical": np.ones(3)}
    name = {"full": "covs", "tied": "cov"}.get(covariance, "scales")
    shares = np.array([0.2, 0.3, 0.5])
    peer = GaussianMixture(
        3, covariance_type=covariance, reg_covar=0, tol=0, max_iter=steps,
        weights_init=shares, means_init=x[:3], precisions_init=unit[covariance],
    )  # fmt: skip
    with warnings.catch_warnings(action="ignore"):
        peer.fit(x)
    init = {"weights": shares, "locs": x[:3], name: unit[covariance]}
    fit = pyro_em.fit(
        gaussian_mixture.model, x, 3, covariance, init=init, starts=1, accelerate=False, max_steps=steps, tol=0
    )
    ours = fit.params
    np.testing.assert_allclose(ours["weights"], peer.weights_, atol=1e-10, rtol=0)
    np.testing.assert_allclose(ours["locs"], peer.means_, atol=1e-10, rtol=0)
    np.testing.assert_allclose(ours[name] ** (2 if name == "scales" else 1), peer.covariances_, atol=1e-10, rtol=0)
    np.testing.assert_allclose(fit.score(pointwise=True), peer.score_samples(x), atol=1e-10, rtol=0)
    np.testing.assert_allclose(fit.posterior()["z"].probs, peer.predict_proba(x), atol=1e-10, rtol=0)
    assert (fit.predict()["z"].numpy() == peer.predict(x)).all()
    assert fit.num_params == peer._n_parameters()


def test_the_linkage_iterates_of_dempster_laird_and_rubin():
    def model(cells):
        t = pyro.param("t", torch.tensor(0.5, dtype=torch.float64), constraint=constraints.unit_interval)
        probs = torch.stack([torch.full_like(t, 0.5), t / 4, (1 - t) / 4, (1 - t) / 4, t / 4])
        with pyro.plate("animals", len(cells)):
            fine = pyro.sample("fine", dist.Categorical(probs))
            pyro.sample("cell", dist.Categorical(torch.eye(4)[[0, 0, 1, 2, 3]][fine]), obs=cells)

    cells, em = torch.arange(4).repeat_interleave(torch.tensor([125, 18, 20, 34])), pyro_em.ExactEM(model)
    for published in (0.608247423, 0.624321050, 0.626488879):
        em.step(cells)
        assert pyro.param("t").item() == pytest.approx(published, abs=1e-9)
    assert pyro_em.fit(model, cells).params["t"].item() == pytest.approx(0.626821498, abs=1e-6)


def two_poissons(counts):
    p = pyro.param("p", torch.tensor(0.5), constraint=constraints.unit_interval)
    rates = pyro.param("rates", torch.tensor([1.0, 3.0]), constraint=constraints.positive)
    with pyro.plate("days", len(counts)):
        winter = pyro.sample("winter", dist.Bernoulli(p))
        pyro.sample("deaths", dist.Poisson(rates[winter.long()]), obs=counts)


DAYS = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]  # Hasselblad (1969): days with 0 to 9 death notices


def test_hasselblads_death_notices_take_under_60_passes(monkeypatch):
    passes, expect = [], Plan.expect
    monkeypatch.setattr(Plan, "expect", lambda plan, theta: passes.append(len(theta)) or expect(plan, theta))
    fit = pyro_em.fit(two_poissons, np.repeat(np.arange(10), DAYS), starts=1)
    assert fit.converged and sum(passes) < 60
    assert fit.log_likelihood == pytest.approx(-1989.94586, abs=1e-5)
    np.testing.assert_allclose([1 - fit.params["p"], *fit.params["rates"]], [0.359885, 1.256095, 2.663404], atol=5e-4)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("tol", [1e-2, 1e-4])
def test_tol_bounds_what_is_left_to_gain_where_em_crawls(accelerate, tol):
    rng = np.random.default_rng(1)
    x = rng.normal(np.where(rng.random(4000) < 0.5, 161, 174), 7.5)
    best = pyro_em.fit(heights.model, x, starts=1, tol=1e-10)
    fit = pyro_em.fit(heights.model, x, starts=1, tol=tol, accelerate=accelerate, max_steps=20000)
    assert fit.converged and 0 <= best.log_likelihood - fit.log_likelihood <= tol
    assert (fit.history.objective.diff()[1:] >= -1e-9).all()
