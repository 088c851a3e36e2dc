"""Forecasts and simulations, which feed their own draws back however the model reads its lags."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import HIDDEN, LOOPS, noise, normal, table
from numpy.testing import assert_allclose
from oracle import mixture, positive, real

import pyro_em

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]
Y = 20 + noise(25)  # far from where the models below settle
RISE = 0.6


def at_start(model, *args):
    return pyro_em.fit(model, *args, starts=1, max_steps=0)


def emission(lag, state=slice(None)):
    return dist.Normal(real("a", [-1.0, 1.0])[state] + real("b", RISE) * lag, positive("sd", 0.5))


def loop(steps, lag, value):
    state, last = 0, None
    for t in pyro.markov(steps):
        state = pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[state]))
        last = pyro.sample(f"y_{t}", emission(lag(t, last), state), obs=value(t))


def site(lags, values):
    hmm = dist.DiscreteHMM(torch.tensor([1.0, 0]).log(), table("moves", 2, 2).log(), emission(lags[:, None]))
    pyro.sample("y", hmm, obs=values)


def lags_beforehand(y):
    doubled = 2 * y
    loop(range(1, len(y)), lambda t, _: doubled[t - 1] / 2, y.__getitem__)


DESIGN = torch.stack([torch.ones(24), Y[:-1]], 1)
WORDINGS = {
    "returned": (lambda y: loop(range(1, len(y)), lambda t, last: y[0] if t == 1 else last, y.__getitem__), Y),
    "indexed": (lambda y: loop(range(1, len(y)), lambda t, _: y[t - 1], y.__getitem__), Y),
    "computed beforehand": (lags_beforehand, Y),
    "an argument": (lambda lag, y: loop(range(len(y)), lambda t, _: lag[t], y.__getitem__), Y[:-1], Y[1:]),
    "a column": (lambda x, y: loop(range(len(y)), lambda t, _: x[t, 0] * x[t, 1], y.__getitem__), DESIGN, Y[1:]),
    "one site": (lambda y: site(y[:-1], y[1:]), Y),
    "one site and a column": (lambda x, y: site(x[:, 1], y), DESIGN, Y[1:]),
    "one table": (lambda data: site(data[:, 0], data[:, 1]), torch.stack([Y[:-1], Y[1:]], 1)),
}


def means(found, belief, last, steps):
    expected = []
    for _ in range(steps):
        belief = belief @ found.params["moves"]
        expected.append(last := belief @ found.params["a"] + RISE * last)
    return torch.stack(expected)


@pytest.mark.parametrize("name", WORDINGS)
def test_draws_are_fed_back(name):
    found = at_start(*WORDINGS[name])
    drawn = found.sample(stacked=True, seed=0)["y"]
    noises = (drawn - RISE * torch.cat([Y[:1], drawn[:-1]])).abs() - 1
    assert noises.abs().max() < 2 and drawn[-10:].abs().max() < 5

    (filtered,) = found.filtered(stacked=True).values()
    ahead = found.forecast(4, draws=4000, seed=0).observations["y"]
    assert_allclose(ahead.mean(0), means(found, filtered.probs[-1], Y[-1], 4), atol=0.08)
    assert ((ahead[:, 1] - RISE * ahead[:, 0]).abs() - 1).std() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("name", ["indexed", "one site and a column"])
def test_predictions_and_refits_see_their_own_lags(name):
    model, *args = WORDINGS[name]
    fixed = pyro_em.fit(model, *args, starts=1, fixed=["a", "b", "moves"])  # it finds a deviation of about 8
    data = fixed.to_arviz(20, "bootstrap", progress=False)
    assert float(data.posterior.sd.mean()) == pytest.approx(float(fixed.params["sd"]), rel=0.12)
    assert abs(data.posterior_predictive.y[..., -10:].mean()) < 5  # and 12 with the observed lags


def test_a_first_step_that_is_its_own_lag_reads_the_observed_value():
    def model(y):
        site(torch.cat([y[:1], y[:-1]]), y)

    drawn = at_start(model, Y).sample(seed=0)["y"]
    assert abs(drawn[0] - RISE * Y[0]) < 3 and drawn[-10:].abs().max() < 5


def test_counts_are_fed_back_step_by_step():
    def model(y):
        rate = positive("a", [1.0, 2.0]) + positive("b", 0.5) * y[:-1, None]
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), dist.Poisson(rate)), obs=y[1:])

    found = at_start(model, torch.full((12,), 35))
    assert_allclose(found.forecast(3, draws=4000, seed=0).observations["y"].double().mean(0), [19, 11, 7], atol=0.25)
    assert found.sample(seed=0)["y"][-4:].max() < 12


def test_states_whose_moves_read_the_observations_are_drawn_with_them():
    def model(y):
        moves = torch.stack([-real("pull", 30.0) * y[:-1], 30.0 * y[:-1]], -1)[:, None].expand(-1, 2, 2)
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), moves, dist.Normal(real("a", [1.0, -1.0]), 0.1)), obs=y[1:])

    ahead = at_start(model, torch.tensor([1.0, -1.0, 1.0])).forecast(4, draws=50)
    assert_allclose(ahead.states["y"].probs[:, 1], [1, 0, 1, 0], atol=1e-9)
    assert_allclose(ahead.observations["y"].mean(0), [-1, 1, -1, 1], atol=0.1)


def test_future_covariates_go_after_each_series_own_end():
    def model(y, x):
        with pyro.plate("series", len(y)):
            lines = dist.Normal(real("a", [0.0, 0.01]) + real("b", 1.0) * x[..., None], 0.01)
            pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), table("moves", 2, 2).log(), lines), obs=y)

    x, future = noise(2, 5), 10 * noise(2, 3, seed=1)
    found = at_start(model, x.where(torch.arange(5) < torch.tensor([[5], [2]]), torch.nan), x)
    assert_allclose(found.forecast(3, future={"x": future.numpy()}).observations["y"].mean(0), future, atol=0.02)
    for wrong, message in [
        (None, r"future=\{'x': \.\.\.\}, of shape \(2, 3\)"),
        ({"x": future[:, :2]}, r"has shape \(2, 2\)"),
        ({"x": future * torch.nan}, "holds NaN"),
        ({"z": future}, "names 'z'"),
    ]:
        with pytest.raises(ValueError, match=message):
            found.forecast(3, future=wrong)


@pytest.mark.parametrize("slope", [0.0, 0.01])
def test_a_long_series_is_forecast_from_its_end_even_with_a_trend(slope):
    def model(y):
        lines = dist.Normal(real("loc", [-1.0, 1.0]) + slope * torch.arange(len(y))[:, None], 1.0)
        pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), table("moves", 2, 2).log(), lines), obs=y)

    found = at_start(model, noise(1000) + slope * torch.arange(1000))
    ahead = found.forecast(1, seed=0)
    shares = found.filtered()["y"].probs[-1] @ found.params["moves"]
    assert_allclose(ahead.states["y"].probs[0], shares)
    assert_allclose(ahead.observations["y"].mean(), shares @ found.params["loc"] + 1000 * slope, atol=0.15)


def test_a_class_of_a_series_and_a_second_lag_carry_into_the_future():
    for (model, y), name in ((LOOPS["second order"], "state"), (HIDDEN["class of a series"], "y")):
        found = at_start(model, y)
        gaps = torch.cat([y, torch.full((*y.shape[:-1], 2), torch.nan)], -1)
        assert_allclose(
            found.forecast(2).states[name].probs, found.posterior(gaps, stacked=True)[name].probs[..., -2:, :]
        )


def test_what_cannot_be_done_is_refused():
    with pytest.raises(pyro_em.IntractableError, match="needs a chain"):
        at_start(mixture(normal), Y).forecast(1)
    with pytest.raises(pyro_em.IntractableError, match="says of the past"):
        at_start(lambda y: site(y[:-1] - y.mean(), y[1:]), Y).forecast(3)
    with pytest.raises(ValueError, match="steps=0"):
        at_start(*LOOPS["markov"]).forecast(0)
    with pytest.raises(pyro_em.IntractableError, match="transform them before the call"):
        at_start(lambda y: site(y[:-1].log(), y[1:].log()), Y).sample()
    with pytest.raises(pyro_em.IntractableError, match="outside the arguments"):
        at_start(lambda: site(Y[:-1], Y[1:])).sample()
