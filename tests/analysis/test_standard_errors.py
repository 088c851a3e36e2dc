import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from subjects import (
    DAYS,
    DEATHS,
    derivative,
    fit,
    flat,
    galton,
    group_means,
    inverse_information,
    normals,
    normals_log_density,
    one_normal,
    poissons,
    two_groups,
)
from torch.distributions import constraints

from pyro_em import FitWarning
from pyro_em.analysis.uncertainty import errors
from pyro_em.planning import Plan

NAMES = "share", "mean", "sd"


def by_hand(x):
    return lambda at: normals_log_density(x, np.array([1 - at[0], at[0]]), at[1:3], at[3:])


def test_galton_matches_the_hessian_of_the_marginal_likelihood():
    x = galton().childHeight.to_numpy()
    fitted = fit(normals, x, (64.0, 69.0), 3.0)
    covariance = inverse_information(lambda at: by_hand(x)(at).sum(), flat(fitted.params, *NAMES)[1:])
    assert_allclose(flat(fitted.standard_errors, *NAMES)[1:], np.sqrt(covariance.diagonal()), 5e-3)


@pytest.mark.parametrize("weighted", [False, True])
def test_death_notices_match_the_published_errors(weighted):
    fitted = fit(poissons, DEATHS, weights=DAYS) if weighted else fit(poissons, DEATHS.repeat(DAYS))
    assert_allclose(flat(fitted.standard_errors, "p", "rates"), [0.1947, 0.3500, 0.2505], 0.01)


def test_linkage_matches_the_published_error():
    def linkage(cells):
        t = pyro.param("t", torch.tensor(0.5), constraint=constraints.unit_interval)
        probs = torch.stack([torch.full_like(t, 0.5), t / 4, (1 - t) / 4, (1 - t) / 4, t / 4])
        with pyro.plate("animals", len(cells)):
            fine = pyro.sample("fine", dist.Categorical(probs))
            pyro.sample("cell", dist.Categorical(logits=torch.eye(4)[[0, 0, 1, 2, 3]].log()[fine]), obs=cells)

    assert fit(linkage, np.arange(4).repeat([125, 18, 20, 34])).standard_errors["t"] == pytest.approx(0.05147, 1e-3)


@pytest.mark.parametrize(("shift", "factor"), [(1e8, 1.0), (0.0, 1e-8), (0.0, 1e8)])
def test_errors_follow_the_units_of_the_data(shift, factor):
    x = two_groups(gap=2.5)
    plain = fit(normals, x).standard_errors
    moved = fit(normals, shift + factor * x, (shift, shift + 4 * factor), factor).standard_errors
    assert_allclose(flat(moved, *NAMES), flat(plain, *NAMES) * ([1, 1] + [factor] * 4), 5e-3)


def hidden(x):
    share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
    mean, sd = pyro.param("mean", torch.tensor([0.0, 4.0])), pyro.param("sd", torch.ones(2), constraints.positive)
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(share), dist.Normal(mean, sd)), obs=x)


def sequential(x):
    share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
    mean, sd = pyro.param("mean", torch.tensor([0.0, 4.0])), pyro.param("sd", torch.ones(2), constraints.positive)
    for i in pyro.plate("rows", len(x)):
        z = pyro.sample(f"z_{i}", dist.Categorical(share))
        pyro.sample(f"x_{i}", dist.Normal(mean[z], sd[z]), obs=x[i])


@pytest.mark.parametrize("wording", [hidden, sequential])
@pytest.mark.parametrize("kind", ["observed", "sandwich"])
def test_wordings_agree(wording, kind):
    x = two_groups(30)
    ours, theirs = (fit(model, x, starts=1).errors(kind).standard_errors for model in (wording, normals))
    assert_allclose(flat(ours, *NAMES), flat(theirs, *NAMES), 1e-3)


def test_a_covariance_matrix_has_the_textbook_errors():
    def model(x):
        mean, cov = pyro.param("mean", torch.zeros(3)), pyro.param("cov", torch.eye(3), constraints.positive_definite)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.MultivariateNormal(mean, cov), obs=x)

    x = np.random.default_rng(0).normal(size=(200, 3)) @ [[1e3, 1, 0], [0, 1, 1e-4], [0, 0, 1e-3]]
    cov = np.cov(x.T, bias=True)
    errors = fit(model, x).standard_errors
    assert_allclose(errors["cov"], np.sqrt((cov**2 + np.outer(cov.diagonal(), cov.diagonal())) / 200), 1e-4)


def test_a_correlation_has_the_textbook_error():
    def model(x):
        tril = pyro.param("tril", torch.eye(2), constraints.corr_cholesky)
        sd = pyro.param("sd", torch.ones(2), constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.MultivariateNormal(torch.zeros(2), scale_tril=sd[:, None] * tril), obs=x)

    fitted = fit(model, np.random.default_rng(0).normal(size=(400, 2)) @ [[1, 1], [0, 1]])
    correlation = float(fitted.params["tril"][1, 0])
    assert_allclose(fitted.standard_errors["tril"][:, 0], [0, (1 - correlation**2) / 20], 1e-3)


def test_a_module_on_a_distant_covariate_has_the_errors_of_least_squares():
    line = torch.nn.Linear(1, 1)

    def model(x, y):
        pyro.module("line", line)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(line(x)[:, 0], 1.0), obs=y)

    rng = np.random.default_rng(0)
    x = 1e4 + rng.normal(size=(100, 1))
    design = np.column_stack([x, np.ones(100)])
    errors = fit(model, x, x[:, 0] + rng.normal(size=100)).standard_errors
    assert_allclose(flat(errors, "line$$$weight", "line$$$bias"), np.linalg.norm(np.linalg.pinv(design), axis=1), 1e-3)


def test_a_prior_adds_its_information():
    def model(x):
        mean = pyro.sample("mean", dist.Normal(0.0, 0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    assert fit(model, two_groups(12)).standard_errors["mean"] == pytest.approx((12 + 4) ** -0.5)


def test_fixed_parameters_have_no_error_and_take_none_from_the_others():
    x = two_groups(50)
    errors = fit(one_normal, x, fixed=["sd"]).standard_errors
    assert errors["sd"] == 0 and errors["mean"] == pytest.approx(50**-0.5)
    assert flat(fit(one_normal, x, fixed=["sd", "mean"]).standard_errors, "sd", "mean").tolist() == [0, 0]


def test_probabilities_on_a_boundary_are_flagged_and_the_others_keep_their_errors():
    def model(answers):
        probs = pyro.param("probs", torch.ones(2, 3) / 3, constraint=constraints.simplex)
        with pyro.plate("rows", len(answers)):
            pyro.sample("answers", dist.Categorical(probs).to_event(1), obs=answers)

    fitted = fit(model, np.column_stack([[0] * 30 + [2] * 10, [1] * 40]))
    with pytest.warns(FitWarning, match=r"on a boundary.*probs\[0, 1\]"):
        errors = fitted.standard_errors["probs"]
    binomial = (0.75 * 0.25 / 40) ** 0.5
    assert_allclose(errors, [[binomial, np.nan, binomial], [np.nan] * 3], 1e-5)
    assert torch.equal(fitted.errors().boundary["probs"], errors.isnan())
    assert not fitted.errors().unidentified["probs"].any()


def test_an_active_bound_is_a_boundary():
    def model(x):
        mean, sd = pyro.param("mean", torch.zeros(())), pyro.param("sd", torch.tensor(6.0), constraints.greater_than(5))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, sd), obs=x)

    errors = fit(model, two_groups(100)).errors()
    assert errors.boundary["sd"] and errors.standard_errors["mean"] == pytest.approx(0.5, 1e-4)


def test_a_collapsed_component_has_no_errors():
    x = np.append(two_groups(100, gap=0), [30.0] * 5)
    with pytest.warns(FitWarning, match="degenerate"):
        errors = fit(normals, x, (0.0, 30.0), starts=1).errors()
    assert errors.boundary["sd"].tolist() == errors.boundary["mean"].tolist() == [False, True]
    assert errors.standard_errors["mean"][0] == pytest.approx(x[:100].std() / 10, 1e-4)


def test_a_separated_logistic_coefficient_has_no_error():
    def model(group, y):
        coef = pyro.param("coef", torch.zeros(2))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=coef[0] + coef[1] * group), obs=y)

    errors = fit(model, [0.0] * 40 + [1.0] * 10, [0.0] * 20 + [1.0] * 30).errors().standard_errors["coef"]
    assert_allclose(errors, [0.1**0.5, np.nan], 1e-3)


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_parameters_that_act_only_together_are_flagged(combine):
    def model(x):
        a, b = pyro.param("a", torch.tensor(1.0)), pyro.param("b", torch.tensor(2.0))
        pyro.param("unused", torch.zeros(2))
        sd = pyro.param("sd", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(combine(a, b), sd), obs=x)

    x = two_groups(200)
    fitted = fit(model, x)
    with pytest.warns(FitWarning, match="not identified"):
        assert_allclose(flat(fitted.standard_errors, "a", "b", "unused", "sd"), [np.nan] * 4 + [x.std() / 20], 1e-4)
    assert flat(fitted.errors().unidentified, "a", "b", "unused", "sd").tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("seed", range(4))
def test_a_ridge_that_only_the_complete_data_would_resolve_is_flagged(seed):
    def model(votes, other):
        share = pyro.param("share", torch.ones(2) / 2, constraint=constraints.simplex)
        probs = pyro.param("probs", lambda: torch.rand(2, 2), constraint=constraints.unit_interval)
        mean = pyro.param("mean", torch.tensor(0.0))
        with pyro.plate("rows", len(votes)):
            z = pyro.sample("z", dist.Categorical(share))
            pyro.sample("votes", dist.Bernoulli(probs[z]).to_event(1), obs=votes)
            pyro.sample("other", dist.Normal(mean, 1.0), obs=other)

    votes = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [32, 18, 20, 30], 0)  # three numbers for five parameters
    errors = fit(model, votes, two_groups(100), starts=1, seed=seed).errors().standard_errors
    assert errors["share"].isnan().all() and errors["probs"].isnan().all()
    assert errors["mean"] == pytest.approx(0.1)


def test_clustered_sandwich_matches_the_formula_and_widens_galtons_errors():
    x, family = galton().childHeight.to_numpy(), galton().family
    fitted = fit(normals, x, (64.0, 69.0), 3.0)
    point = flat(fitted.params, *NAMES)[1:]
    bread, scores = inverse_information(lambda at: by_hand(x)(at).sum(), point), derivative(by_hand(x), point)
    sums = np.stack([scores[:, family == label].sum(1) for label in family.unique()])
    expected = np.sqrt((bread @ sums.T @ sums @ bread).diagonal() * len(sums) / (len(sums) - 1))
    found = flat(fitted.errors(clusters=family).standard_errors, *NAMES)[1:]
    assert_allclose(found, expected, 5e-3)
    assert (found / flat(fitted.standard_errors, *NAMES)[1:]).mean() > 1.2


@pytest.mark.parametrize("factor", [1e-4, 1.0, 1e4])
def test_sampling_weights_get_the_sandwich_whatever_their_total(factor):
    x, weights = two_groups(80), factor * np.random.default_rng(1).uniform(0.2, 3, 80)
    errors = fit(one_normal, x, weights=weights).errors()
    expected = np.linalg.norm(weights * (x - np.average(x, weights=weights))) / weights.sum() * (80 / 79) ** 0.5
    assert errors.kind == "sandwich" and errors.standard_errors["mean"] == pytest.approx(expected, 1e-4)


def test_the_sandwich_counts_frequencies_as_rows():
    weighted = fit(one_normal, np.append(DEATHS, 50), weights=np.append(DAYS, 0)).errors("sandwich")
    plain = fit(one_normal, DEATHS.repeat(DAYS)).errors("sandwich")
    assert_allclose(flat(weighted.standard_errors, "mean", "sd"), flat(plain.standard_errors, "mean", "sd"), 1e-6)


def test_an_unfinished_fit_says_so():
    with pytest.warns(FitWarning):
        fitted = fit(normals, two_groups(), max_steps=1, starts=1)
    with pytest.warns(FitWarning, match="only at a maximum"):
        fitted.errors()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_errors_need_no_gradient_mode_of_the_callers(mode):
    fitted = fit(one_normal, two_groups(100), fixed="sd")
    with mode():
        assert fitted.standard_errors["mean"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": "robust"}, "'observed' or 'sandwich'"),
        ({"clusters": [1, 2]}, "one label for each of the 4 rows"),
        ({"clusters": ["a"] * 4}, "at least two"),
        ({"clusters": ["a", None, "b", "b"]}, "row 1"),
        ({"clusters": [1, 1, 2, 2], "kind": "observed"}, "kind='sandwich'"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        fit(one_normal, two_groups(4)).errors(**options)


def test_a_sandwich_that_rests_on_one_cluster_is_reported():
    group = np.arange(40) // 30
    fitted = fit(group_means, group, two_groups(40), 2)
    with pytest.warns(FitWarning, match=r"far too certain.*: mean\[1\]$"):
        fitted.errors(clusters=np.arange(40) // 10)


def test_scores_too_many_to_hold_are_pooled(monkeypatch):
    x = two_groups(6000)
    fitted = fit(one_normal, np.sort(x), weights=1 + np.arange(6000) % 3)
    exact = flat(fitted.errors("sandwich").standard_errors, "mean", "sd")
    monkeypatch.setattr(errors, "MOST_SCORES", 4000)
    pooled = flat(fitted.errors("sandwich").standard_errors, "mean", "sd")
    assert_allclose(pooled, exact, 0.05)
    assert (pooled != exact).all()


def test_a_model_without_latents_passes_over_its_data_a_few_times(monkeypatch):
    fitted, points, expect = fit(group_means, np.arange(300) % 30, two_groups(), 30), [], Plan.expect
    monkeypatch.setattr(Plan, "expect", lambda plan, theta: (points.append(len(theta)), expect(plan, theta))[1])
    assert_allclose(fitted.standard_errors["mean"], 10**-0.5, 1e-6)
    assert sum(points) < 5
