"""`impute`, `reconstruct` and `bound` against dense conditioning, brute force and fine grids."""

import math

import gaussian_zoo as zoo
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import positive, real, weights
from pyro import poutine
from pyro.poutine.messenger import Messenger

import pyro_em

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def unfitted(model, *args, **options):
    return pyro_em.fit(model, *args, max_steps=0, starts=1, seed=0, **options)


def with_gaps(x, share=0.3):
    return x.masked_fill(torch.rand(x.shape, generator=torch.Generator().manual_seed(3)) < share, math.nan)


def by_newton(log_likelihood, x):
    """Where the log-likelihood is quadratic in the gaps, their conditional mean is its peak."""
    gaps = x.isnan()
    function, zero = lambda fill: log_likelihood(x.masked_scatter(gaps, fill)), torch.zeros(int(gaps.sum()))
    slope = torch.autograd.functional.jacobian(function, zero)
    return x.masked_scatter(gaps, -torch.linalg.solve(torch.autograd.functional.hessian(function, zero), slope))


def mixture_mean(shares, means, covariances, x):
    rows = []
    for row in x:
        seen, logs, filled = ~row.isnan(), [], []
        for share, mean, covariance in zip(shares, means, covariances, strict=True):
            own, residual = covariance[seen][:, seen], (row - mean)[seen]
            logs.append(share.log() - 0.5 * (own.logdet() + residual @ own.inverse() @ residual))
            filled.append(mean + covariance[:, seen] @ own.inverse() @ residual)
        rows.append(torch.stack(logs).softmax(0) @ torch.stack(filled))
    return torch.stack(rows)


class Tempered(Messenger):
    """The dense oracle multiplies each log-density by its mask."""

    def __init__(self, power):
        self.power = power

    def _pyro_sample(self, msg):
        if msg["is_observed"]:
            msg["mask"] = self.power * torch.as_tensor(True if msg["mask"] is None else msg["mask"])


@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_reconstruction_term_is_the_slope_of_the_tempered_likelihood(name):
    model, *args = zoo.MODELS[name]
    args = [item[:4] if item.shape == zoo.X.shape else item for item in args]
    found, power = unfitted(model, *args).bound(), torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad(zoo.dense(Tempered(power)(model), *args)[0], power)
    assert found.reconstruction == pytest.approx(float(slope), rel=1e-9)
    assert found.exact and found.kl_gap == 0


@pytest.mark.parametrize(
    ("name", "position", "site"),
    [
        ("few rows", 0, "x"),
        ("a full matrix", 0, "x"),
        ("nested plates", 0, "x"),
        ("non-centred effects", 2, "y"),
        ("crossed", 2, "y"),
        ("contests", 2, "y"),
        ("level", 0, "y"),
        ("state space", 0, "y"),
    ],
)
def test_gaps_get_their_conditional_mean(name, position, site):
    model, *args = zoo.MODELS[name]
    x = with_gaps(args[position][:5] if args[position].shape == zoo.X.shape else args[position])
    given = lambda x: (*args[:position], x, *args[position + 1 :])  # noqa: E731
    found = unfitted(model, *given(x)).impute(stacked=True)[site]
    torch.testing.assert_close(found, by_newton(lambda x: zoo.dense(model, *given(x))[0], x))


@pytest.mark.parametrize("name", zoo.HIDDEN)
def test_gaps_in_a_gaussian_hmm(name):
    model, y = zoo.HIDDEN[name]
    y = with_gaps(y[:5])
    expected = by_newton(lambda y: poutine.trace(model).get_trace(y).log_prob_sum(), y)
    torch.testing.assert_close(unfitted(model, y).impute()["y"], expected)


def normals(wording):
    def model(x):
        means, trils = zoo.matrix("means", 2, 3), torch.stack([zoo.tril("one", 3), zoo.tril("other", 3)])
        with pyro.plate("rows", len(x)):
            if wording == "hidden":
                parts = dist.MultivariateNormal(means, scale_tril=trils)
                pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights()), parts), obs=x)
            else:
                k = pyro.sample("k", dist.Categorical(weights()), infer={"enumerate": "parallel"})
                pyro.sample("x", dist.MultivariateNormal(means[k], scale_tril=trils[k]), obs=x)

    return model


@pytest.mark.parametrize("wording", ["hidden", "indexed"])
def test_a_mixture_of_partly_missing_normals(wording):
    x = with_gaps(zoo.X)
    fit = unfitted(normals(wording), x)
    params, trils = fit.params, torch.stack([fit.params["one"], fit.params["other"]])
    expected = mixture_mean(weights().detach(), params["means"], trils @ trils.mT, x)
    torch.testing.assert_close(fit.impute()["x"], expected)
    torch.testing.assert_close(fit.impute(x[5:9].numpy())["x"], expected[5:9])
    loss = (pyro.infer.Trace_ELBO if wording == "hidden" else pyro.infer.TraceEnum_ELBO)(max_plate_nesting=1).loss(
        fit.model, lambda x: None, x
    )
    assert -loss == pytest.approx(fit.log_likelihood)
    assert fit.bound().elbo == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("wording", ["loop", "site"])
def test_partly_missing_normals_in_a_chain_without_memory(wording):
    def model(x):
        means, tril = zoo.matrix("means", 2, 3), zoo.tril("tril", 3)
        if wording == "site":
            emission = dist.MultivariateNormal(means, scale_tril=tril)
            pyro.sample("x", dist.DiscreteHMM(torch.zeros(2), weights().log().expand(2, 2), emission), obs=x)
        k = 0
        for t in pyro.markov(range(len(x) * (wording == "loop"))):
            k = pyro.sample(f"k_{t}", dist.Categorical(weights().expand(2, 2)[k]))
            pyro.sample(f"x_{t}", dist.MultivariateNormal(means[k], scale_tril=tril), obs=x[t])

    x = with_gaps(zoo.X)
    fit = unfitted(model, x)
    expected = mixture_mean(weights().detach(), fit.params["means"], [fit.params["tril"] @ fit.params["tril"].T] * 2, x)
    torch.testing.assert_close(fit.impute(stacked=True)["x"], expected)


@pytest.mark.parametrize("inference", ["em", "vae"])
def test_a_mixture_of_factor_analysers(inference):
    x = with_gaps(zoo.X)
    fit = unfitted(zoo.analysers, x, inference=inference)
    loadings, sd = fit.params["loadings"], fit.params["sd"]
    expected = mixture_mean(weights().detach(), fit.params["means"], loadings @ loadings.mT + sd.square().diag(), x)
    torch.testing.assert_close(fit.impute()["x"], expected)


def test_a_lognormal_gap_counts_the_variance_of_its_location():
    x = zoo.X[:4].clone()
    x[:, 2] = math.nan
    fit = unfitted(zoo.two_latents, x)
    design = torch.tensor([[1.0, 0.0], [0.5, 0.8]])  # from unit noise to the two latents
    prior, slope = design @ design.T, torch.full((2,), 0.4)
    gain = prior @ (prior + torch.tensor([0.81, 0.49]).diag()).inverse()
    mean, variance = (x[:, :2] - torch.tensor([0, 0.2])) @ gain.T @ slope, slope @ (prior - gain @ prior) @ slope
    torch.testing.assert_close(fit.impute()["c"], (mean + (variance + 1.21) / 2).exp())


def test_item_response_against_a_fine_grid():
    def model(x):
        with pyro.plate("rows", len(x)):
            ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
            logits = positive("a", [1.0, 2.0, 0.5]) * ability[..., None] - real("b", [0.0, 1.0, -1.0])
            pyro.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    x, grid = with_gaps((zoo.X > 0).double()), torch.linspace(-9, 9, 2001)
    fit = unfitted(model, x)
    chances = (fit.params["a"] * grid[:, None] - fit.params["b"]).sigmoid()
    logs = (x[:, None] * chances.log() + (1 - x[:, None]) * (-chances).log1p()).nansum(-1)
    shares = (logs - grid**2 / 2).softmax(1)
    torch.testing.assert_close(fit.impute()["x"], x.where(~x.isnan(), shares @ chances), atol=1e-4, rtol=0)
    assert fit.bound().reconstruction == pytest.approx(float((shares * logs).sum()), abs=2e-3)
    assert "quadrature" in repr(fit) and "exact" not in repr(fit) and "quadrature" in pyro_em.explain(model, x)


CONFUSION = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], dtype=torch.float64)


def test_long_ratings_get_their_likeliest_category():
    def model(item, rating):
        confusion = pyro.param("confusion", CONFUSION, dist.constraints.simplex)
        with pyro.plate("items", 3):
            truth = pyro.sample("truth", dist.Categorical(torch.ones(2)))
        with pyro.plate("ratings", len(item)):
            pyro.sample("rating", dist.Categorical(confusion[truth[item]]), obs=rating)

    item, rating = torch.tensor([0, 1, 2, 1, 0, 0]), torch.tensor([0, 2, 2, math.nan, math.nan, 1])
    fit = unfitted(model, item, rating)
    assert fit.impute()["rating"].tolist() == [0, 2, 2, 2, 0, 1]
    truth = torch.stack([CONFUSION[:, 0] * CONFUSION[:, 1], CONFUSION[:, 2], CONFUSION[:, 2]])
    torch.testing.assert_close(fit.reconstruct()["rating"], (truth / truth.sum(1, keepdim=True) @ CONFUSION)[item])


def test_a_partly_known_label_gets_its_likeliest_value():
    def model(label, x):
        with pyro.plate("rows", len(x)):
            k = pyro.sample("k", dist.Categorical(weights()), obs=label)
            pyro.sample("x", dist.Normal(real("means", [-2.0, 2.0])[k], 1.0), obs=x)

    nan = math.nan
    found = unfitted(model, torch.tensor([1, nan, nan, 0]), torch.tensor([-3, -3, 3, nan])).impute()
    assert found["k"].tolist() == [1, 0, 1, 0] and found["x"].tolist() == [-3, -3, 3, -2]


@pytest.mark.parametrize("wording", ["loop", "site", "branch"])
def test_gaps_in_a_discrete_chain(wording):
    moves, means = torch.tensor([[0.9, 0.1], [0.2, 0.8]]), torch.tensor([-1.0, 2.0])

    def model(y):
        loc, state = real("means", means.tolist()), 0
        if wording == "site":
            pyro.sample("y", dist.DiscreteHMM(torch.eye(2)[0].log(), moves.log(), dist.Normal(loc, 1.0)), obs=y)
        for t in pyro.markov(range(len(y) * (wording != "site"))):
            state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
            own = loc[state] if wording == "loop" else loc[1] if state else loc[0]
            pyro.sample(f"y_{t}", dist.Normal(own, 1.0), obs=y[t])

    y, paths = torch.tensor([0.3, math.nan, 1.5, math.nan]), torch.cartesian_prod(*[torch.arange(2)] * 4)
    logs = moves[0, paths[:, 0]].log() + moves[paths[:, :-1], paths[:, 1:]].log().sum(1)
    shares = (logs - (y - means[paths]).square().nansum(1) / 2).softmax(0)
    found = torch.hstack(list(unfitted(model, y).impute().values()))
    torch.testing.assert_close(found, y.where(~y.isnan(), shares @ means[paths]))


def test_with_no_exact_posterior_the_encoder_imputes():
    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(4), 1.0).to_event(1))
            loc = real("mean", [1.0, 2.0]) + 0.001 * z[..., :2].tanh()
            pyro.sample("x", dist.MultivariateNormal(loc, torch.tensor([[1.0, 0.5], [0.5, 1.0]])), obs=x)

    nan = math.nan
    found = unfitted(model, torch.tensor([[3, nan], [nan, nan], [0, 0]]), inference="vae").impute()["x"]
    torch.testing.assert_close(found, torch.tensor([[3.0, 3], [1, 2], [0, 0]]), atol=1e-3, rtol=0)


def test_a_masked_one_hot_value_gets_its_likeliest_category():
    def model(x, seen):
        with pyro.plate("rows", len(x)), poutine.mask(mask=seen):
            pyro.sample("x", dist.OneHotCategorical(logits=real("logits", [0.0, 1.0, 0.5])), obs=x)

    found = unfitted(model, torch.eye(3), torch.tensor([False, True, True])).impute()["x"]
    assert found.tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 1]]


def test_complete_data_comes_back_as_a_copy():
    fit = unfitted(*zoo.MODELS["few rows"])
    fit.impute()["x"].zero_()
    assert torch.equal(fit.impute()["x"], zoo.X[:3])
