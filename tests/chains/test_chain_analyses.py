"""What users do with a fitted chain, against a forward algorithm and brute force written here."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import HIDDEN, LENGTHS, LOOPS, looped, noise, normal, table
from numpy.testing import assert_allclose
from oracle import weights
from pyro import poutine
from scipy import stats

import pyro_em

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]
Y = 3.0 * (torch.arange(90) // 9 % 2) + noise(90)


def fit(model, *args, **options):
    return pyro_em.fit(model, *args, starts=1, progress=False, **options)


def in_a_loop(y):
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[state]))
        pyro.deterministic(f"level_{t}", normal(state).mean)
        pyro.sample(f"y_{t}", normal(state), obs=y[t])


def in_one_site(y):
    pyro.sample("y", dist.DiscreteHMM(torch.tensor([1.0, 0]).log(), table("moves", 2, 2).log(), normal(...)), obs=y)


def terms(point):
    """The one-step-ahead terms of both wordings, at (moves[:, 0], loc, sd)."""
    moves, belief, found = np.c_[point[:2], 1 - point[:2]], np.array([1.0, 0]), []
    for densities in stats.norm.pdf(Y.numpy()[:, None], point[2:4], point[4:]):
        belief = belief @ moves * densities
        found.append(np.log(belief.sum()))
        belief /= belief.sum()
    return np.array(found)


def entries(values):
    return np.concatenate([np.asarray(values["moves"])[:, 0], values["loc"], values["sd"]])


def slopes(function, point):
    return np.array([(function(point + step) - function(point - step)) / 2e-4 for step in 1e-4 * np.eye(len(point))])


@pytest.fixture(scope="module", params=[in_a_loop, in_one_site])
def lone(request):
    return fit(request.param, pd.Series(Y.numpy(), pd.date_range("2020-01-01", periods=90)), tol=1e-10)


def test_errors_are_those_of_a_numerical_hessian_and_of_the_steps_scores(lone):
    point = entries(lone.params)
    covariance = -np.linalg.inv(slopes(lambda at: slopes(terms, at).sum(1), point))
    assert_allclose(entries(lone.standard_errors), covariance.diagonal() ** 0.5, rtol=1e-3)
    scores = slopes(terms, point)
    sandwich = covariance @ scores @ scores.T @ covariance * 90 / 89
    assert_allclose(entries(lone.errors("sandwich").standard_errors), sandwich.diagonal() ** 0.5, rtol=1e-3)


def test_a_lone_series_has_time_in_every_group_and_terms_for_loo(lone):
    data = lone.to_arviz(200, latents=True)
    state = "state" if "state" in data.posterior else "y_state"
    for array in (data.posterior[state], data.log_likelihood.y, data.posterior_predictive.y, data.observed_data.y):
        assert array.dims[-1] == "time" and array.time[31] == np.datetime64("2020-02-01")
    assert set(data.posterior) - {"level"} == {"moves", "loc", "sd", state} and "constant_data" not in data
    assert "one-step-ahead" in data.log_likelihood.attrs["pointwise"]
    draw = data.posterior.isel(chain=0, draw=7)
    assert_allclose(data.log_likelihood.y[0, 7], terms(entries(draw)))
    (smoothed,) = lone.posterior(stacked=True).values()
    assert abs(data.posterior[state].mean(("chain", "draw")) - smoothed.probs[:, 1].numpy()).mean() < 0.03
    if state == "state":
        assert_allclose(draw["level"], draw["loc"].values[draw.state])
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        loo = az.loo(data, pointwise=True)
    elpd = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo  # ArviZ 1.x, or 0.x
    assert 3 < lone.log_likelihood - elpd < 12


def test_the_parametric_bootstrap_agrees_with_the_curvature(lone):
    spread = lone.to_arviz(24, "bootstrap", progress=False).posterior["loc"].std("draw")[0]
    assert_allclose(spread, lone.standard_errors["loc"], rtol=0.5)


def test_criteria_printing_and_saving(lone, tmp_path):
    assert lone.bic == pytest.approx(6 * np.log(90) - 2 * terms(entries(lone.params)).sum()) and lone.icl > lone.bic
    assert "1 series of 90 steps" in str(lone) and len(str(lone).splitlines()) < 12
    lone.save(tmp_path / "fit.pt")
    again = pyro_em.load(tmp_path / "fit.pt", lone._estimate.program.call.model)
    assert torch.equal(again.forecast(2, seed=0).observations["y"], lone.forecast(2, seed=0).observations["y"])
    assert again.to_arviz(5).observed_data.equals(lone.to_arviz(5).observed_data)


def test_a_chain_is_preferred_to_a_mixture():
    def mixture(y):
        hmm = dist.DiscreteHMM(torch.zeros(2), weights().log().expand(2, 2), normal(...))
        pyro.sample("y", hmm, obs=y)

    fits = {"mixture": fit(mixture, Y), "chain": fit(in_one_site, Y)}
    assert pyro_em.compare(fits).index[0] == "chain"
    test = pyro_em.likelihood_ratio_test(*fits.values(), replicates=9, progress=False)
    assert test.p_value == 0.1 and test.replicates.max() < test.statistic / 3


def test_missing_steps_have_no_term():
    data = fit(in_one_site, Y.index_fill(0, torch.tensor([3, 89]), torch.nan)).to_arviz(20)
    assert set(range(90)) - set(data.log_likelihood.time.values) == {3, 89}


@pytest.mark.parametrize("name", ["markov", "switching mean", "factorial", "second order", "one after another"])
def test_the_bound_and_the_reconstruction_are_those_of_brute_force(name):
    model, *args = LOOPS[name]
    found = fit(model, *args, max_steps=0)
    marginals = found.posterior()
    joints, datas, means = [], [], []
    for states in itertools.product(*(own.enumerate_support() for own in marginals.values())):
        trace = poutine.trace(poutine.condition(found.model, dict(zip(marginals, states, strict=True)))).get_trace(
            *args
        )
        sites = {key: site for key, site in trace.nodes.items() if key.startswith("y_")}
        joints.append(trace.log_prob_sum())
        datas.append(sum(site["log_prob_sum"] for site in sites.values()))
        means.append([site["fn"].mean for site in sites.values()])
    shares, bound = torch.stack(joints).softmax(0), found.bound()
    assert bound.exact and bound.kl_gap == 0 and bound.reconstruction == pytest.approx(shares @ torch.stack(datas))
    assert_allclose([found.reconstruct()[key] for key in sites], shares @ torch.tensor(means))


def test_an_observation_before_the_chain_does_not_make_two_rows():
    def model(y):
        pyro.sample("first", dist.Normal(0.0, 5.0), obs=y[0])
        in_one_site(y[1:])

    found, alone = fit(model, Y), fit(in_one_site, Y[1:])
    assert_allclose(*(own.errors("sandwich").standard_errors["loc"] for own in (found, alone)), rtol=1e-3)
    data = found.to_arviz(2, "bootstrap", progress=False)
    assert "simulated" in data.attrs["draws"] and data.log_likelihood.y.shape == (1, 2, 89)


def masked_emissions(y, lengths):
    emission = normal(...).mask((torch.arange(y.shape[1]) < lengths[:, None])[..., None])
    with pyro.plate("series", len(y)):
        pyro.sample("y", dist.DiscreteHMM(weights().log(), table("moves", 2, 2).log(), emission), obs=y)


RAGGED = [
    LOOPS["ragged"],
    LOOPS["one after another"],
    HIDDEN["one after another"],
    (masked_emissions, *LOOPS["ragged"][1:]),
]


@pytest.mark.parametrize("case", RAGGED, ids=["masked", "loops", "sites", "masked emissions"])
def test_ragged_series_are_stacked_and_forecast_from_their_own_ends(case):
    model, y, lengths = case
    found = fit(model, pd.DataFrame(y.numpy(), list("abc"), [2001, 2002, 2003]), lengths, max_steps=0)
    data = found.to_arviz(4, latents=True)
    assert_allclose(data.observed_data.y.sel(series="c", time=[2002, 2003]), [y[2, 1], np.nan])
    assert data.posterior_predictive.y.dims[2:] == ("series", "time") == data.observed_data.y.dims

    (filtered,) = found.filtered(stacked=True).values()
    last, moves = filtered.probs[torch.arange(3), LENGTHS - 1], found.params["moves"]
    ahead = found.forecast(2, draws=4000, seed=0)
    (states,) = ahead.states.values()
    assert_allclose(states.probs, torch.stack([last @ moves, last @ moves @ moves], 1))
    assert_allclose(ahead.observations["y"].mean(0), states.probs @ found.params["loc"], atol=0.08)
    assert ahead.time.tolist() == [[3, 4], [1, 2], [2, 3]]


def test_stacked_results_are_the_sites_own_on_new_data_too():
    found = fit(looped(), Y[:5], max_steps=0)
    by_site, stacked = found.posterior(Y[:8]), found.posterior(Y[:8], stacked=True)
    assert_allclose(stacked["state"].probs, torch.stack([by_site[f"state_{t}"].probs for t in range(8)]))
    assert found.predict(stacked=True)["state"].tolist() == [int(found.predict()[f"state_{t}"]) for t in range(5)]
