import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pyro_em.models import gaussian_mixture
from subjects import (
    DAYS,
    DEATHS,
    chain,
    faithful,
    fit,
    galton,
    normals,
    normals_log_density,
    one_normal,
    poissons,
    two_groups,
)
from torch.distributions import constraints

from pyro_em import FitWarning

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az

OLD = hasattr(az, "from_datatree")


def groups(data):
    return set(data.groups() if OLD else data.children)


def loo(data):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of single rows' Pareto k
        found = az.loo(data)
    return (found.elpd_loo, found.p_loo) if OLD else (found.elpd, found.p)


def test_draws_have_the_estimates_and_their_errors():
    fitted = fit(normals, two_groups())
    data = fitted.to_arviz(4000)
    assert dict(data.posterior["mean"].sizes) == {"chain": 1, "draw": 4000, "mean_dim_0": 2}
    for name, value in fitted.params.items():
        assert_allclose(data.posterior[name].mean(("chain", "draw")), value, atol=0.01)
        assert_allclose(data.posterior[name].std(("chain", "draw")), fitted.standard_errors[name], 0.05)
    assert_allclose(data.posterior["share"].sum("share_dim_0"), 1)
    assert data.attrs["method"] == data.posterior.attrs["method"] == "laplace"
    assert_array_equal(data.history["log_likelihood"], fitted.history.log_likelihood)


def test_log_likelihood_is_that_of_each_row_under_each_draw():
    x = two_groups()
    data = fit(normals, x).to_arviz(20)
    expected = normals_log_density(x, *(data.posterior[name].values[0, 7] for name in ("share", "mean", "sd")))
    assert data.log_likelihood["height"].dims == ("chain", "draw", "people")
    assert_allclose(data.log_likelihood["height"][0, 7], expected)
    assert data.sample_stats["lp"].values[0, 7] == pytest.approx(expected.sum())


def test_the_model_runs_a_few_times_not_once_a_draw():
    runs = []
    fitted = fit(lambda x: (runs.append(1), normals(x)), two_groups())
    runs.clear()
    assert fitted.to_arviz().posterior_predictive["height"].values.shape == (1, 1000, 300)
    assert len(runs) < 8


def test_the_seed_decides_and_the_callers_state_is_untouched():
    fitted, state = fit(normals, two_groups()), torch.get_rng_state()
    first, same, other = (fitted.to_arviz(10, seed=seed).posterior_predictive["height"] for seed in (1, 1, 2))
    assert first.equals(same) and not first.equals(other)
    assert torch.equal(state, torch.get_rng_state()) and not list(pyro.get_param_store().keys())
    data = fitted.to_arviz(10)
    data.observed_data["height"].values[:] = data.point_estimate["mean"].values[:] = 0
    assert_array_equal(fitted.to_arviz(10).observed_data["height"], two_groups())
    assert fitted.params["mean"][1] > 3


def test_faithful_has_two_components_by_loo_and_by_bic():
    fits = {name: fit(gaussian_mixture.model, faithful(), k) for name, k in (("one", 1), ("two", 2))}
    data = {name: fitted.to_arviz() for name, fitted in fits.items()}
    with warnings.catch_warnings(action="ignore"):  # ArviZ's own use of pandas
        assert az.compare(data).index[0] == "two"
    assert fits["two"].bic < fits["one"].bic
    assert loo(data["two"])[1] == pytest.approx(11, abs=2)


# ArviZ itself makes deprecated calls to matplotlib and xarray.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning", "ignore::FutureWarning")
def test_arviz_summarises_plots_and_stores(tmp_path):
    plt.switch_backend("agg")
    fitted = fit(normals, two_groups())
    data = fitted.to_arviz()
    assert float(az.summary(data, kind="stats").loc["mean[1]", "mean"]) == pytest.approx(4, abs=0.2)
    az.plot_forest(data)
    az.plot_posterior(data) if OLD else az.plot_dist(data)
    az.plot_ppc(data, num_pp_samples=5) if OLD else az.plot_ppc_dist(data, num_samples=5)
    assert len(plt.get_fignums()) == 3
    plt.close("all")
    data = fitted.to_arviz()
    data.to_netcdf(str(tmp_path / "fit.nc"))
    back = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert groups(back) == groups(data)
    for group in groups(data):
        xr.testing.assert_equal(back[group], data[group])


def test_frequencies_are_written_out():
    weighted = fit(poissons, DEATHS, weights=DAYS, tol=1e-10).to_arviz()
    plain = fit(poissons, DEATHS.repeat(DAYS), tol=1e-10).to_arviz()
    assert_allclose(loo(weighted), loo(plain), atol=0.01)
    assert_array_equal(weighted.observed_data["deaths"], plain.observed_data["deaths"])
    assert_array_equal(weighted.observed_data["source_row"], np.arange(10).repeat(DAYS))
    assert weighted.posterior_predictive["deaths"].dtype == np.int64
    assert float(weighted.posterior_predictive["deaths"][0, 0, :162].std()) > 1


def test_repeated_rows_keep_their_own_labels():
    data = fit(one_normal, pd.Series([1.0, 2.0, 4.0], list("abc")), weights=[2, 0, 1], fixed="sd").to_arviz(5)
    assert data.observed_data["source_row"].values.tolist() == ["a", "a", "c"]
    assert data.observed_data["rows"].values.tolist() == [0, 1, 2]


def test_frequencies_on_data_that_the_model_holds():
    counts = torch.tensor(DEATHS)
    data = fit(lambda: poissons(counts), weights=DAYS).to_arviz(50)
    assert data.log_likelihood["deaths"].shape == (1, 50, 1096)
    assert_array_equal(data.constant_data["weights"], DAYS)


def test_sampling_weights_multiply_the_rows():
    x, weights = two_groups(50), np.linspace(0, 2, 50)
    data = fit(one_normal, x, weights=weights).to_arviz(10)
    expected = normals_log_density(x, 1, data.posterior["mean"].values[0, 0], data.posterior["sd"].values[0, 0])
    assert data.attrs["method"] == "sandwich"
    assert_allclose(data.log_likelihood["y"][0, 0], weights * expected)


def test_boundary_entries_are_held_and_flagged():
    def model(votes):
        share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
        probs = pyro.param("probs", torch.tensor([[0.2] * 5, [0.8] * 5]), constraint=constraints.unit_interval)
        with pyro.plate("rows", len(votes)):
            z = pyro.sample("z", dist.Categorical(share))
            pyro.sample("votes", dist.Bernoulli(probs[z]).to_event(1), obs=votes)

    rng = np.random.default_rng(0)
    truth = np.array([[0, 0.2, 0.3, 0.2, 0], [1, 0.7, 0.8, 0.9, 1]])
    fitted = fit(model, rng.random((300, 5)) < truth[rng.integers(2, size=300)])
    with pytest.warns(FitWarning, match="on a boundary"):
        data = fitted.to_arviz()
    assert data.attrs["boundary"] == "probs[0, 0], probs[0, 4], probs[1, 0], probs[1, 4]"
    assert (data.posterior["probs"].values[..., [0, 4]] == fitted.params["probs"].numpy()[:, [0, 4]]).all()
    assert_allclose(data.posterior["probs"].mean(("chain", "draw")), fitted.params["probs"], atol=0.01)
    assert loo(data)[1] == pytest.approx(7, abs=1)


def test_a_likelihood_far_from_normal_is_reported():
    fitted = fit(normals, two_groups(60, gap=1.0), (0.0, 0.5, 1.0))
    with pytest.warns(FitWarning, match="bootstrap"):
        assert fitted.to_arviz().attrs["importance_ess"] < 100


def test_a_sound_fit_is_not_reported_for_one_stray_draw():
    fitted = fit(normals, galton().childHeight, (64.0, 69.0), 3.0)
    assert min(fitted.to_arviz(seed=seed).attrs["importance_ess"] for seed in range(25)) > 100


def test_draws_at_which_the_model_is_undefined_are_drawn_again():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(pyro.param("rate", torch.tensor(1.0))), obs=x)

    assert fit(model, [0.0, 1.0, 0.0, 1.0]).to_arviz().posterior["rate"].min() > 0


def regressions(x, y, trials, hits):
    with pyro.plate("class", 2):
        level = pyro.sample("level", dist.Normal(torch.tensor([0.0, 5.0]), 10.0))
    slope, p = pyro.param("a/b", torch.tensor(0.0)), pyro.param("p", torch.tensor(0.5), constraints.unit_interval)
    pyro.deterministic("gap", level[1] - level[0])
    with pyro.plate("unit", len(x)):
        z = pyro.sample("z", dist.Bernoulli(0.5)).long()
        centre = pyro.deterministic("centre", level[z] + slope * x, event_dim=0)
        pyro.sample("y", dist.Normal(centre, 1.0), obs=y)
        pyro.sample("unit_hits", dist.Binomial(trials, p), obs=hits)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    columns = {"x": x, "y": x + two_groups(60, 5.0), "trials": 9, "hits": rng.binomial(9, 0.3, 60)}
    table = pd.DataFrame(columns, [f"unit {i}" for i in range(60)])
    table.loc["unit 3", "y"] = np.nan
    return table


def test_names_labels_gaps_and_covariates_carry_over(frame, tmp_path):
    fitted = fit(regressions, *(frame[name] for name in frame))
    data = fitted.to_arviz(50, coords={"class": ["low", "high"]})
    assert set(data.posterior.data_vars) == {"level", "a_b", "p", "gap"}
    assert_allclose(
        data.posterior["gap"], data.posterior["level"].sel({"class": "high"}) - data.posterior["level"][..., 0]
    )
    assert set(data.constant_data.data_vars) == {"x", "trials"}
    assert data.constant_data["x"].sel(unit="unit 5") == frame.x["unit 5"]
    assert_array_equal(data.observed_data["y"], frame.y)
    assert np.isfinite(data.posterior_predictive["y"]).all()
    assert float(data.posterior_predictive["unit_hits"].mean()) == pytest.approx(frame.hits.mean(), 0.05)
    (rows,) = data.log_likelihood.data_vars.values()
    assert list(rows["unit"].values) == list(frame.index)
    data.to_netcdf(str(tmp_path / "fit.nc"))


def test_latents_come_on_request_with_what_depends_on_them(frame):
    fitted = fit(regressions, *(frame[name] for name in frame))
    posterior = fitted.to_arviz(200, latents=True).posterior
    assert_allclose(posterior["z"].mean(("chain", "draw")), fitted.posterior()["z"].probs, atol=0.12)
    level = np.take_along_axis(posterior["level"].values, posterior["z"].values.astype(int), -1)
    assert posterior["centre"].dims == ("chain", "draw", "unit")
    assert_allclose(posterior["centre"], level + posterior["a_b"].values[..., None] * frame.x.to_numpy())


def test_columns_and_given_dimensions():
    data = fit(gaussian_mixture.model, faithful()).to_arviz(
        10, dims={"x": ["day", "measure"], "locs": [None, "measure"]}
    )
    assert data.log_likelihood["x"].dims[-1] == "day"
    assert list(data.posterior["locs"]["measure"].values) == ["eruptions", "waiting"]


def test_a_plate_named_like_a_variable_loses_nothing():
    def model(x):
        with pyro.plate("x", len(x)):
            pyro.sample("x", dist.Normal(pyro.param("draw", torch.tensor(0.0)), 1.0), obs=x)

    data = fit(model, pd.Series([1.0, 2.0, 3.0], pd.MultiIndex.from_tuples([(1, "a"), (1, "b"), (2, "a")]))).to_arviz(5)
    assert data.observed_data["x"].values.tolist() == [1, 2, 3] and list(data.posterior.data_vars) == ["draw_"]


def test_a_series_of_unstated_length_is_predicted_at_that_of_its_data():
    data = fit(chain, two_groups(80), False).to_arviz(50)
    assert data.observed_data["x"].shape == (80,) and data.posterior_predictive["x"].shape == (1, 50, 80)


def test_partly_known_labels_and_masks():
    def model(x, label, kept):
        mean = pyro.param("mean", torch.tensor([0.0, 4.0]))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)), obs=label)
            pyro.sample("x", dist.Normal(mean[z.long()], 1.0).mask(kept), obs=x)

    x, kept = two_groups(40), np.arange(40) != 20
    label = np.where(np.arange(40) < 10, x > 2, np.nan)
    data = fit(model, x, label, kept).to_arviz(30, latents=True)
    assert_array_equal(data.observed_data["z"], label)
    assert_array_equal(data.observed_data["x"], np.where(kept, x, np.nan))
    assert (data.posterior["z"].values[..., :10] == label[:10]).all()


def test_large_groups_are_left_out_with_the_way_to_get_them():
    fitted = fit(normals, two_groups())
    with pytest.warns(FitWarning, match="max_entries=30000"):
        data = fitted.to_arviz(100, latents=True, max_entries=29_999)
    assert groups(data).isdisjoint({"log_likelihood", "posterior_predictive"}) and "z" not in data.posterior
    assert "log_likelihood" in groups(fitted.to_arviz(100, max_entries=30_000))
    with pytest.warns(FitWarning, match="left out"):
        assert "posterior" in groups(fit(one_normal, DEATHS, weights=DAYS * 10**7).to_arviz())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"draws": 0}, "at least 1"),
        ({"method": "nuts"}, "'bootstrap'"),
        ({"dims": {"means": ["k"]}}, "'means', which is not"),
        ({"dims": {"mean": ["k", "j"]}}, "has shape"),
        ({"dims": {"mean": ["people"]}}, "size 300"),
        ({"coords": {"people": [1, 2]}}, "2 labels"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        fit(normals, two_groups()).to_arviz(**options)


def test_names_that_would_be_stored_alike_stay_apart(tmp_path):
    names = ["a/b", "a_b", "source_row", ""]

    def model(x):
        mean = torch.stack([pyro.param(name, torch.tensor(0.0)) for name in names])
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, 0.01).to_event(1), obs=x)

    data = fit(model, [[1.0, 2.0, 3.0, 4.0]] * 2, weights=[1, 2]).to_arviz(5)
    found = {name: round(float(value.mean())) for name, value in data.posterior.data_vars.items()}
    assert found == {"a_b_": 1, "a_b": 2, "source_row_": 3, "_": 4}
    data.to_netcdf(str(tmp_path / "fit.nc"))


def test_each_copy_of_a_repeated_row_has_its_own_latent():
    winter = fit(poissons, DEATHS, weights=DAYS).to_arviz(50, latents=True).posterior["winter"].values[0]
    assert winter.shape == (50, 1096) and winter[:, : DAYS[0]].std(1).mean() > 0.3


def test_frequencies_that_sum_to_the_rows_do_not_mislabel_data_that_the_model_holds():
    x = torch.tensor([1.0, 5.0, 9.0])
    data = fit(lambda: one_normal(x), weights=[2, 0, 1], fixed="sd").to_arviz(5)
    assert "source_row" not in data.observed_data.coords
    assert_array_equal(data.constant_data["weights"], [2, 0, 1])


def test_labels_that_repeat_are_kept():
    data = fit(one_normal, pd.Series([1.0, 2.0, 4.0], list("aab")), fixed="sd").to_arviz(5)
    assert data.log_likelihood["source_row"].values.tolist() == ["a", "a", "b"]
    data = fit(one_normal, [1.0, 2.0, 4.0], weights=[2, 0, 3], fixed="sd").to_arviz(5, coords={"rows": list("abc")})
    assert data.log_likelihood["source_row"].values.tolist() == list("aaccc")


def test_a_multinomial_is_not_simulated_at_another_total():
    def model(counts):
        probs = pyro.param("probs", torch.ones(2) / 2, constraints.simplex)
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Multinomial(20, probs), obs=counts)

    assert "posterior_predictive" in groups(fit(model, [[12, 8], [9, 11]]).to_arviz(5))
    with pytest.warns(FitWarning, match="other totals"):
        assert "posterior_predictive" not in groups(fit(model, [[12, 8], [3, 4]]).to_arviz(5))
