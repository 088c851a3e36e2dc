import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_em.models import gaussian_mixture
from scipy import stats
from sklearn.mixture import GaussianMixture
from subjects import DAYS, DEATHS, chain, faithful, fit, normals, one_normal, poissons, two_groups
from torch.distributions import constraints

from pyro_em import FitWarning, IntractableError, compare, likelihood_ratio_test
from pyro_em.analysis.feedback import Feedback
from pyro_em.analysis.uncertainty.refitting import observing
from pyro_em.program import isolated


def test_criteria_match_scikit_learn():
    x = faithful().to_numpy()
    ours = fit(gaussian_mixture.model, x)
    theirs = GaussianMixture(2, reg_covar=0, tol=1e-12, random_state=0).fit(x)
    icl = theirs.bic(x) - 2 * np.log(theirs.predict_proba(x).max(1)).sum()
    assert (ours.aic, ours.bic, ours.icl) == pytest.approx((theirs.aic(x), theirs.bic(x), icl), abs=2e-3)


def test_frequencies_count_as_rows_and_empty_rows_do_not():
    plain = fit(poissons, DEATHS.repeat(DAYS), tol=1e-10)
    for other in (
        fit(poissons, DEATHS, weights=DAYS, tol=1e-10),
        fit(poissons, [*DEATHS.repeat(DAYS), *[np.nan] * 500], tol=1e-10),
    ):
        assert other.bic == pytest.approx(plain.bic) and other.icl == pytest.approx(plain.icl, 1e-3)
        assert compare({"plain": plain, "other": other}).delta.max() < 1e-4


def test_a_series_counts_its_observations():
    fitted = fit(chain, two_groups(50), False)
    assert fitted.bic == pytest.approx(4 * np.log(50) - 2 * fitted.log_likelihood)


def test_compare_sorts_and_refuses_other_data():
    x = two_groups()
    fits = {1: fit(one_normal, x), 2: fit(normals, x[::-1])}
    table = compare(fits)
    assert list(table.index) == [2, 1] and table.delta.tolist() == [0, fits[1].bic - fits[2].bic]
    assert table.icl[1] == table.bic[1] and table.num_params.tolist() == [5, 2]
    with pytest.raises(ValueError, match="different values"):
        compare({**fits, "shorter": fit(one_normal, x[1:])})
    with pytest.raises(ValueError, match="by name"):
        compare(list(fits.values()))


def test_a_regular_ratio_is_chi_squared():
    x = two_groups(40, gap=0.4)
    null, alternative = fit(one_normal, x, fixed=["mean", "sd"]), fit(one_normal, x, fixed="sd")
    found = likelihood_ratio_test(null, alternative, 150, progress=False)
    assert found.statistic == pytest.approx(40 * x.mean() ** 2)
    assert stats.kstest(found.replicates, stats.chi2(1).cdf).pvalue > 0.01
    assert found.p_value == pytest.approx(stats.chi2(1).sf(found.statistic), abs=0.1)


@pytest.mark.parametrize(("gap", "rejected"), [(0.0, False), (4.0, True)])
def test_the_number_of_components(gap, rejected):
    x = two_groups(150, gap)
    found = likelihood_ratio_test(fit(one_normal, x), fit(normals, x, starts=3), 19, progress=False)
    assert (found.p_value == 0.05) == rejected


def test_frequencies_are_simulated_row_by_row():
    def poisson(counts):
        with pyro.plate("days", len(counts)):
            pyro.sample("deaths", dist.Poisson(pyro.param("log_rate", torch.tensor(0.0)).exp()), obs=counts)

    null, alternative = (fit(model, DEATHS, weights=DAYS, starts=1) for model in (poisson, poissons))
    assert likelihood_ratio_test(null, alternative, 9, progress=False).replicates.max() < 12
    with pytest.raises(ValueError, match="smaller model first"):
        likelihood_ratio_test(alternative, null)


def test_simulated_data_keep_the_gaps():
    with isolated(0):
        program = observing(
            Feedback(fit(one_normal, [1.0, np.nan, 3.0])._estimate.program), {"y": torch.tensor([7.0, 8.0, 9.0])}
        )
    assert program.sites[0].value[program.sites[0].present].tolist() == [7, 9]


@pytest.mark.parametrize(("shift", "factor"), [(0.0, -1.0), (1.7e9, 100.0)])
def test_data_with_nearly_the_same_moments_are_told_apart(shift, factor):
    x = two_groups()
    with pytest.raises(ValueError, match="different values"):
        compare({"a": fit(one_normal, shift + x), "b": fit(one_normal, shift + factor * x)})


def test_rounding_does_not_make_other_data():
    x = 1000 + two_groups()
    copies = {"double": x, "single": x.astype(np.float32), "converted": x * 2.54 / 2.54}
    assert compare({name: fit(one_normal, values) for name, values in copies.items()}).delta.max() < 0.01


def test_compare_reports_models_with_different_rows():
    def panel(y, shared_by):
        mean = pyro.param("mean", torch.tensor([0.0, 4.0]))
        plates = {"people": pyro.plate("people", len(y), dim=-2), "visits": pyro.plate("visits", y.shape[1], dim=-1)}
        with plates[shared_by]:
            z = pyro.sample("z", dist.Bernoulli(0.5)).long()
        with plates["people"], plates["visits"]:
            pyro.sample("y", dist.Normal(mean[z], 1.0), obs=y)

    y = two_groups().reshape(10, 30)
    with pytest.warns(FitWarning, match="30 in 'one', 10 in 'two'"):
        compare({"one": fit(panel, y, "visits"), "two": fit(panel, y, "people")})


def test_a_scale_counts_rows_with_latents_and_without():
    def scaled(model):
        return fit(lambda counts, days: pyro.poutine.scale(model, days)(counts), DEATHS, DAYS)

    small, large = scaled(one_normal), scaled(poissons)
    assert small.bic == pytest.approx(fit(one_normal, DEATHS, weights=DAYS).bic)
    assert large.bic == pytest.approx(fit(poissons, DEATHS, weights=DAYS).bic)
    with pytest.raises(ValueError, match="`weights=`"):
        likelihood_ratio_test(small, large)
    with pytest.warns(FitWarning, match="poutine.scale"):
        large.to_arviz(10)


def test_the_ratio_refuses_rows_in_another_order():
    def polynomial(x, y, terms):
        coef = pyro.param("coef", torch.zeros(terms))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x[:, None] ** torch.arange(terms) @ coef, 1.0), obs=y)

    x, y = two_groups(30), two_groups(30, seed=1)
    with pytest.raises(ValueError, match="same order"):
        likelihood_ratio_test(fit(polynomial, x, y, 2), fit(polynomial, x[::-1], y[::-1], 3))


def test_the_ratio_reports_a_degenerate_fit():
    x = np.append(two_groups(40, gap=0), [30.0] * 3)
    with pytest.warns(FitWarning):
        collapsed = fit(normals, x, (0.0, 30.0), starts=1)
    with pytest.warns(FitWarning, match="'alternative' is degenerate"):
        likelihood_ratio_test(fit(one_normal, x), collapsed, 1, progress=False)


def test_a_likelihood_with_a_factor_is_not_simulated_without_it():
    def truncated(counts):
        rate = pyro.param("log_rate", torch.tensor(0.0)).exp()
        with pyro.plate("rows", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)
            pyro.factor("never_zero", -torch.log1p(-torch.exp(-rate)))

    counts = DEATHS.repeat(DAYS)[DAYS[0] :]
    null, alternative = fit(truncated, counts, fixed="log_rate"), fit(truncated, counts)
    with pytest.raises(IntractableError, match="'never_zero'"):
        likelihood_ratio_test(null, alternative, 3)
    for args in (), (counts[:5],):
        with pytest.raises(IntractableError, match="'never_zero'"):
            alternative.sample(*args)
    with pytest.warns(FitWarning, match="posterior_predictive is left out"):
        alternative.to_arviz(10)


FORWARDS = torch.tensor([[0.8, 0.2, 0.0], [0.0, 0.8, 0.2], [0.0, 0.0, 1.0]])
MOVES = {
    "zeros": lambda: pyro.param("moves", FORWARDS, constraints.simplex),
    "logits": lambda: pyro.param("moves", FORWARDS.log()).softmax(-1),
    "mask": lambda: torch.nn.functional.normalize(
        pyro.param("moves", torch.ones(3, 3) / 3, constraints.simplex) * (FORWARDS > 0), 1, -1
    ),
    "lazy": lambda: 0.1 * torch.eye(3) + 0.9 * pyro.param("moves", FORWARDS, constraints.simplex),
}


def forwards(y, moves):
    emission = dist.Normal(pyro.param("loc", torch.tensor([0.0, 3.0, 6.0])), 1.0)
    with pyro.plate("series", len(y)):
        pyro.sample("y", dist.DiscreteHMM(torch.eye(3)[0].log(), moves().log(), emission), obs=y)


def test_forbidden_moves_are_no_parameters_but_estimates_of_zero_are():
    rng = np.random.default_rng(0)
    y = rng.normal(3 * np.minimum((rng.random((30, 20)) < 0.15).cumsum(1), 2))
    fits = [fit(forwards, y, moves, starts=1) for moves in MOVES.values()]
    assert [each.num_params for each in fits] == [2 + 3] * 4
    assert [each.log_likelihood for each in fits] == pytest.approx([fits[0].log_likelihood] * 4, abs=1e-3)
    free = lambda: pyro.param("moves", torch.ones(3, 3) / 3, constraints.simplex)  # noqa: E731
    assert fit(forwards, y, free, init=fits[0], starts=1).num_params == 6 + 3


def test_a_mean_as_low_as_the_logit_of_a_forbidden_move_is_a_parameter():
    def depths(x):
        mean = pyro.param("mean", torch.tensor(-1000.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    assert fit(depths, np.linspace(-1003, -1001, 20)).num_params == 1
