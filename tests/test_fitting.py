"""`fit` and `Fit`: data as users hold it, the options, and what comes back."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import mixture, positive, real, two_clusters
from pyro_em.models import gaussian_mixture, heights, latent_classes, regression_mixture
from torch.distributions import constraints

import pyro_em

WHOLE = (170 + 4 * two_clusters(300)).round().numpy()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "float32 tensor": lambda x: torch.tensor(x, dtype=torch.float32),
    "tensor with gradients": lambda x: torch.tensor(x, requires_grad=True),
    "int32 tensor": lambda x: torch.tensor(x, dtype=torch.int32),
    "uint8": lambda x: x.astype(np.uint8),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f8"),
    "read-only": read_only,
    "reversed strides": lambda x: x[::-1].copy()[::-1],
    "objects": lambda x: x.astype(object),
    "masked array": np.ma.masked_invalid,
    "list": lambda x: x.tolist(),
    "series": lambda x: pd.Series(x, index=np.arange(len(x))[::-1]),
    "nullable": lambda x: pd.Series(x).astype("Int64"),
    "categorical numbers": lambda x: pd.Series(x).astype("category"),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_container_gives_the_same_fit(form):
    expected = pyro_em.fit(heights.model, torch.tensor(WHOLE), seed=0)
    torch.testing.assert_close(
        pyro_em.fit(heights.model, FORMS[form](WHOLE), seed=0).params, expected.params, atol=0, rtol=0
    )


def test_a_frame_of_boolean_categorical_and_nullable_columns():
    codes = (two_clusters(100, 3) > 0).numpy().astype(float)
    codes[3, 1] = codes[5, 2] = np.nan
    frame = pd.DataFrame(
        {
            "a": codes[:, 0] == 1,
            "b": pd.Series(codes[:, 1]).map({0: "no", 1: "yes"}).astype("category"),
            "c": pd.array(codes[:, 2], "boolean"),
        }
    )
    fits = [pyro_em.fit(latent_classes.model, data, seed=0) for data in (frame, codes)]
    torch.testing.assert_close(fits[0].params, fits[1].params)


def test_integer_covariates_and_float_indices():
    def model(design, group, y):
        with pyro.plate("rows", len(y)):
            pyro.sample(
                "y", dist.Normal(design @ real("coef", [0.0, 0.0]) + real("shift", [0.0, 0.0])[group], 1.0), obs=y
            )

    design, group, y = np.random.randint(5, size=(40, 2)), np.arange(40) % 2, np.random.randn(40)
    expected = np.linalg.lstsq(np.c_[design, np.eye(2)[group]], y)[0]
    np.testing.assert_allclose(torch.cat(list(pyro_em.fit(model, design, group * 1.0, y).params.values())), expected)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32), (torch.float32, torch.float32)]
)
def test_the_precision_of_parameters_and_data_does_not_matter(dtypes):
    def model(x, dtype):
        locs = pyro.param("locs", torch.tensor([[-1.0, -1.0], [1.0, 1.0]], dtype=dtype))
        cov = pyro.param("cov", torch.eye(2, dtype=dtype), constraint=constraints.positive_definite)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.OneHotCategorical(torch.full((2,), 0.5, dtype=dtype)))
            pyro.sample("x", dist.MultivariateNormal(z @ locs, cov), obs=x)

    x = two_clusters(5000, 2).float().double()
    expected = pyro_em.fit(model, x, torch.float64, seed=0)
    torch.testing.assert_close(
        pyro_em.fit(model, x.to(dtypes[1]), dtypes[0], seed=0).params, expected.params, atol=1e-12, rtol=0
    )

    em = pyro_em.ExactEM(model)
    losses = [em.step(x.to(dtypes[1]), dtypes[0]) for _ in range(30)]
    assert pyro.param("locs").dtype == dtypes[0]
    assert -losses[-1] == pytest.approx(expected.log_likelihood, abs=1e-6) and max(np.diff(losses)) < 1e-9


def test_fixed_and_init():
    first = pyro_em.fit(heights.model, WHOLE, init={"sd": [3.0, 5.0]}, fixed="sd", seed=0)
    assert first.params["sd"].tolist() == [3, 5] and first.num_params == 3
    assert "held fixed" in pyro_em.explain(heights.model, WHOLE, fixed=["sd"])
    second = pyro_em.fit(heights.model, WHOLE, init=first, starts=1)
    assert (
        second.history.objective[0] == pytest.approx(first.log_likelihood)
        and second.log_likelihood > first.log_likelihood
    )
    held = pyro_em.fit(heights.model, WHOLE, init=second, fixed=second.params)
    assert held.num_params == 0 and held.log_likelihood == pytest.approx(second.log_likelihood)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inference": "EM"}, "'em', 'vae'"),
        ({"starts": 0}, "starts=0"),
        ({"max_steps": 2.5}, "whole number"),
        ({"tol": -1}, "tol=-1"),
        ({"fixed": ["means"]}, "'means'.*'share', 'mean', 'sd'"),
        ({"init": {"means": [0, 1]}}, "'means'"),
        ({"init": {"mean": [0, 1, 2]}}, r"'mean' has shape \(2,\)"),
        ({"init": {"sd": [-1, 1]}}, "'sd' starts outside its constraint"),
        ({"weights": [1, 2]}, "300 independent rows"),
        ({"weights": np.zeros(300)}, "0 in every row"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pyro_em.fit(heights.model, WHOLE, **options)


def test_em_sets_aside_the_options_of_svi():
    def guide(x):
        raise AssertionError

    options = {"guide": guide, "optim": pyro.optim.Adam({}), "loss": pyro.infer.Trace_ELBO()}
    torch.testing.assert_close(*(pyro_em.fit(heights.model, WHOLE, seed=0, **some).params for some in (options, {})))


def test_a_fit_does_not_change_with_the_callers_data_or_copies():
    x = torch.tensor(WHOLE)
    fit = pyro_em.fit(heights.model, x, seed=0)
    x.zero_()
    fit.params["mean"].zero_()
    assert fit.log_likelihood == pytest.approx(fit.history.log_likelihood.iloc[-1]) == fit.score(WHOLE)


def test_new_data_keeps_the_fits_other_arguments():
    x = two_clusters(90, 2)
    fit = pyro_em.fit(gaussian_mixture.model, x, model_kwargs={"components": 3, "covariance": "tied"}, seed=0)
    assert fit.posterior(x[:1])["z"].probs.shape == (1, 3)
    torch.testing.assert_close(fit.score(x[:5], pointwise=True), fit.score(pointwise=True)[:5])
    with pytest.raises(ValueError, match="site 'x'"):
        fit.score(two_clusters(5, 3))


def test_big_data_races_its_starts_on_a_subset():
    centres = torch.tensor([[0.0, 0], [0, 6], [6, 0], [6, 6], [3, 12]], dtype=torch.float64)
    x = centres.repeat_interleave(8000, 0) + torch.randn(40_000, 2)
    fit = pyro_em.fit(gaussian_mixture.model, x, 5, "diag", init={"locs": centres / 100}, seed=0)
    torch.testing.assert_close(fit.params["locs"], centres, atol=0.05, rtol=0)


def test_regression_is_least_squares_even_on_timestamps():
    x = 1.7e9 + 1000 * torch.randn(200, 1, dtype=torch.float64)
    y = 3 + 0.002 * (x[:, 0] - 1.7e9) + torch.randn(200)
    fit = pyro_em.fit(regression_mixture.model, x, y, 1)
    assert fit.params["slopes"].item() == pytest.approx(np.polyfit(x[:, 0] - 1.7e9, y, 1)[0], rel=1e-7)
    assert fit.converged and fit.num_params == 3


def test_the_print_out_shows_values_and_roles_and_escapes_names():
    model = mixture(lambda z: dist.Normal(real("<b>locs</b>", [-1.0, 1.0])[z], positive("sd", 1.0)))
    fit = pyro_em.fit(model, two_clusters(), seed=0)
    assert all(
        part in str(fit) for part in (f"{fit.log_likelihood:.3f}", f"{fit.params['sd']:.6g}", "summed out", "converged")
    )
    assert "&lt;b&gt;locs" in fit._repr_html_() and "<b>" not in fit._repr_html_()


def test_new_data_is_coded_by_the_training_datas_categories_and_columns(tmp_path):
    frame = pd.DataFrame(np.where(two_clusters(100, 4) > 0, "yes", "no"), columns=list("abcd")).astype("category")
    frame.loc[::7, "a"] = "no"
    pyro_em.fit(latent_classes.model, frame, seed=0).save(tmp_path / "fit")
    fit = pyro_em.load(tmp_path / "fit", latent_classes.model)
    rows = np.flatnonzero((frame.b == "yes") & (frame.a == "no"))[:3]
    for new in (frame.iloc[rows].astype(str), frame.iloc[rows, ::-1].astype(str).astype("category")):
        torch.testing.assert_close(fit.score(new, pointwise=True), fit.score(pointwise=True)[rows])
    with pytest.raises(ValueError, match="column 'a' holds 'maybe' in row 0"):
        fit.score(frame.assign(a="maybe"))


def test_columns_by_name_and_data_inside_a_tuple():
    def by_name(table):
        heights.model(table["cm"])

    frame, x = pd.DataFrame({"cm": WHOLE}), torch.tensor(WHOLE)
    nested = pyro_em.fit(lambda pair: heights.model(pair[0]), (x, "label"), seed=0)
    x.zero_()
    assert nested.score() == pytest.approx(pyro_em.fit(by_name, dict(frame), seed=0).log_likelihood)
    with pytest.raises(ValueError, match=r"column 'cm'.*dict\(frame\)"):
        pyro_em.fit(by_name, frame)


def test_the_rows_are_the_datas_first_dimension_and_each_plate_has_its_own():
    def wide(answers):
        with pyro.plate("people", len(answers), dim=-2), pyro.plate("items", 30, dim=-1):
            pyro.sample("answers", dist.Bernoulli(logits=pyro.param("ease", torch.zeros(30))), obs=answers)

    def two_sets(a, b):
        for name, x in (("a", a), ("b", b)):
            with pyro.plate(f"{name}_rows", len(x)):
                pyro.sample(name, dist.Normal(real("loc", 0.0), 1.0), obs=x)

    assert pyro_em.fit(wide, torch.rand(10, 30) < 0.5).score(pointwise=True).shape == (10,)
    assert pyro_em.fit(two_sets, torch.randn(10), torch.randn(10)).score(pointwise=True).shape == (20,)


def test_a_gap_survives_the_models_own_cast_to_integers():
    codes = (two_clusters(80, 4) > 0).double()
    codes[::9, 1] = torch.nan
    cast = pyro_em.fit(lambda x: latent_classes.model(x.long()), codes, seed=0)
    assert cast.log_likelihood == pytest.approx(pyro_em.fit(latent_classes.model, codes, seed=0).log_likelihood)


def test_a_fit_answers_under_inference_mode():
    model, x = mixture(lambda z: dist.Normal(real("loc", [-1.0, 1.0])[z], 1.0)), two_clusters(50)
    fit = pyro_em.fit(model, x, starts=1)
    with torch.inference_mode():
        found = fit.posterior(x[:5].clone())["z"].probs
    torch.testing.assert_close(found, fit.posterior()["z"].probs[:5])
