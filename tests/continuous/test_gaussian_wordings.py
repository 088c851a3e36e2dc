"""Every wording of a linear-Gaussian model gives the answers of one dense Gaussian."""

import pyro
import pytest
import torch
from gaussian_zoo import CLOSED, HIDDEN, MODELS, dense
from oracle import enumerated_loss

import pyro_em
from pyro_em.planning import make_plan
from pyro_em.program.loading import load_program

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def at_start(model, *args):
    return pyro_em.fit(model, *args, starts=1, max_steps=0)


@pytest.mark.parametrize("name", MODELS)
def test_likelihood_and_posterior(name):
    fit, (total, moments) = at_start(*MODELS[name]), dense(*MODELS[name])
    assert fit.log_likelihood == pytest.approx(total.item(), abs=1e-9)
    posterior, drawn = fit.posterior(), fit._estimate.plan.posterior(fit.params).draw(3000)
    for site, (mean, variance) in moments.items():
        torch.testing.assert_close(posterior[site].mean, mean)
        torch.testing.assert_close(posterior[site].variance, variance)
        assert ((drawn[site].mean(0) - mean).abs() < 0.1 * variance.sqrt()).all()
        assert ((drawn[site].var(0) / variance - 1).abs() < 0.2).all()
        if "k" not in posterior:
            torch.testing.assert_close(fit.predict()[site], mean)
    assert ("closed form" in (text := pyro_em.explain(*MODELS[name])) and "Newton" not in text) == (name in CLOSED)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("name", [*MODELS, *HIDDEN])
def test_statistics_give_the_likelihoods_gradient(name, general):
    model, *args = (MODELS | HIDDEN)[name]
    total = -enumerated_loss(model, *args) if name in HIDDEN else dense(model, *args)[0]
    store = pyro.get_param_store()
    leaves = [store._params[name] for name in store]
    plan = make_plan(load_program(model, args, {}), general=general)
    moved = {name: item.nudged(item.value, torch.Generator()) for name, item in plan.program.free.items()}
    with torch.no_grad():
        found, pair = plan.expect(plan.encode()), torch.cat([plan.encode(moved), plan.encode()])
        assert plan.expect(pair).log_likelihood[1].item() == pytest.approx(total.item(), abs=1e-9)
    assert found.log_likelihood.item() == pytest.approx(total.item(), abs=1e-9)
    ours = plan.expected({name: store[name][None] for name in store}, found.statistics)
    for a, b in zip(
        *(torch.autograd.grad(each, leaves, materialize_grads=True) for each in (ours, total)), strict=True
    ):
        torch.testing.assert_close(a, b)


@pytest.mark.parametrize("name", [*MODELS, *HIDDEN])
def test_steps_climb(name):
    history = pyro_em.fit(*(MODELS | HIDDEN)[name], starts=1, accelerate=False, max_steps=6, tol=0).history
    assert len(history) == 7
    assert (history.objective.diff()[1:] > -1e-9).all()
    assert (history.elbo[1:] <= history.objective[1:] + 1e-9).all()
    assert (history.elbo[1:] >= history.objective.shift()[1:] - 1e-9).all()


@pytest.mark.parametrize("name", MODELS)
def test_one_draw_of_the_guide_gives_the_likelihood(name):
    model, *args = MODELS[name]
    fit = at_start(model, *args)
    assert -pyro.infer.Trace_ELBO().loss(fit.model, fit.guide, *args) == pytest.approx(fit.log_likelihood, abs=1e-8)


def test_scaled_shocks_are_fitted_on_statistics_however_far_the_level_is():
    model, y = MODELS["summed shocks"]
    assert "weighted rows" not in pyro_em.explain(model, y)
    near, far = (
        pyro_em.fit(model, y + level, init={"start": level}, starts=1, accelerate=False, max_steps=3, tol=0)
        for level in (0.0, 1e7)
    )
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-4) and "collapse" not in far.status


def test_a_loop_that_sums_shocks_is_told_the_quick_wording():
    def walk(y, summed):
        level = 0.0
        for t in range(len(y)):
            drawn = pyro.sample(f"x_{t}", pyro.distributions.Normal(0.0 if summed else level, 1.0))
            level = level + drawn if summed else drawn
            pyro.sample(f"y_{t}", pyro.distributions.Normal(level, 1.0), obs=y[t])

    assert ["Slow" in pyro_em.explain(walk, torch.zeros(24), summed) for summed in (True, False)] == [True, False]


@pytest.mark.parametrize("name", ["factors", "analysers"])
def test_the_guide_takes_vectorised_particles(name):
    model, *args = MODELS[name]
    fit = at_start(model, *args)
    elbo = pyro.infer.Trace_ELBO(num_particles=5, vectorize_particles=True, max_plate_nesting=2)
    assert -elbo.loss(fit.model, fit.guide, *args) == pytest.approx(fit.log_likelihood, abs=1e-8)
    drawn = pyro.infer.Predictive(fit.guide, num_samples=3000, parallel=True)(*args)["z"]
    torch.testing.assert_close(drawn.mean(0), fit.posterior()["z"].mean, atol=0.1, rtol=0)


@pytest.mark.parametrize("name", HIDDEN)
def test_gaussian_hmm_filters_as_pyro_does(name):
    model, y = HIDDEN[name]
    fit = at_start(model, y)
    theirs, ours = pyro.poutine.trace(fit.model).get_trace(y).nodes["y"]["fn"].filter(y), fit.filtered()["y"]
    torch.testing.assert_close(ours.mean[..., -1, :], theirs.mean)
    torch.testing.assert_close(ours.covariance_matrix[..., -1, :, :], theirs.covariance_matrix)
    assert fit.guide(y)["y"].shape == fit.predict()["y"].shape == (*y.shape[:-1], 2)
