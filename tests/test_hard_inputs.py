"""Data and models on which EM code commonly fails."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import brute_force, mixture, positive, real, two_clusters, weights
from pyro_em.models import gaussian_mixture, heights, latent_classes, regression_mixture, student_t_mixture
from torch.distributions import constraints

import pyro_em
from pyro_em import FitWarning, IntractableError, fit
from pyro_em.em import loop

COVARIANCES = ["full", "tied", "diag", "spherical"]
normals = mixture(lambda z: dist.Normal(real("locs", [-1.0, 1.0])[z], positive("sds", [1.0, 1.0])[z]))


def finite(result):
    return np.isfinite(result.log_likelihood) and all(value.isfinite().all() for value in result.params.values())


def same(first, second, tolerance=1e-9):
    torch.testing.assert_close(first.params, second.params, atol=tolerance, rtol=tolerance)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, rel=tolerance)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("unit", [1.0, 1e-6])
def test_two_distinct_points_and_five_components(covariance, unit):
    x = unit * torch.tensor([[0.0, 1.0], [3.0, 5.0]], dtype=torch.float64).repeat(300, 1)
    with pytest.warns(FitWarning) as caught:
        result = fit(gaussian_mixture.model, x, 5, covariance, seed=0)
    assert any("floor in site 'x', components [" in str(warning.message) for warning in caught)
    assert finite(result) and "degenerate" in result.status
    spread = list(result.params.values())[-1]
    least = torch.linalg.eigvalsh(spread).min().sqrt() if covariance in ("full", "tied") else spread.min()
    assert 1e-4 * unit < least < 1e-2 * unit


@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-8), (0.0, 1e8)])
@pytest.mark.parametrize("move_start", [True, False])
def test_shifted_or_scaled_data_gives_the_same_fit(shift, scale, move_start):
    x = 170 + 3 * two_clusters(500)
    plain = fit(heights.model, x, seed=0, tol=1e-9)
    init = {"mean": shift + scale * np.array([163, 175]), "sd": scale * np.array([7, 7])} if move_start else None
    moved = fit(heights.model, shift + scale * x, seed=0, init=init, tol=1e-9)
    order = moved.params["mean"].argsort()
    assert moved.converged and (not move_start or order.tolist() == [0, 1])
    torch.testing.assert_close((moved.params["mean"][order] - shift) / scale, plain.params["mean"], atol=1e-4, rtol=0)
    torch.testing.assert_close(moved.params["sd"][order] / scale, plain.params["sd"], atol=1e-4, rtol=0)
    assert moved.log_likelihood + 500 * np.log(scale) == pytest.approx(plain.log_likelihood, abs=1e-5)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_tight_clusters_far_apart_are_not_collapsed(covariance):
    x = torch.randn(400, 2, dtype=torch.float64)
    x[200:] += 1e6 * torch.tensor([1.0, -0.5])
    result = fit(gaussian_mixture.model, x, 2, covariance, seed=0)
    assert result.converged
    torch.testing.assert_close(
        result.params["locs"], torch.stack([x[:200].mean(0), x[200:].mean(0)]), atol=1e-8, rtol=0
    )
    model = pyro.poutine.block(lambda x: result.model(x, 2, covariance), hide=[])
    assert result.score(x[198:202], 2, covariance) == pytest.approx(brute_force(model, x[198:202])[0], abs=1e-7)
    if covariance == "diag":
        torch.testing.assert_close(result.params["scales"][1], x[200:].std(0, correction=0), atol=1e-8, rtol=0)


def test_a_small_component_is_not_a_collapsed_one():
    x = torch.cat([torch.randn(1000), 8 + 1e-4 * torch.randn(10)]).double()
    result = fit(normals, x, seed=0)
    assert result.params["sds"][1].item() == pytest.approx(x[1000:].std(correction=0).item(), rel=1e-6)


def test_a_collapsed_run_never_beats_a_sound_one():
    x = two_clusters(60)
    x[:4] = 0.25
    with pytest.warns(FitWarning, match="degenerate"):
        trapped = fit(normals, x, init={"locs": [0.25, 0.0], "sds": [1e-2, 2.0]}, starts=1)
    sound = fit(normals, x, init={"locs": [0.25, 0.0], "sds": [1e-2, 2.0]}, seed=0)
    assert trapped.log_likelihood > sound.log_likelihood - 20 and sound.params["sds"].min() > 0.3


def test_a_numerical_m_step_has_a_floor_too():
    with pytest.warns(FitWarning) as caught:
        result = fit(student_t_mixture.model, torch.tensor([0.0, 3.0]).repeat(50), seed=0)
    assert finite(result) and any("degenerate" in str(warning.message) for warning in caught)


def test_a_component_far_from_all_data_keeps_its_values():
    with pytest.warns(FitWarning, match=r"components \[1\] of 'z' are empty"):
        result = fit(normals, torch.randn(100), init={"locs": [0.0, 100.0]}, starts=1)
    assert finite(result) and result.converged and "empty" in result.status
    assert (result.params["locs"][1], result.params["sds"][1], result.params["weights"][1]) == (100, 1, 0)


def test_a_thousand_binary_items():
    truth = torch.arange(60) % 2
    answers = torch.bernoulli(0.2 + 0.6 * torch.rand(2, 1000)[truth])
    result = fit(latent_classes.model, answers, seed=0)
    assert result.posterior()["z"].probs.isfinite().all()
    assert abs((result.predict()["z"] == truth).double().mean() - 0.5) == 0.5


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_a_constant_column(covariance):
    x = torch.cat([two_clusters(200, 2), torch.full((200, 1), 0.1)], 1)
    with pytest.warns(FitWarning, match="degenerate"):
        result = fit(gaussian_mixture.model, x, 2, covariance, seed=0)
    without = fit(gaussian_mixture.model, x[:, :2], 2, covariance, seed=0)
    assert finite(result) and result.converged
    torch.testing.assert_close(result.params["locs"][:, :2], without.params["locs"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(8, 20), (1, 3), (1, 1)])
@pytest.mark.parametrize("components", [1, 2])
def test_too_few_rows_for_a_covariance(shape, components):
    with pytest.warns(FitWarning) as caught:
        result = fit(gaussian_mixture.model, torch.randn(shape), components, seed=0)
    assert finite(result) and any("degenerate" in str(warning.message) for warning in caught)


def test_one_component_is_the_sample_mean_and_covariance():
    x = two_clusters(50, 3)
    result = fit(gaussian_mixture.model, x, 1)
    torch.testing.assert_close(result.params["covs"][0], x.T.cov(correction=0))
    assert result.converged and result.num_params == 9


@pytest.mark.parametrize("model", [gaussian_mixture.model, student_t_mixture.model])
@pytest.mark.filterwarnings("ignore:the fit did not converge")
def test_integer_weights_repeat_rows_and_zero_drops_them(model):
    x, counts = two_clusters(60, 2), torch.arange(60) % 4
    x[0] = 1e5
    init = {"locs": [[-1.0, -1], [1, 1]], "covs": torch.eye(2).repeat(2, 1, 1), "scales": torch.ones(2, 2)}
    init.pop("scales" if model is gaussian_mixture.model else "covs")
    options = {"starts": 1, "accelerate": False, "max_steps": 5, "tol": 0, "init": init}
    same(fit(model, x, weights=counts, **options), fit(model, x.repeat_interleave(counts, 0), **options), 1e-6)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_weights_name_their_row(bad):
    with pytest.raises(ValueError, match=r"`weights` holds .* in row 2"):
        fit(normals, two_clusters(4), weights=[1, 1, bad, 1])


@pytest.mark.parametrize("seed", range(3))
def test_on_noise_everything_comes_from_the_winning_start(seed):
    x = torch.randn(80, 2, dtype=torch.float64)
    result = fit(gaussian_mixture.model, x, 3, "diag", starts=10, seed=seed)
    shares, locs, scales = result.params.values()
    joint = dist.Normal(locs, scales).log_prob(x[:, None]).sum(-1) + shares.log()
    assert result.history.objective.iloc[-1] == pytest.approx(result.log_likelihood) == float(joint.logsumexp(1).sum())
    assert torch.equal(result.predict()["z"], joint.argmax(1))
    same(result, fit(gaussian_mixture.model, x, 3, "diag", starts=10, seed=seed), 0)


def test_the_default_escapes_identical_components():
    x, init = two_clusters(), {"locs": [0.0, 0.0]}
    assert fit(normals, x, init=init, seed=0).log_likelihood == pytest.approx(fit(normals, x).log_likelihood, abs=1e-5)
    assert fit(normals, x, init=init, starts=1).params["locs"].diff().abs() < 1e-9


@pytest.mark.parametrize("seed", range(4))
def test_the_winner_is_put_in_the_order_of_the_initial_values(seed):
    x = torch.randn(300) * 0.3 + torch.tensor([0.0, 4.0, 8.0]).repeat(100)
    model = mixture(lambda z: dist.Normal(real("locs", [102.0, 100.0, 101.0])[z], positive("sd", 0.5)), 3)
    assert fit(model, x, seed=seed).params["locs"].round().tolist() == [8, 0, 4]


def test_a_second_model_with_the_same_names_and_the_callers_globals():
    pyro.param("locs", torch.zeros(7))
    state = torch.get_rng_state()
    first = fit(normals, two_clusters(), seed=1)
    assert fit(gaussian_mixture.model, two_clusters(50, 3), seed=1).params["locs"].shape == (2, 3)
    assert first.params["locs"].shape == (2,) and list(pyro.get_param_store()) == ["locs"]
    assert torch.equal(state, torch.get_rng_state()) and torch.get_default_dtype() == torch.float32


def test_a_parameter_that_starts_as_a_slice_of_the_data():
    def model(x):
        mixture(lambda z: dist.Normal(pyro.param("locs", lambda: x[:2])[z], 1.0))(x)

    x = two_clusters()
    fit(model, x)
    pyro_em.ExactEM(model).step(x)
    assert torch.equal(x, two_clusters()) and not x.requires_grad and not torch.equal(pyro.param("locs"), x[:2])


def test_one_change_point_outside_every_plate():
    def model(counts):
        change = pyro.sample("change", dist.Categorical(torch.ones(len(counts))))
        with pyro.plate("years", len(counts)) as year:
            pyro.sample("counts", dist.Poisson(positive("rates", [3.0, 2.0])[(year >= change).long()]), obs=counts)

    counts = torch.poisson(torch.cat([torch.full((25,), 8.0), torch.full((15,), 1.0)])).double()
    result = fit(model, counts, seed=0)
    expected, marginals, best = brute_force(model, counts, params=result.params)
    assert result.log_likelihood == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(result.posterior()["change"].probs, marginals["change"], atol=1e-6, rtol=0)
    assert result.predict()["change"] == best["change"] == 25


counts = mixture(lambda z: dist.Poisson(positive("rates", [1.0, 3.0])[z]))
shares = mixture(lambda z: dist.Dirichlet(positive("counts", [[1.0, 2.0], [2.0, 1.0]])[z]))
categories = mixture(lambda z: dist.Categorical(pyro.param("p", torch.rand(2, 3), constraints.simplex)[z]))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (normals, [], "site 'x'.*no rows"),
        (normals, [0.0, 1.0, np.inf, np.inf], "site 'x': row 2 holds inf"),
        (counts, [0, 4, -1, 2], "site 'x': row 2 holds -1"),
        (counts, [0, 0.5], "site 'x': row 1 holds 0.5"),
        (categories, [0, 1, 7], r"site 'x': row 2 holds 7(?!.*start at 1)"),
        (categories, [1, 2, 1, 3], "site 'x': row 3 holds 3.*seem to start at 1"),
        (normals, pd.Series([1.0, "tall", 2.0], name="cm"), "site 'x': column 'cm' holds 'tall' in row 1"),
        (
            gaussian_mixture.model,
            pd.DataFrame({"a": [1.0, 2], "b": ["u", "v"]}),
            "site 'x': column 'b' holds 'u' in row 0",
        ),
        (normals, np.zeros((100_000, 1)), r"site 'x'.*\(100000, 1\).*\(100000, 100000\)"),
        (normals, np.zeros((5, 3)), r"site 'x'.*\(5, 3\)"),
        (shares, np.array([[0.3, 0.7], [0.5, np.nan], [0.2, 0.8]]), "site 'x': row 1 lacks some coordinates"),
    ],
)
def test_bad_data_names_the_site_and_the_row(model, data, message):
    with pytest.raises(ValueError, match=message):
        fit(model, data)


def test_a_column_covariate_of_the_wrong_shape_is_refused_before_it_is_broadcast():
    def model(x, y):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights()))
            pyro.sample("y", dist.Normal(real("a", [0.0, 1])[z] + real("b", [0.0, 1])[z] * x, 1.0), obs=y)

    with pytest.raises(ValueError, match=r"site 'y'.*\(200000, 200000\)"):
        fit(model, np.ones((200_000, 1)), np.ones(200_000))


def test_nan_in_a_covariate_names_it():
    x = torch.randn(20, 2)
    x[7, 1] = torch.nan
    with pytest.raises(ValueError, match=r"site 'y': a covariate \(the argument 'x'\) is NaN or infinite in row 7"):
        fit(regression_mixture.model, x, torch.randn(20))


def test_data_that_the_initial_values_rule_out():
    model = mixture(lambda z: dist.Categorical(torch.tensor([[0.5, 0.5, 0], [0.9, 0.1, 0]])[z]))
    with pytest.raises(ValueError, match="site 'x': row 2 has probability 0"):
        fit(model, [0, 1, 2])
    assert fit(model, [0, 1, 0, 0]).score([2, 0], pointwise=True)[0] == -np.inf


def test_ctrl_c_restores_the_globals_and_keeps_the_best_fit(monkeypatch):
    calls, advance = [], loop.Climbs.advance

    def interrupt(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        advance(*args)

    monkeypatch.setattr(loop.Climbs, "advance", interrupt)
    pyro.param("mine", torch.zeros(1))
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(normals, two_clusters(gap=1.0), seed=0)
    so_far = caught.value.fit
    assert not so_far.converged and so_far.status == "interrupted"
    assert so_far.log_likelihood == pytest.approx(so_far.history.objective.max())
    assert list(pyro.get_param_store()) == ["mine"] and torch.get_default_dtype() == torch.float32
    assert dist.is_validation_enabled() and not pyro.poutine.runtime.am_i_wrapped()


def test_max_steps_is_not_convergence():
    with pytest.warns(FitWarning, match="max_steps=3"):
        result = fit(normals, two_clusters(gap=1.0), max_steps=3)
    assert not result.converged and len(result.history) == 4


def test_a_fall_is_not_convergence(monkeypatch):
    maximise = pyro_em.planning.Plan.maximise
    monkeypatch.setattr(
        pyro_em.planning.Plan, "maximise", lambda plan, theta, *rest: (theta + 0.5, maximise(plan, theta, *rest)[1])
    )
    with pytest.warns(FitWarning, match="change the objective by -"):
        result = fit(normals, two_clusters(), starts=1, accelerate=False)
    assert not result.converged and result.log_likelihood == pytest.approx(result.history.objective.max())


def test_a_column_against_a_vector_is_refused_without_a_plate_too():
    def model(x, y):
        pyro.sample("y", dist.Normal(real("slope", 0.0) * x, 1.0), obs=y)

    with pytest.raises(ValueError, match=r"site 'y'.*\(50, 50\)"):
        fit(model, torch.randn(50, 1), torch.randn(50))


def test_an_index_from_one_and_a_write_into_the_data():
    with pytest.raises(ValueError, match=r"after site 'z'.*starts at 1"):
        fit(lambda x, group: mixture(lambda z: dist.Normal(real("a", [0.0, 1])[group], 1.0))(x), [0.1, 0.2], [1, 2])
    with pytest.raises(ValueError, match="writes into the argument 'x'"):
        fit(lambda x: normals(x.sub_(1)), two_clusters())


@pytest.mark.parametrize("summary", [torch.mean, torch.max, torch.min, lambda x: len(x) / 100])
def test_a_model_that_reduces_over_rows_keeps_its_meaning(summary):
    def model(x):
        normals(x / 2 - summary(x) / 2)

    x = two_clusters()
    result = fit(model, x)
    assert result.score(x) == pytest.approx(result.log_likelihood)
    with pytest.raises(ValueError, match=r"site 'x'.*depends on the other rows"):
        result.score(x[:10])
    with pytest.raises(ValueError, match=r"site 'x'.*depends on the other rows"):
        fit(model, x, weights=torch.ones(200))


def mixes_rows(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("x", dist.Normal(real("locs", [0.0, 1.0])[z.roll(1)], 1.0), obs=x)


def too_wide(x):
    with pyro.plate("rows", len(x)):
        total = sum(pyro.sample(f"z_{i}", dist.Bernoulli(0.5)) for i in range(40))
        pyro.sample("x", dist.Normal(total * real("step", 1.0), 1.0), obs=x)


def crossed(x):
    with pyro.plate("rows", len(x), dim=-2) as _:
        a = pyro.sample("a", dist.Bernoulli(0.5))
    with pyro.plate("columns", 3, dim=-1):
        b = pyro.sample("b", dist.Bernoulli(0.5))
        with pyro.plate("cells", len(x), dim=-2):
            pyro.sample("x", dist.Normal(a + b + real("loc", 0.0), 1.0), obs=x[:, None].expand(-1, 3))


def unbounded(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(pyro.sample("n", dist.Poisson(positive("rate", 1.0))), 1.0), obs=x)


def noisy(x):
    normals(x + torch.randn(len(x)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mixes_rows, "site 'x'.*other rows"),
        (too_wide, r"'z_0'.*table of 2.2e\+15 entries"),
        (crossed, "'a' and 'b' lie in crossed plates"),
        (unbounded, "site 'n' has no finite list"),
        (noisy, "random numbers"),
    ],
)
def test_what_has_no_exact_e_step_is_refused(model, message):
    with pytest.raises(IntractableError, match=f'{message}.*inference="vae"'):
        fit(model, two_clusters(2000))
