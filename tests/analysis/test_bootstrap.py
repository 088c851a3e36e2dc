import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from subjects import DAYS, DEATHS, chain, fit, group_means, normals, one_normal, two_groups

from pyro_em import FitWarning
from pyro_em.analysis.uncertainty.bootstrap import aligned
from pyro_em.analysis.uncertainty.refitting import climb_from, params_of, reweighted
from pyro_em.program import isolated


def spread(fitted, name, draws=200, **options):
    return fitted.to_arviz(draws, "bootstrap", progress=False, **options).posterior[name].std(("chain", "draw")).values


def test_a_separated_mixture_agrees_with_the_information():
    fitted = fit(normals, two_groups())
    assert_allclose(spread(fitted, "mean"), fitted.standard_errors["mean"], 0.2)


def test_a_reweighted_plan_fits_the_resampled_rows():
    x = np.append(two_groups(100), np.nan)
    counts = np.random.default_rng(0).poisson(1, 101)
    fitted, expected = fit(normals, x), fit(normals, x.repeat(counts))
    with isolated(0):
        plan = reweighted(fitted._estimate.plan, torch.tensor(counts, dtype=torch.float64))
        assert_allclose(params_of(plan, climb_from(plan, fitted.params))["mean"], expected.params["mean"], atol=1e-3)
    assert fitted.score() == pytest.approx(fitted.score(x))


def test_switched_labels_are_put_back():
    fitted = fit(normals, two_groups())
    plan, params = fitted._estimate.plan, fitted.params
    with isolated(0), torch.no_grad():
        switched = climb_from(plan, {name: value.flip(0) for name, value in params.items()})
        assert params_of(plan, switched)["mean"][0] > 3
        assert_allclose(params_of(plan, aligned(plan, switched, params))["mean"], params["mean"], atol=0.01)


def test_frequencies_count_as_rows_and_sampling_weights_do_not():
    expected = DEATHS.repeat(DAYS).std() / DAYS.sum() ** 0.5
    assert spread(fit(one_normal, DEATHS, weights=DAYS), "mean") == pytest.approx(expected, 0.15)
    x = two_groups(100)
    assert spread(fit(one_normal, x, weights=[50.5] * 100), "mean") == pytest.approx(x.std() / 10, 0.15)


def test_clusters_are_resampled_whole():
    x = two_groups(50)
    found = spread(fit(one_normal, x.repeat(9)), "mean", clusters=np.arange(50).repeat(9))
    assert found == pytest.approx(x.std() / 50**0.5, 0.15)


def test_one_series_is_simulated():
    fitted = fit(chain, two_groups(80))
    assert_allclose(spread(fitted, "mean", 12), fitted.standard_errors["mean"], 0.6)


def test_collapsed_refits_are_replaced_and_reported():
    fitted = fit(normals, np.append(two_groups(40, gap=0), [20.0, 21.0, 22.5]), (0.0, 20.0))
    with pytest.warns(FitWarning, match="refits collapsed"):
        data = fitted.to_arviz(40, "bootstrap", progress=False)
    assert data.posterior.sizes["draw"] == 40 and data.attrs["failed_refits"] > 2
    assert data.posterior["sd"].min() > 1e-3


@pytest.mark.parametrize(
    ("last", "words"), [([0], r"not identified.*: mean\[1\]$"), ([1], r"far too certain.*: mean\[1\]$")]
)
def test_an_entry_that_no_refit_can_move_is_reported(last, words):
    fitted = fit(group_means, [0] * 30 + last, two_groups(31), 2)
    with pytest.warns(FitWarning, match=words):
        spread(fitted, "mean", 20)


def test_a_boundary_that_no_refit_leaves_is_reported():
    def coin(heads):
        p = pyro.param("p", torch.tensor(0.5), torch.distributions.constraints.unit_interval)
        with pyro.plate("tosses", len(heads)):
            pyro.sample("heads", pyro.distributions.Bernoulli(p), obs=heads)

    with pytest.warns(FitWarning, match="left there by every refit.*: p$"):
        spread(fit(coin, [1.0] * 9), "p", 10)


def test_refits_of_a_median_leave_the_estimate():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", pyro.distributions.Laplace(pyro.param("median", torch.tensor(0.0)), 1.0), obs=x)

    x = np.random.default_rng(0).laplace(size=400)
    expected = np.median(np.random.default_rng(0).choice(x, (500, 400)), 1).std()
    assert spread(fit(model, x), "median", 15) == pytest.approx(expected, 0.5)
