"""Densities with no statistics, against optimisers that know nothing of EM."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import enumerated_loss, mixture, positive, real, two_clusters
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from torch.distributions import constraints

import pyro_em

pytestmark = pytest.mark.usefixtures("float64")

x = two_clusters(300)
COMPONENTS = {
    "laplace": (lambda z: dist.Laplace(real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]), x),
    "laplace, far away": (
        lambda z: dist.Laplace(real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]),
        5e4 + 1e3 * x,
    ),
    "cauchy": (lambda z: dist.Cauchy(real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]), x),
    "student, far away": (
        lambda z: dist.StudentT(4.0, real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]),
        1e6 + 1e4 * x,
    ),
    "gumbel": (lambda z: dist.Gumbel(real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]), x),
    "weibull": (lambda z: dist.Weibull(positive("a", [1.0, 3.0])[z], positive("b", [1.0, 1.0])[z]), (x / 2).exp()),
    "gamma": (lambda z: dist.Gamma(positive("a", [1.0, 3.0])[z], positive("b", [1.0, 1.0])[z]), 1e4 * (x / 2).exp()),
    "negative binomial": (
        lambda z: dist.NegativeBinomial(
            positive("a", [2.0, 5.0])[z], pyro.param("b", torch.full((2,), 0.5), constraints.unit_interval)[z]
        ),
        torch.poisson(5 * (x / 2).exp(), torch.Generator().manual_seed(0)),
    ),
}


@pytest.mark.parametrize("name", COMPONENTS)
def test_nelder_mead_finds_nothing_higher(name):
    component, data = COMPONENTS[name]
    model = mixture(component)
    fit = pyro_em.fit(model, data, seed=0)
    assert fit.converged and fit.posterior()["z"].probs.std(0).min() > 0.3

    enumerated_loss(model, data)
    store = pyro.get_param_store()
    for key, value in fit.params.items():
        store[key] = value
    leaves = [leaf for _, leaf in store.named_parameters()]

    def loss(vector):
        torch.nn.utils.vector_to_parameters(torch.tensor(vector), leaves)
        return enumerated_loss(model, data).item()

    start = torch.nn.utils.parameters_to_vector(leaves).detach().numpy()
    assert -loss(start) == pytest.approx(fit.log_likelihood, abs=1e-6)
    simplex = start + 1e-3 * np.vstack([0 * start, np.diag(np.abs(start) + 0.1)])
    assert (
        -minimize(loss, start, method="Nelder-Mead", options={"maxfev": 250, "initial_simplex": simplex}).fun
        < fit.log_likelihood + 1e-3
    )


def regression(family):
    def model(design, y):
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "y", family(real("intercept", 0.0) + design @ pyro.param("coef", torch.zeros(design.shape[1]))), obs=y
            )

    return model


@pytest.mark.parametrize("columns", [3, 160])
def test_logistic_regression_equals_scikit_learns(columns):
    design = torch.randn(3000, columns) * torch.logspace(-2, 2, columns)
    y = torch.bernoulli((100 * design[:, 0] + 0.5).sigmoid())
    fit = pyro_em.fit(regression(lambda logits: dist.Bernoulli(logits=logits)), design, y)
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(design, y)
    assert fit.converged and fit.num_params == columns + 1
    assert fit.log_likelihood == pytest.approx(
        peer.predict_log_proba(design)[np.arange(3000), y.long()].sum(), abs=1e-4
    )


def test_median_regression_equals_scikit_learns():
    design = torch.randn(200, 2)
    y = design @ torch.tensor([1.0, -2.0]) + 3 + dist.StudentT(2.0).sample((200,))
    fit = pyro_em.fit(regression(lambda loc: dist.Laplace(loc, 1.0)), design, y)
    residuals = y - torch.tensor(QuantileRegressor(alpha=0).fit(design, y).predict(design))
    assert fit.log_likelihood == pytest.approx(dist.Laplace(0.0, 1.0).log_prob(residuals).sum().item(), abs=1e-2)
