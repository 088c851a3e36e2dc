"""A discrete chain under the VAE: summed out exactly, with the parameters climbed by SVI."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import HIDDEN, LOOPS, looped, normal, table
from oracle import brute_force, enumerated_loss, weights
from variational.zoo import em, vae

import pyro_em

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def series(steps=80):
    states = (torch.rand(steps) < 0.15).cumsum(0) % 2
    return 4.0 * states - 2 + torch.randn(steps)


def hidden(y):
    pyro.sample("y", dist.DiscreteHMM(weights().log(), table("moves", 2, 2).log(), normal(slice(None))), obs=y)


@pytest.mark.parametrize("case", [*LOOPS.values(), *HIDDEN.values()], ids=[*LOOPS, *HIDDEN])
def test_every_wording_climbs_from_pyros_own_likelihood(case):
    elbo = vae(*case, starts=1, max_steps=15, tol=0).history.elbo
    if any(case is other for other in HIDDEN.values()):
        assert elbo[0] == pytest.approx(-enumerated_loss(*case).item(), abs=1e-6)
    assert elbo.iloc[-1] > elbo[0] + 0.01


@pytest.mark.parametrize("model", [looped(), hidden], ids=["loop", "DiscreteHMM"])
def test_svi_alone_reaches_the_maximum(model, tmp_path):
    y = series()
    fit, exact = vae(model, y, starts=1), em(model, y)
    assert fit.converged and "exact posterior" in fit.status
    assert fit.history.elbo[0] < exact.log_likelihood - 10
    assert fit.history.elbo.iloc[-1] == pytest.approx(exact.log_likelihood, abs=0.05)
    name = "y" if model is hidden else "state_7"
    fit.save(tmp_path / "fit.pt")
    loaded = pyro_em.load(tmp_path / "fit.pt", model)
    torch.testing.assert_close(loaded.posterior()[name].probs, exact.posterior()[name].probs, atol=0.02, rtol=0)
    assert torch.equal(loaded.predict()[name], exact.predict()[name])
    assert fit.guide(y)[name].shape == exact.predict()[name].shape


def test_the_bound_is_the_likelihood():
    model, y = LOOPS["second order"]
    fit = vae(model, y, starts=1, max_steps=20, tol=0)
    bound = fit.bound()
    assert bound.exact and bound.elbo == pytest.approx(brute_force(model, y, params=fit.params)[0])
    assert -pyro.infer.Trace_ELBO().loss(fit.model, fit.guide, y) == pytest.approx(bound.elbo)


def test_the_loop_does_not_run_at_each_step():
    runs, y = [], series(30)

    def model(y):
        runs.append(None)
        looped()(y)

    vae(model, y, starts=1, max_steps=5, tol=0)
    few = len(runs)
    vae(model, y, starts=1, max_steps=100, tol=0)
    assert len(runs) == 2 * few


def test_a_forbidden_move_stays_forbidden():
    model, y = LOOPS["forbidden move"][0], series(40)
    fit = vae(model, y, starts=1)
    assert fit.params["moves"][1].tolist() == [0, 1]
    assert fit.log_likelihood == pytest.approx(em(model, y, starts=1, init=fit).log_likelihood, abs=0.01)


def test_a_state_that_collapses_is_reported():
    y = (torch.randn(40) - 3).index_fill(0, torch.arange(0, 40, 2), 1.0)
    with pytest.warns(pyro_em.FitWarning, match="degenerate"):
        assert "degenerate" in vae(hidden, y, starts=1, max_steps=600).status


def test_weights_priors_and_held_out_series():
    def model(y):
        loc = pyro.sample("loc", dist.Normal(torch.tensor([0.0, 2.0]), 0.3).to_event(1))
        with pyro.plate("series", len(y)):
            pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), table("moves", 2, 2).log(), dist.Normal(loc, 1.0)), obs=y)

    y, counts, seen = series(120).view(4, 30), torch.tensor([3, 0, 1, 2]), []
    fit, exact = vae(model, y, weights=counts, starts=1), em(model, y.repeat_interleave(counts, 0))
    assert fit.history.objective.iloc[-1] == pytest.approx(exact.history.objective.iloc[-1], abs=0.02)
    fit = vae(model, y[:2], held_out=y[2:], starts=1, callback=lambda step: seen.append(step.held_out))
    assert max(seen) == pytest.approx(fit.score(y[2:]) + fit._estimate.plan.log_prior(fit.params), abs=0.02)
