"""New and expected observations, against the moments that they must have."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints

import pyro_em
from pyro_em.analysis.simulation.simulator import Simulator
from pyro_em.program import Call, record

pytestmark = pytest.mark.usefixtures("float64")


def regressions(dose, y, answer):
    slope = pyro.param("slope", torch.tensor([-1.0, 2.0]))
    table = pyro.param("table", torch.tensor([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]]), constraint=constraints.simplex)
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.3, 0.7])))
        pyro.sample("y", dist.Normal(slope[z] * dose, 1.0), obs=y)
        pyro.sample("answer", dist.Categorical(table[z]), obs=answer)


def data(rows):
    dose = torch.randn(rows)
    return dose, dose * torch.where(torch.rand(rows) < 0.3, -1, 2) + torch.randn(rows), torch.randint(3, (rows,))


@pytest.mark.parametrize("inference", ["em", "vae"])
def test_reconstruct_and_sample(inference):
    dose, y, answer = data(100)
    fit = pyro_em.fit(
        regressions, dose, y.masked_fill(dose > 1.5, torch.nan), answer, inference=inference, seed=0, progress=False
    )
    weights, slope, found = fit.posterior()["z"].probs, fit.params["slope"], fit.reconstruct()
    torch.testing.assert_close(found["y"], weights @ slope * dose)
    torch.testing.assert_close(found["answer"], weights @ fit.params["table"])

    new = torch.full((20_000,), 2.0), torch.zeros(20_000), torch.zeros(20_000, dtype=torch.long)
    drawn = fit.sample(*new, seed=1)
    assert drawn["y"].mean().item() == pytest.approx(2 * (0.3 * slope[0] + 0.7 * slope[1]).item(), abs=0.1)
    assert torch.equal(drawn["y"], fit.sample(*new, seed=1)["y"]) and not torch.equal(
        fit.sample()["y"], fit.sample()["y"]
    )


def test_reconstruct_with_a_hidden_class():
    def model(x):
        locs = pyro.param("locs", torch.tensor([[-1.0, 0.0], [1.0, 0.5]]))
        with pyro.plate("rows", len(x)):
            components = dist.Normal(locs, 1.0).to_event(1)
            pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components), obs=x)

    x = torch.randn(40, 2) * 2
    fit = pyro_em.fit(model, x, seed=0, progress=False)
    weights = dist.Normal(fit.params["locs"], 1.0).log_prob(x[:, None]).sum(-1).softmax(1)
    torch.testing.assert_close(fit.reconstruct()["x"], weights @ fit.params["locs"])
    assert fit.sample()["x"].shape == (40, 2)


def test_reconstruct_a_chain_from_draws():
    def model(x):
        mean, probs = pyro.param("mean", torch.tensor([-1.0, 1.0])), torch.ones(2) / 2
        for t in pyro.markov(range(len(x))):
            state = pyro.sample(f"state_{t}", dist.Categorical(probs))
            pyro.sample(f"x_{t}", dist.Normal(mean[state], 1.0), obs=x[t])
            probs = torch.tensor([[0.8, 0.2], [0.2, 0.8]])[state]

    fit = pyro_em.fit(model, torch.randn(17) * 1.5, seed=0, progress=False, starts=1)
    found, posterior = fit.reconstruct(), fit.posterior()
    for t in range(17):
        assert found[f"x_{t}"].item() == pytest.approx(
            (posterior[f"state_{t}"].probs @ fit.params["mean"]).item(), abs=0.3
        )


@pytest.mark.parametrize("branching", [False, True])
def test_each_draw_has_its_own_parameters_and_its_own_noise(branching):
    def model(x):
        mean = pyro.param("mean", torch.zeros(2))
        mean = mean if not branching or mean.sum() > -99 else -mean
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.MultivariateNormal(torch.zeros(2), torch.eye(2)))
            pyro.sample("x", dist.MultivariateNormal(mean + z, 3 * torch.eye(2)), obs=x)

    means = 10.0 * torch.arange(100)[:, None].expand(100, 2)
    noise = Simulator(record(Call(model, (torch.zeros(50, 2),)))).data({"mean": means})["x"] - means[:, None]
    assert noise.shape == (100, 50, 2) and abs(noise.mean()) < 0.1
    assert noise.var(0).mean().item() == pytest.approx(4, abs=0.25)


def test_later_sites_see_the_new_observations():
    def model(x, y):
        with pyro.plate("rows", len(x)):
            first = pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=x)
            pyro.sample("y", dist.Normal(first, 1e-3), obs=y)

    drawn = Simulator(record(Call(model, (torch.zeros(9), torch.zeros(9))))).data({"mean": torch.tensor([5.0, 9.0])})
    torch.testing.assert_close(drawn["y"], drawn["x"], atol=0.01, rtol=0)


def test_a_multinomial_is_drawn_only_with_the_totals_of_the_data():
    def model(counts):
        probs = pyro.param("probs", torch.ones(3) / 3, constraint=constraints.simplex)
        pyro.factor("penalty", probs.log().sum())  # not part of the likelihood, so no obstacle
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Multinomial(6, probs), obs=counts)

    even, uneven = torch.tensor([[1.0, 2, 3], [4, 1, 1]]), torch.tensor([[1.0, 2, 3], [1, 1, 1]])
    fit = pyro_em.fit(model, even, progress=False)
    assert fit.sample(seed=0)["counts"].sum(1).tolist() == [6, 6]
    for draw in lambda: fit.sample(uneven), pyro_em.fit(model, uneven, progress=False).sample:
        with pytest.raises(pyro_em.IntractableError, match=r"'counts'.*other totals"):
            draw()


@pytest.mark.parametrize("full", [False, True])
def test_a_gaussian_mixture_is_drawn_with_its_own_moments_and_in_no_order(full):
    locs, trils = torch.tensor([[0.0, 0.0], [20.0, 5.0]]), torch.tensor([[[1.0, 0], [0.8, 0.5]], [[2.0, 0], [-1, 1]]])
    trils = trils if full else trils * torch.eye(2)

    def model(x, shift):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(logits=torch.tensor([1.0, 3.0]).log()))
            loc = locs[z] + shift
            diagonal = dist.Normal(loc, trils.diagonal(0, 1, 2)[z]).to_event(1)
            pyro.sample("x", dist.MultivariateNormal(loc, (trils @ trils.mT)[z]) if full else diagonal, obs=x)

    x, by_row = torch.zeros(20_000, 2), 100.0 * torch.arange(20_000)[:, None]
    fitted = pyro_em.fit(model, x[:9], 0.0)
    for shift in 0.0, by_row:
        drawn = (fitted.sample(x, shift, seed=0)["x"] - shift).to(locs.dtype)
        second = drawn[:, 0] > 8
        assert second[:5000].double().mean() == pytest.approx(0.75, abs=0.025)
        for own, loc, tril in zip((drawn[~second], drawn[second]), locs, trils, strict=True):
            assert torch.allclose(own.mean(0), loc, atol=0.06) and torch.allclose(own.T.cov(), tril @ tril.T, atol=0.15)
