"""Whatever the wording, the ELBO of an enumerable model ends at EM's log-likelihood."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints
from zoo import em, two_clumps, vae

HALF = torch.ones(2) / 2


def means():
    return pyro.param("mean", torch.tensor([-1.0, 1.0]))


def table():
    return pyro.param("table", torch.tensor([[-1.0, -1.0, -1.0], [1.0, 1.0, 1.0]]))


def one_hot_product(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.OneHotCategorical(HALF))
        pyro.sample("x", dist.Normal((z * means()).sum(1), 1.0), obs=x)


def hidden_class(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(HALF), dist.Normal(means(), 1.0)), obs=x)


def no_plate(x):
    z = pyro.sample("z", dist.Categorical(HALF.expand(len(x), 2)))
    pyro.sample("x", dist.Normal(means()[z], 1.0), obs=x)


def subsampled(x):
    with pyro.plate("rows", len(x), subsample_size=40) as rows:
        z = pyro.sample("z", dist.Categorical(HALF))
        pyro.sample("x", dist.Normal(means()[z], 1.0), obs=x[rows])


def two_bits(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(HALF).to_event(1))
        pyro.sample("x", dist.Normal(z @ means(), 1.0), obs=x)


def two_latents(x):
    with pyro.plate("rows", len(x)):
        first = pyro.sample("first", dist.Bernoulli(0.5))
        second = pyro.sample("second", dist.Categorical(torch.tensor([[0.8, 0.2], [0.3, 0.7]])[first.long()]))
        pyro.sample("x", dist.Normal(means()[second] + first, 1.0), obs=x)


def with_priors(x):
    share = pyro.sample("share", dist.Dirichlet(torch.full((2,), 0.5)))
    with pyro.plate("classes", 2):
        mean = pyro.sample("mean", dist.Normal(torch.tensor([-1.0, 1.0]), 0.2))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean[pyro.sample("z", dist.Categorical(share))], 1.0), obs=x)


def scaled(x):
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=1.0 + (x > 0)):
        pyro.sample("x", dist.Normal(means()[pyro.sample("z", dist.Categorical(HALF))], 1.0), obs=x)


def centred(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(means()[pyro.sample("z", dist.Categorical(HALF))], 1.0), obs=x - x.mean())


def change_point(x):
    change = pyro.sample("change", dist.Categorical(torch.ones(20) / 20))
    with pyro.plate("rows", len(x)) as rows:
        pyro.sample("x", dist.Normal(means()[(rows >= 6 * change).long()], 1.0), obs=x.sort().values)


def one_by_one(x):
    mean = means()
    for row in pyro.plate("rows", 6):
        pyro.sample(
            f"x_{row}",
            dist.Normal(mean[pyro.sample(f"z_{row}", dist.Categorical(HALF))], 1.0),
            obs=x[row] + 4 * (row % 2),
        )


def no_latent(x):
    sd = pyro.param("sd", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(3.0)), sd), obs=x)


def assert_reaches_em(model, *args, slack=0.3):
    fit, exact = vae(model, *args, starts=1), em(model, *args, starts=1)
    assert fit.converged and fit.bound().elbo == pytest.approx(exact.log_likelihood, abs=slack)
    for name, posterior in exact.posterior().items():
        assert (fit.posterior()[name].probs - posterior.probs).abs().mean() < 0.03
        same, tied = fit.predict()[name] == exact.predict()[name], (posterior.probs - 0.5).abs() < 1e-12
        tied = tied.reshape(*same.shape[:1], -1).all(-1)  # an exact tie has no right answer
        assert same[~tied].double().mean() > 0.9


@pytest.mark.parametrize(
    "model",
    [
        one_hot_product,
        hidden_class,
        no_plate,
        subsampled,
        two_bits,
        two_latents,
        with_priors,
        scaled,
        centred,
        change_point,
        one_by_one,
        no_latent,
    ],
)
def test_wording(model):
    assert_reaches_em(model, two_clumps(120))


def test_missing_entries():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(table()[pyro.sample("z", dist.Categorical(HALF))], 1.0).to_event(1), obs=x)

    x = two_clumps(120)[:, None] / 2 + torch.randn(120, 3)
    assert_reaches_em(model, x.masked_fill(torch.rand(120, 3) < 0.3, torch.nan))


def test_a_class_for_each_item_of_a_row():
    def model(x):
        with pyro.plate("rows", len(x), dim=-2):
            kind = pyro.sample("kind", dist.Categorical(HALF))
            with pyro.plate("items", 3, dim=-1):
                z = pyro.sample("z", dist.Categorical(torch.tensor([[0.9, 0.1], [0.2, 0.8]])[kind]))
                pyro.sample("x", dist.Normal(means()[z], 1.0), obs=x)

    assert_reaches_em(model, two_clumps(180).view(60, 3))


def test_covariates_with_nan_under_a_mask():
    def model(dose, group, y, seen):
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(HALF))
            with pyro.poutine.mask(mask=seen):
                pyro.sample("y", dist.Normal(table()[z, group] * dose, 0.5), obs=y)

    dose, group, seen = torch.randn(120), torch.arange(120) % 3, torch.arange(120) % 10 > 0
    y = dose * (1 + group) * two_clumps(120).sign() + 0.5 * torch.randn(120)
    assert_reaches_em(model, dose.masked_fill(~seen, torch.nan), group, y, seen, slack=1.0)


def test_data_held_by_the_model():
    x = two_clumps(120)
    assert_reaches_em(lambda: one_hot_product(x))
