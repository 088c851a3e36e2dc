import io

import numpy as np
import pandas as pd
import pyro
import pyro.contrib.autoname
import pyro.distributions as dist
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pyro_em.models import gaussian_mixture, heights, hmm
from scipy import stats

import pyro_em
from pyro_em import plots

X = np.random.default_rng(0).normal([162.0, 176.0], 6.0, (100, 2)).ravel()


def fit(model, *args, **options):
    return pyro_em.fit(model, *args, seed=0, progress=False, starts=1, **options)


def brief_svi(model, *args):
    with pytest.warns(pyro_em.FitWarning):
        return fit(model, *args, inference="vae", max_steps=10)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="svg")  # some faults show only when drawn


def curve(ax, label):
    (line,) = [line for line in ax.lines if line.get_label() == label]
    return np.asarray(line.get_xdata()), np.asarray(line.get_ydata())


def joint(fitted, x):
    share, mean, sd = (value.numpy() for value in fitted.params.values())
    return share * stats.norm.pdf(x[:, None], mean, sd)


def test_history(ax):
    fitted = fit(heights.model, X, accelerate=False, tol=0.01)
    assert plots.history(fitted, ax=ax) is ax
    assert_allclose(curve(ax, "log-likelihood")[1], fitted.history.log_likelihood)
    assert_allclose(curve(ax, "lower bound (ELBO)")[1], fitted.history.elbo[1:])


@pytest.mark.parametrize("name", ["share", "mean", "sd"])
def test_each_bound_touches_the_likelihood_from_below_where_the_last_one_peaked(name, ax):
    plots.lower_bound(fit(heights.model, X), name, 1, ax=ax)
    likelihood = curve(ax, "log-likelihood")[1]
    first, second = (curve(ax, f"bound from E-step {step}")[1] for step in (1, 2))
    assert np.nanmin(likelihood - first) == pytest.approx(0, abs=1e-3) and np.nanmax(likelihood - first) > 1
    assert np.nanargmin(likelihood - second) == np.nanargmax(first)


def test_the_likelihood_along_a_share(ax):
    fitted = fit(heights.model, X)
    grid, found = curve(plots.lower_bound(fitted, "share", span=(0.2, 0.8), ax=ax), "log-likelihood")
    densities = joint(fitted, X) / fitted.params["share"].numpy()
    assert_allclose(found, np.log(densities @ [grid, 1 - grid]).sum(0))


def test_mixture_in_one_dimension(ax):
    fitted = fit(heights.model, X)
    grid, density = curve(plots.mixture(fitted, ax=ax), "sex = 1")
    assert_allclose(density, joint(fitted, grid)[:, 1])
    assert_allclose(curve(ax, "mixture")[1], joint(fitted, grid).sum(1))


def test_mixture_in_two_dimensions(ax):
    rows = np.random.default_rng(0).normal(size=(200, 2)) * [1, 3] + np.repeat([[0, 0], [8, 5]], 100, 0)
    fitted = fit(gaussian_mixture.model, pd.DataFrame(rows, columns=["$ spent_^ $", "age"]))
    plots.mixture(fitted, ax=ax)
    outline = ax.collections[1].get_paths()[0].vertices - fitted.params["locs"][0].numpy()
    distance = (outline @ np.linalg.inv(fitted.params["covs"][0].numpy()) * outline).sum(1)
    assert_allclose(distance, stats.chi2(2).ppf(0.95), 0.05)
    assert ax.get_ylabel() == "age"


def test_responsibilities(ax):
    fitted = fit(heights.model, X)
    x, height = plots.responsibilities(fitted, ax=ax).collections[0].get_paths()[0].vertices.T
    x, height = x[height > 0], height[height > 0]
    assert len(x) >= len(X)
    assert_allclose(height, joint(fitted, x)[:, 0] / joint(fitted, x).sum(1))


def test_posteriors_of_a_class(ax):
    fitted = brief_svi(heights.model, X)
    x, exact = curve(plots.posteriors(fitted, ax=ax), "sex = 0, exact")
    assert_allclose(exact, joint(fitted, x)[:, 0] / joint(fitted, x).sum(1))
    assert_allclose(curve(ax, "sex = 0, amortized")[1], fitted.posterior(x)["sex"].probs[:, 0])


def test_posteriors_of_a_continuous_latent(ax):
    def model(x):
        mean = pyro.param("mean", torch.tensor(0.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=x)

    x = (X - 170) / 7
    fitted = brief_svi(model, x)
    grid, exact = curve(plots.posteriors(fitted, row=3, ax=ax), "exact")
    assert_allclose(exact, stats.norm.pdf(grid, (x[3] + float(fitted.params["mean"])) / 2, 0.5**0.5), 1e-3)


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda fitted: plots.lower_bound(fitted, "means"), "not a free parameter"),
        (lambda fitted: plots.lower_bound(fitted, "mean", 2), "not one entry"),
        (lambda fitted: plots.responsibilities(fitted, latent="z"), "'sex'"),
        (plots.posteriors, "nothing to compare"),
    ],
)
def test_bad_requests(draw, words):
    with pytest.raises(ValueError, match=words):
        draw(fit(heights.model, X))


def test_a_likelihood_known_at_few_steps_is_not_joined_up(ax):
    fitted = brief_svi(heights.model, X)
    assert fitted.history.log_likelihood.isna().sum() > 1
    assert plots.history(fitted, ax=ax).lines[0].get_linestyle() == "None"


@pytest.mark.parametrize("draw", [plots.mixture, plots.responsibilities])
def test_a_latent_named_with_an_underscore_stays_in_the_legend(draw, ax):
    fitted = fit(pyro.contrib.autoname.scope(heights.model, prefix="_"), X)
    assert "_/sex = 1" in [text.get_text().strip() for text in draw(fitted, ax=ax).get_legend().get_texts()]


@pytest.mark.parametrize("draw", [plots.mixture, plots.responsibilities])
def test_rows_of_no_weight_are_not_drawn(draw, ax):
    fitted = fit(heights.model, [*X, 999.0], weights=[1] * len(X) + [0])
    assert draw(fitted, ax=ax).get_xlim()[1] < 210


def test_a_narrow_component_reaches_its_height(ax):
    x = np.append(X, np.random.default_rng(0).normal(163.0, 0.002, 100))
    fitted = fit(heights.model, x, init={"sd": [0.01, 7.0]})
    peak = joint(fitted, fitted.params["mean"].numpy())[0, 0]
    assert curve(plots.mixture(fitted, ax=ax), "sex = 0")[1].max() == pytest.approx(peak, 0.01)


def test_thinned_rows_show_classes_that_alternate(ax):
    rows = np.random.default_rng(0).normal(size=(10_000, 2)) + np.tile([[0, 0], [20, 20]], (5000, 1))
    shown = plots.mixture(fit(gaussian_mixture.model, rows), ax=ax).collections[0].get_offsets()
    assert (shown[:, 0] > 10).mean() == pytest.approx(0.5, abs=0.05)


def test_states_are_bands_as_high_as_their_probabilities(ax):
    y = pd.Series(np.tile([1.0, 2, 3, 11, 12, 13], 2), pd.RangeIndex(1990, 2002))
    found = fit(hmm.model, y)
    plots.states(found, ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), np.c_[y.index, y])
    first = found.posterior()["y"].probs[:, 0]
    band = ax.collections[0].get_paths()[0]
    assert band.contains_points(np.c_[y.index, np.full(12, 0.5)][1:-1]).tolist() == (first > 0.5)[1:-1].tolist()
    with pytest.raises(ValueError, match="among the 1 series"):
        plots.states(found, 1, ax=ax)
    with pytest.raises(ValueError, match="latent of a chain"):
        plots.states(fit(heights.model, X), ax=ax)
