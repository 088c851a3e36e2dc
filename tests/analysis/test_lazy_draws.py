"""Predictive draws, which on large data are simulated when first read."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_array_equal
from subjects import fit, normals, one_normal, two_groups


@pytest.mark.parametrize("draws", [100, 2000])
def test_predictive_draws_follow_their_own_parameters(draws):
    data = fit(one_normal, two_groups(400)).to_arviz(draws)
    standard = (data.posterior_predictive["y"] - data.posterior["mean"]) / data.posterior["sd"]
    assert float(standard.mean("rows").std()) == pytest.approx(400**-0.5, 0.2)
    assert float(standard.std("draw").mean()) == pytest.approx(1, 0.02)


def test_lazy_draws_are_stable_and_can_be_copied():
    data = fit(lambda x: normals(x), two_groups()).to_arviz()
    copies = [copy.deepcopy(data), pickle.loads(pickle.dumps(data))]
    part = data.posterior_predictive["height"].isel(draw=[9, 3], people=slice(5)).values
    for each in (data, *copies):
        assert_array_equal(each.posterior_predictive["height"].values[:, [9, 3], :5], part)


def test_lazy_draws_refuse_a_model_that_has_changed():
    settings = {"sd": 1.0}

    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.param("mean", torch.tensor(0.0)), settings["sd"]), obs=x)

    data = fit(model, two_groups()).to_arviz()
    settings["sd"] = 2.0
    with pytest.raises(RuntimeError, match="has changed since"):
        data.posterior_predictive["x"].load()


def test_rescaling_the_posterior_leaves_lazy_draws_alone():
    data = fit(one_normal, two_groups(400)).to_arviz()
    data.posterior["mean"].values[:] += 100
    assert float(data.posterior_predictive["y"].mean()) == pytest.approx(two_groups(400).mean(), abs=0.05)
