"""Densities with no statistics, against optimisers that know nothing of EM."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import enumerated_loss, mixture, positive, real, two_clusters
from scipy.optimize import curve_fit, minimize
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from torch.distributions import constraints

import pyro_em
from pyro_em.planning import Packing, curvature
from pyro_em.program import Parameter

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


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # scikit-learn before 1.10 has no other way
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


@pytest.mark.parametrize("seed", range(3))
def test_a_shape_that_heads_for_infinity_ends_at_its_limits_likelihood(seed):
    def model(counts):
        size, mean = positive("size", 2.0), positive("mean", 3.0)
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.NegativeBinomial(size, logits=mean.log() - size.log()), obs=counts)

    torch.manual_seed(seed)
    counts = dist.Binomial(20, 0.25).sample((200,))  # less spread than any negative binomial
    fit = pyro_em.fit(model, counts)
    assert fit.converged and fit.log_likelihood == pytest.approx(
        dist.Poisson(counts.mean()).log_prob(counts).sum().item(), abs=1e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_wide_priors_on_slopes_do_not_overflow_the_start(seed):
    def model(income, counts):
        a, b = pyro.sample("a", dist.Normal(0.0, 100.0)), pyro.sample("b", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson((a + b * income).exp()), obs=counts)

    income = 5e4 * torch.rand(300)
    fit = pyro_em.fit(model, income, torch.poisson((1 + 3e-5 * income).exp()), seed=seed)
    assert fit.converged and fit.params["b"].item() == pytest.approx(3e-5, rel=0.15)


@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-8)])
def test_shifted_or_scaled_data_gives_the_same_numerical_fit(shift, scale):
    model = mixture(lambda z: dist.Logistic(real("a", [-1.0, 1.0])[z], positive("b", [1.0, 1.0])[z]))
    moved = pyro_em.fit(model, shift + scale * x, seed=0).log_likelihood + len(x) * np.log(scale)
    assert moved == pytest.approx(pyro_em.fit(model, x, seed=0).log_likelihood, abs=1e-4)


def test_a_parameter_that_only_a_comparison_sees_is_refused():
    def model(y):
        cut = pyro.sample("cut", dist.Uniform(0.0, 1.0))
        with pyro.plate("rows", len(y)) as row:
            pyro.sample("y", dist.Normal(torch.where(row < cut * len(y), real("a", 0.0), real("b", 1.0)), 1.0), obs=y)

    with pytest.raises(
        pyro_em.IntractableError, match=r"'cut' reaches site 'y' only through a comparison.*Categorical"
    ):
        pyro_em.fit(model, x)


def test_parameters_are_counted_although_a_large_covariate_overflows_nearby():
    income = 5e4 * torch.rand(300, 1)
    counts = torch.poisson((1 + 3e-5 * income[:, 0]).exp())
    assert pyro_em.fit(regression(lambda linear: dist.Poisson(linear.exp())), income, counts).num_params == 2


def test_doses_of_zero_give_the_least_squares_fit_and_its_errors():
    dose = torch.tensor([0.0, 0.1, 0.3, 1.0, 3.0, 10.0]).repeat(10)

    def curve(dose, half, slope):
        return 5 / (1 + (dose / half) ** slope)

    def model(dose, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(curve(dose, positive("half", 3.0), positive("slope", 0.5)), 0.1), obs=y)

    y = curve(dose, 0.8, 0.7) + 0.1 * torch.randn(60)
    fit = pyro_em.fit(model, dose, y)
    best, covariance = curve_fit(curve, dose.numpy(), y.numpy(), [1, 1], np.full(60, 0.1), absolute_sigma=True)
    np.testing.assert_allclose(list(fit.params.values()), best, rtol=1e-4)
    np.testing.assert_allclose(list(fit.standard_errors.values()), covariance.diagonal() ** 0.5, rtol=0.02)


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("columns", [5, 90])
def test_parameters_for_each_column_reach_a_stationary_point(columns, coupled):
    def density():
        locs = pyro.param("locs", torch.zeros(columns))
        locs = locs + 0.4 * locs.roll(1) if coupled else locs
        return dist.StudentT(
            positive("df", 5.0), locs, pyro.param("scales", torch.ones(columns), constraints.positive)
        ).to_event(1)

    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", density(), obs=y)

    y = dist.StudentT(3.0, torch.randn(columns), 2.0).sample((60,))
    fit = pyro_em.fit(model, y)
    leaves = {name: value.clone().requires_grad_() for name, value in fit.params.items()}
    log_likelihood = pyro.poutine.substitute(density, leaves)().log_prob(y).sum()
    assert fit.converged and fit.log_likelihood == pytest.approx(log_likelihood.item())
    assert max(slope.abs().max() for slope in torch.autograd.grad(log_likelihood, [*leaves.values()])) < 0.01


def test_a_hessian_in_blocks_takes_few_products_and_equals_the_whole_one(monkeypatch):
    def objective(free):
        shared, own = free[:, :2], free[:, 2:].view(len(free), 2, 50)
        return -(own.sum(1).square() + (own - shared[..., None]).cosh().sum(1)).sum(1) - shared.square().sum(1)

    shapes = {"shared": (2,), "own": (2, 50)}
    packing = Packing({name: Parameter(name, torch.zeros(shape), constraints.real) for name, shape in shapes.items()})
    products, times = [], curvature.hessian_times
    monkeypatch.setattr(curvature, "hessian_times", lambda *args: products.append(1) or times(*args))
    blocks, free = curvature.Curvature(packing), torch.randn(1, 102)
    found = blocks.derivatives(objective, free, second=True)[2]
    whole = -torch.autograd.functional.hessian(lambda point: objective(point[None])[0], free[0])
    torch.testing.assert_close(found[0], whole)
    torch.testing.assert_close(blocks.inverse(found)[0], whole.inverse())
    assert len(products) == 5
