"""Latents with the role of a parameter, against an optimiser that knows nothing of EM."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import mixture, positive, real, two_clusters
from pyro import poutine

import pyro_em

pytestmark = pytest.mark.usefixtures("float64")


def vector(name, prior, size=2):
    with pyro.plate(f"{name}_plate", size):
        return pyro.sample(name, prior)


def with_priors(arguments, family, share=2.0):
    def model(x):
        shares, tables = pyro.sample("shares", dist.Dirichlet(torch.full((2,), share))), arguments()
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(shares), infer={"enumerate": "parallel"})
            pyro.sample("x", family(*(table[z] for table in tables)), obs=x)

    return model


def locs():
    return vector("locs", dist.Normal(torch.tensor([-1.0, 1.0]), 0.5))


def regression(x):
    coef = pyro.sample("coef", dist.Normal(0.0, 0.3).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(coef[0] + coef[1] * x.sin(), positive("sd", 1.0)), obs=x)


def penalised(x):
    pyro.factor("penalty", -3 * real("locs", [-1.0, 1.0]).diff().square().sum())
    mixture(lambda z: dist.Normal(pyro.param("locs")[z], 1.0))(x)


x = two_clusters(80)
counts = (x + 2).clamp(0, 6).round()
CASES = {
    "inverse gamma": (
        with_priors(lambda: (locs(), vector("var", dist.InverseGamma(3.0, 2.0)).sqrt()), dist.Normal),
        x,
        True,
    ),
    "gamma precision": (
        with_priors(lambda: (locs(), vector("tau", dist.Gamma(3.0, 2.0)).rsqrt()), dist.Normal),
        x,
        True,
    ),
    "gamma rate": (with_priors(lambda: (vector("rates", dist.Gamma(3.0, 2.0)),), dist.Poisson), counts, True),
    "beta": (with_priors(lambda: (vector("p", dist.Beta(2.0, 5.0)),), lambda p: dist.Binomial(6, p)), counts, True),
    "dirichlet": (
        with_priors(lambda: (vector("p", dist.Dirichlet(torch.arange(2.0, 9))),), dist.Categorical),
        counts.long(),
        True,
    ),
    "ridge": (regression, x, True),
    "lognormal scale": (with_priors(lambda: (locs(), vector("sd", dist.LogNormal(0.0, 0.3))), dist.Normal), x, False),
    "penalty": (penalised, x, False),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fit_is_a_mode_of_pyros_own_log_posterior(name):
    model, data, conjugate = CASES[name]
    assert ("Newton" not in pyro_em.explain(model, data)) == conjugate
    fit = pyro_em.fit(model, data, seed=0, tol=1e-10)
    assert fit.converged and (fit.history.objective.diff()[1:] >= -1e-9).all()

    sites = poutine.trace(model).get_trace(data).nodes
    modes = {name: value for name, value in fit.params.items() if sites[name]["type"] == "sample"}
    for key in fit.params.keys() - modes.keys():
        pyro.get_param_store()[key] = fit.params[key]

    def guide(_):
        for key, value in modes.items():
            value = pyro.param(f"{key}_mode", value, constraint=sites[key]["fn"].support)
            sample = pyro.sample
            for frame in sites[key]["cond_indep_stack"]:
                sample = pyro.plate(frame.name, frame.size)(sample)
            sample(key, dist.Delta(value, event_dim=sites[key]["fn"].event_dim))

    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
    loss = elbo.differentiable_loss(pyro.infer.config_enumerate(model), guide, data)
    assert -loss.item() == pytest.approx(fit.history.objective.iloc[-1], abs=1e-8)
    assert fit.log_likelihood == pytest.approx(fit.history.log_likelihood.iloc[-1])
    leaves = [leaf for _, leaf in pyro.get_param_store().named_parameters()]
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(loss, leaves)) < 1e-3


def test_concentrations_below_one_act_as_pseudo_counts():
    def model(codes, flags):
        probs = pyro.sample("probs", dist.Dirichlet(torch.full((3,), 0.5)))
        chance = pyro.sample("chance", dist.Beta(0.1, 0.9))
        with pyro.plate("rows", len(codes)):
            pyro.sample("code", dist.Categorical(probs), obs=codes)
            pyro.sample("flag", dist.Bernoulli(chance), obs=flags)

    fit = pyro_em.fit(model, [0, 0, 0, 1], [0, 0, 0, 0])
    np.testing.assert_allclose(fit.params["probs"], np.array([3.5, 1.5, 0.5]) / 5.5)
    np.testing.assert_allclose(fit.params["chance"], 0.1 / 5)


@pytest.mark.parametrize("closed", [True, False])
def test_a_mixture_with_such_priors_is_finite_and_monotone(closed):
    def arguments():
        chances = pyro.sample("chances", dist.Beta(0.1, 0.9).expand([2, 6]).to_event(2))
        return (chances if closed else chances**1.0 * torch.tensor([1.0, 1, 1, 1, 1, 1 - 1e-12]),)

    votes = torch.bernoulli(torch.tensor([[0.0, 0.1, 0.1, 0.9, 0.9, 1], [0.0, 0.9, 0.9, 0.1, 0.1, 1]]).repeat(40, 1))
    fit = pyro_em.fit(with_priors(arguments, lambda p: dist.Bernoulli(p).to_event(1), 0.5), votes, seed=0)
    assert (
        fit.converged and np.isfinite(fit.history.objective).all() and (fit.history.objective.diff()[1:] >= -1e-9).all()
    )
    assert 0 < fit.params["chances"][:, 0].max() < 0.01 and fit.params["shares"].min() > 0.4


def test_exact_em_keeps_modes_in_the_store():
    model, data, _ = CASES["gamma rate"]
    first = pyro_em.ExactEM(model)
    losses = [first.step(data) for _ in range(5)]
    assert losses == sorted(losses, reverse=True) and set(pyro.get_param_store()) == {"shares", "rates"}
    assert pyro_em.ExactEM(model).evaluate_loss(data) == pytest.approx(first.evaluate_loss(data))


GROUP = torch.arange(80) % 4


def observe(x, loc):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(loc, positive("sd", 1.0)), obs=x)


def in_the_plate(x):
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(pyro.sample("u", dist.Normal(0.0, 1.0)), positive("sd", 1.0)), obs=x)


def in_a_chain(x):
    level = 0.0
    for t in range(4):
        level = pyro.sample(f"u{t}" if t else "u", dist.Normal(level, 1.0))
        pyro.sample(f"x{t}", dist.Normal(level, 1.0), obs=x[t])


def in_a_plain_loop(x):
    for t in range(12):
        shock = pyro.sample(f"u{t}" if t else "u", dist.Normal(0.0, 1.0))
        pyro.sample(f"x{t}", dist.Normal(shock, positive("sd", 1.0)), obs=x[t])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (in_the_plate, "shares the plate 'rows'"),
        (in_a_chain, "chain"),
        (in_a_plain_loop, "each turn of a loop"),
        (lambda x: observe(x, vector("u", dist.Normal(0.0, 1.0), 4)[GROUP]), "picked by a data column"),
        (lambda x: observe(x, vector("u", dist.Normal(0.0, positive("tau", 1.0))).sum()), "spread depends on 'tau'"),
        (
            lambda x: observe(x, (positive("tau", 1.0) * vector("u", dist.Normal(0.0, 1.0))).sum()),
            "multiplied by 'tau'",
        ),
        (
            lambda x: observe(x, positive("tau", 1.0) * (torch.eye(4)[GROUP] @ vector("u", dist.Normal(0.0, 1.0), 4))),
            "by 'tau'",
        ),
        (lambda x: observe(x, (vector("u", dist.Normal(0.0, 1.0)) / positive("tau", 1.0)).sum()), "by 'tau'"),
        (lambda x: observe(x, pyro.sample("u", dist.Normal(torch.zeros(80), 1.0).to_event(1))), "a value for each row"),
    ],
)
@pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")
def test_a_latent_that_must_be_integrated_is_never_maximised(model, reason):
    fit = pyro_em.fit(model, x, max_steps=2)
    assert "u" not in fit.params and fit.posterior()["u"].variance.min() > 0
    assert re.search(f"integrated out.*{reason}|Kalman", pyro_em.explain(model, x))


def test_roles_override_the_rule():
    def model(x):
        observe(x, vector("u", dist.Normal(0.0, 1e4), 4)[GROUP])

    fit = pyro_em.fit(model, x, roles={"u": "mode"})
    torch.testing.assert_close(fit.params["u"], x.view(-1, 4).mean(0), atol=1e-6, rtol=0)
    assert fit.score(x) == pytest.approx(fit.log_likelihood)
    assert "coef" in pyro_em.fit(regression, x, roles={"coef": "integrate"}).posterior()
    with pytest.raises(ValueError, match="'sd'"):
        pyro_em.fit(regression, x, roles={"sd": "mode"})


def test_a_table_as_long_as_the_data_is_still_a_parameter():
    model = with_priors(
        lambda: (pyro.sample("p", dist.Beta(2.0, 2.0).expand([2, 20]).to_event(2)),),
        lambda p: dist.Bernoulli(p).to_event(1),
    )
    for rows in (18, 20):
        assert pyro_em.fit(model, two_clusters(rows, 20) > 0, seed=0).params["p"].shape == (2, 20)


def test_a_conditioned_prior_is_not_a_row():
    held = poutine.condition(regression, {"coef": torch.tensor([0.5, 1.0])})
    fit = pyro_em.fit(held, x, weights=torch.ones(80))
    assert fit.log_likelihood == pytest.approx(dist.Normal(0.5 + x.sin(), fit.params["sd"]).log_prob(x).sum().item())


@pytest.mark.filterwarnings("ignore:std")  # the prior of a single new row
def test_the_guide_serves_predictive_when_the_response_is_left_out():
    def model(u, y=None):
        slope = pyro.sample("slope", dist.Normal(u.mean(), 10 * u.std()))
        with pyro.plate("rows", len(u)):
            pyro.sample("y", dist.Normal(slope * u, 0.1), obs=y)

    fit = pyro_em.fit(model, x, 3 * x)
    draws = pyro.infer.Predictive(fit.model, guide=fit.guide, num_samples=50)(x[:3])["y"]
    torch.testing.assert_close(draws.mean(0), 3 * x[:3], atol=0.06, rtol=0)
    assert fit.score([1.0], [3.0]) == pytest.approx(dist.Normal(0, 0.1).log_prob(torch.tensor(0.0)).item(), abs=1e-6)


def test_priors_made_outside_the_model_keep_the_closed_form():
    line = pyro.nn.PyroModule[torch.nn.Linear](1, 1)  # its priors validate their samples
    line.weight = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))
    line.bias = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([1]).to_event(1))
    assert pyro_em.explain(lambda x: observe(x, line(x.sin()[:, None])[:, 0]), x).count("closed form") == 3
