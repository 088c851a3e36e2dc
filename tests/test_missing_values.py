"""Gaps, masks and partly known labels."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import brute_force, mixture, positive, real, two_clusters, weights
from pyro import poutine
from pyro_em.models import gaussian_mixture
from torch.distributions import constraints

import pyro_em

pytestmark = pytest.mark.usefixtures("float64")


def table(name, *shape, constraint=constraints.positive):
    return pyro.param(
        name,
        torch.distributions.transform_to(constraint)(torch.linspace(-1, 1, np.prod(shape)).view(shape).sin()),
        constraint,
    )


COMPONENTS = {
    "normal": lambda z: dist.Normal(9 + table("locs", 2, 3, constraint=constraints.real)[z], 3 * table("sds", 2, 3)[z]),
    "poisson": lambda z: dist.Poisson(table("rates", 2, 3)[z]),
    "categorical": lambda z: dist.Categorical(table("probs", 2, 3, 18, constraint=constraints.simplex)[z]),
    "student": lambda z: dist.StudentT(
        5.0, 9 + table("locs", 2, 3, constraint=constraints.real)[z], 3 * table("sds", 2, 3)[z]
    ),
}


@pytest.mark.parametrize("name", COMPONENTS)
def test_nan_a_mask_and_obs_mask_agree_with_brute_force(name):
    component = COMPONENTS[name]
    x, seen = (2 * two_clusters(150, 3) + 9).clamp(0, 17).round(), torch.rand(150, 3) < 0.7
    seen[0] = False

    def nested(x, seen, how):
        with pyro.plate("rows", len(x), dim=-2):
            z = pyro.sample("z", dist.Categorical(weights()))
            with pyro.plate("columns", 3, dim=-1), poutine.mask(mask=seen if how == "mask" else True):
                pyro.sample("x", component(z[:, 0]), obs=x, obs_mask=seen if how == "obs_mask" else None)

    by_nan = pyro_em.fit(
        mixture(lambda z: component(z).to_event(1)), pd.DataFrame(x).where(seen.numpy()).astype("Int64"), starts=1
    )
    assert by_nan.score(pointwise=True)[0] == pytest.approx(0, abs=1e-12)
    for how, padding in [("mask", 0.0), ("mask", -1.0), ("mask", torch.inf), ("obs_mask", -1.0)]:
        fit = pyro_em.fit(nested, torch.where(seen, x, padding), seen, how, starts=1)
        assert fit.log_likelihood == pytest.approx(by_nan.log_likelihood, abs=1e-5)
    expected = brute_force(nested, x[:4], seen[:4], "mask", params=by_nan.params)[0]
    assert float(by_nan.score(pointwise=True)[:4].sum()) == pytest.approx(expected, abs=1e-7)


def test_a_missing_row_is_a_dropped_row():
    x = two_clusters(60, 2)
    gappy = torch.cat([x, torch.full((500, 2), torch.nan)])
    init = {"locs": [[-1.0, -1], [1, 1]]}
    with_gaps, without = (pyro_em.fit(gaussian_mixture.model, data, init=init, starts=1) for data in (gappy, x))
    torch.testing.assert_close(with_gaps.params, without.params)
    torch.testing.assert_close(with_gaps.posterior()["z"].probs[-1], without.params["weights"])


def semi_supervised(x, labels, known=None):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()), obs=labels, obs_mask=known)
        pyro.sample("x", dist.Normal(real("locs", [-1.0, 1.0])[z], positive("sds", [1.0, 1.0])[z]), obs=x)


def test_partly_known_labels_decide_the_classes():
    x = two_clusters(120)
    labels, known = (x < 0).long(), torch.arange(120) % 6 == 0  # against the order of the initial values
    by_mask = pyro_em.fit(semi_supervised, x, labels, known, seed=0)
    by_nan = pyro_em.fit(semi_supervised, x, torch.where(known, labels, torch.nan), seed=0)
    torch.testing.assert_close(by_mask.params, by_nan.params)

    shares, locs, sds = by_nan.params.values()
    joint = dist.Normal(locs, sds).log_prob(x[:, None]) + shares.log()
    expected = torch.where(known, joint[torch.arange(120), labels], joint.logsumexp(1)).sum()
    assert by_nan.log_likelihood == pytest.approx(float(expected)) and locs[0] > 1 > -1 > locs[1]
    assert torch.equal(by_nan.posterior()["z"].probs[known, 1], labels[known].double())
    assert by_nan.predict([2.0, -2.0], [np.nan, np.nan])["z"].tolist() == [0, 1]
    assert by_nan.predict([2.0, -2.0], None)["z"].tolist() == [0, 1]


def test_fully_known_labels_given_as_floats_are_one_step_from_the_maximum():
    x = two_clusters(50)
    fit = pyro_em.fit(semi_supervised, x, (x > 0).double())
    torch.testing.assert_close(fit.params["locs"], torch.stack([x[x < 0].mean(), x[x > 0].mean()]))


def test_nan_in_a_covariate_is_allowed_under_a_mask():
    def model(x, y):
        with pyro.plate("rows", len(x)), poutine.mask(mask=~x.isnan()):
            pyro.sample("y", dist.Poisson((real("a", 0.0) + real("b", 0.0) * x).exp()), obs=y)

    x = torch.randn(50)
    y = torch.poisson(x.exp())
    padded = pyro_em.fit(model, torch.cat([x, torch.full((5,), torch.nan)]), torch.cat([y, torch.zeros(5)]))
    torch.testing.assert_close(padded.params, pyro_em.fit(model, x, y).params)


def test_a_gap_that_a_later_site_needs_is_an_error():
    def model(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(real("a", 0.0), 1.0), obs=x), 1.0), obs=y)

    with pytest.raises(ValueError, match=r"site 'x'.*uses them as a covariate"):
        pyro_em.fit(model, [0.0, np.nan], [0.0, 1.0])


@pytest.mark.parametrize("family", [dist.Normal, dist.Logistic])
def test_scale_on_a_row_is_a_weight_and_on_an_observation_a_temperature(family):
    def model(x, outer, inner):
        with pyro.plate("rows", len(x)), poutine.scale(scale=outer):
            z = pyro.sample("z", dist.Categorical(weights()))
            with poutine.scale(scale=inner):
                pyro.sample("x", family(real("locs", [-1.0, 1.0])[z], 0.5), obs=x)

    x, times = two_clusters(50), 1.0 + torch.arange(50) % 3
    scaled, weighted = (
        pyro_em.fit(model, x, times, 1.0, starts=1),
        pyro_em.fit(model, x, 1.0, 1.0, weights=times, starts=1),
    )
    torch.testing.assert_close(scaled.params, weighted.params)
    assert scaled.log_likelihood == pytest.approx(weighted.log_likelihood)
    tempered = pyro_em.fit(model, x, 1.0, 0.5, starts=1)
    assert tempered.score(x[:4], 1.0, 0.5) == pytest.approx(
        brute_force(model, x[:4], 1.0, 0.5, params=tempered.params)[0]
    )


def gappy_vectors(kind):
    def model(x, covariate):
        with pyro.plate("rows", len(x)):
            logits = real("logits", [0.0, 0.3]) + (
                real("tilt", [0.0, 0.5]) * covariate[:, None] if kind == "gated" else 0
            )
            z = pyro.sample("z", dist.Categorical(logits=logits)) if kind != "one" else 0
            if kind == "two latents":
                other = pyro.sample("other", dist.Categorical(table("next", 2, 3, constraint=constraints.simplex)[z]))
                pyro.sample("covariate", dist.Normal(real("levels", [-1.0, 0.0, 1.0])[other], 1.0), obs=covariate)
            locs = table("locs", 2, 3, constraint=constraints.real)
            loc = (locs.sinh() if kind == "bent" else locs)[z]
            loc = (
                loc + covariate[:, None] * table("slopes", 2, 3, constraint=constraints.real)[z]
                if kind == "regression"
                else loc
            )
            tril = table("trils", 2, 3, 3, constraint=constraints.lower_cholesky)[z]
            with poutine.scale(scale=0.5 if kind == "tempered" else 1.0):
                pyro.sample("x", dist.MultivariateNormal(loc, scale_tril=tril), obs=x)

    return model


@pytest.mark.parametrize("kind", ["mixture", "one", "regression", "gated", "two latents", "tempered", "bent"])
def test_frequent_patterns_of_gaps_give_the_fit_of_row_by_row_conditioning(kind, monkeypatch):
    x, covariate = two_clusters(3000, 3) + torch.randn(3000, 1), torch.randn(3000)
    x[torch.rand(3000, 3) < torch.tensor([0.5, 0.3, 0.05])] = torch.nan
    model, options = gappy_vectors(kind), {"starts": 1, "accelerate": False, "max_steps": 3, "tol": 0}
    found = []
    for cost in (2e-5, np.inf):
        monkeypatch.setattr("pyro_em.posteriors.patterns._PASS_SECONDS", cost)
        assert ("frequent pattern" in pyro_em.explain(model, x, covariate)) == (cost < np.inf)
        with pytest.warns(pyro_em.FitWarning):
            fit = pyro_em.fit(model, x, covariate, weights=1.0 + torch.arange(3000) % 3, **options)
        shares = {name: own.probs for name, own in fit.posterior().items()}
        found.append((fit.params, fit.score(pointwise=True), shares, fit.history.objective.tolist()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("rows", [150, 3000])
def test_the_search_leaves_a_saddle_though_coordinates_are_missing(rows):
    def model(x):
        locs, covariances = pyro.param("locs", torch.zeros(2, 3)), torch.eye(3).repeat(2, 1, 1)
        covariances = pyro.param("covariances", covariances, constraints.positive_definite)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2)))
            pyro.sample("x", dist.MultivariateNormal(locs[z], covariances[z]), obs=x)

    x = torch.randn(rows, 3) + 8 * (torch.arange(rows)[:, None] % 2)
    locs = pyro_em.fit(model, x.masked_fill(torch.rand(rows, 3) < 0.2, torch.nan), seed=0).params["locs"]
    torch.testing.assert_close(locs.sort(0).values, torch.tensor([[0.0] * 3, [8.0] * 3]), atol=0.5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_gappy_data_far_from_zero_converges_to_the_same_likelihood(seed):
    torch.manual_seed(seed)
    x = two_clusters(200, 3).masked_fill(torch.rand(200, 3) < 0.2, torch.nan)
    near, far = (pyro_em.fit(gaussian_mixture.model, x + shift, starts=1) for shift in (0, 1e8))
    assert far.converged and far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-4)
