"""Many wordings of small models: each must get the plan it deserves, and the right answer whichever it gets."""

import pytest
import torch
from mixture_zoo import CLOSED, MODELS, RERUN, ROWS, STATISTICS, Experts, hidden_latent, scalars, subsampled, vectors
from oracle import brute_force

import pyro_em
from pyro_em.planning import make_plan
from pyro_em.program import Call, record

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def slowest(explanation):
    return next(kind for kind in (RERUN, ROWS, STATISTICS, CLOSED) if kind in explanation)


@pytest.mark.parametrize("name", MODELS)
def test_gets_the_plan_it_deserves(name):
    model, data, expected = MODELS[name]
    assert slowest(pyro_em.explain(model, data(20))) == expected


@pytest.mark.parametrize("name", MODELS)
def test_likelihood_after_steps_equals_brute_force(name):
    model, data, _ = MODELS[name]
    x = data(24)
    fit = pyro_em.fit(model, x, starts=1, max_steps=2, accelerate=False)
    expected, marginals, _ = brute_force(model, x[:3], params=fit.params)
    assert fit.score(x[:3]) == pytest.approx(expected, abs=1e-6)
    for site, marginal in marginals.items():
        if name != "binary features":
            probs = fit.posterior(x[:3])[site].probs
            torch.testing.assert_close(
                probs, marginal if probs.shape == marginal.shape else marginal[..., 1], atol=1e-6, rtol=0
            )
    history = fit.history
    assert history.objective.iloc[-1] == pytest.approx(fit.log_likelihood, abs=1e-8)
    assert (history.objective[1:] >= history.elbo[1:] - 1e-8).all()
    assert (history.elbo[1:].to_numpy() >= history.objective[:-1].to_numpy() - 1e-8).all()


@pytest.mark.parametrize("name", [name for name, (_, _, kind) in MODELS.items() if kind in (CLOSED, STATISTICS)])
def test_step_equals_the_general_paths(name):
    model, data, _ = MODELS[name]
    program = record(Call(model, (data(12 if name == "sequential plate" else 40),)))
    reached = []
    with torch.no_grad():
        for plan in (make_plan(program), make_plan(program, general=True)):
            theta = plan.encode()
            after = plan.maximise(theta, plan.expect(theta).statistics, thorough=True)[0]
            reached.append(float(plan.expect(after).objective))
    # The general path nears a bound only in the limit.
    assert reached[0] == pytest.approx(reached[1], abs=0.2 if name == "clamped" else 1e-4)


def test_a_hidden_class_is_reported_under_the_sites_name():
    x = scalars(50)
    hidden = pyro_em.fit(hidden_latent, x, starts=1)
    shown = pyro_em.fit(MODELS["indexed"][0], x, starts=1)
    torch.testing.assert_close(hidden.posterior()["x"].probs, shown.posterior()["z"].probs)


def test_a_subsampled_plate_is_taken_whole():
    x = scalars(50)
    assert pyro_em.fit(subsampled, x).log_likelihood == pytest.approx(pyro_em.fit(hidden_latent, x).log_likelihood)


def test_modules_are_trained_in_place_and_each_fit_keeps_its_values():
    model, x = Experts(), vectors(150)
    first = pyro_em.fit(model, x, seed=0)
    torch.testing.assert_close(model.sd.detach(), first.params["sd"])
    assert first.score(x[:4]) == pytest.approx(brute_force(model, x[:4])[0], abs=1e-8)
    before = first.score(x[:4])
    pyro_em.fit(model, 3 * x, seed=0)
    assert first.score(x[:4]) == before
    assert first.num_params == 2 + 4 + 2  # the gate has two spare directions
