"""log p(x) = ELBO + KL, and EM's chain of inequalities, checked with Pyro's own ELBO."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import brute_force, enumerated_loss, mixture, positive, real, two_clusters, weights
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from torch.distributions import constraints

import pyro_em
from pyro_em import ExactEM

pytestmark = pytest.mark.usefixtures("float64")

normals = mixture(lambda z: dist.Normal(real("locs", [-1.0, 0.5])[z], positive("sds", [1.0, 2.0])[z]))


def two_latents(x):
    with pyro.plate("rows", len(x)):
        a = pyro.sample("a", dist.Bernoulli(logits=real("logit", 0.3)))
        table = pyro.param("table", torch.tensor([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]), constraints.simplex)
        b = pyro.sample("b", dist.OneHotCategorical(table[a.long()]))
        pyro.sample("x", dist.Normal(b @ real("locs", [-1.0, 0.0, 1.0]) + a, 1.0), obs=x)


def global_and_local(x):
    regime = pyro.sample("regime", dist.Categorical(torch.tensor([0.3, 0.7])))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("x", dist.Normal(real("locs", [-1.0, 0.5])[z], torch.tensor([1.0, 1.3])[regime]), obs=x)


def with_priors(x):
    share = pyro.sample("share", dist.Dirichlet(torch.full((2,), 2.0)))
    with pyro.plate("components", 2):
        locs = pyro.sample("locs", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(locs[pyro.sample("z", dist.Categorical(share))], 1.0), obs=x)


def masked_and_scaled(x):
    with pyro.plate("rows", len(x)), poutine.mask(mask=x > -2), poutine.scale(scale=2.5):
        z = pyro.sample("z", dist.Categorical(weights()))
        pyro.sample("x", dist.Normal(real("locs", [-1.0, 0.5])[z], 1.0), obs=x)


def partly_labelled(x):
    known = torch.arange(len(x)) % 3 == 0
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights()), obs=(x > 0).long(), obs_mask=known)
        pyro.sample("x", dist.Normal(real("locs", [-1.0, 0.5])[z], 1.0), obs=x)


def chain(x):
    moves = pyro.param("moves", torch.tensor([[0.7, 0.3], [0.4, 0.6]]), constraints.simplex)
    state = 0
    for t in pyro.markov(range(6)):
        state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
        pyro.sample(f"x_{t}", dist.Normal(real("locs", [-1.0, 0.5])[state], 1.0), obs=x[t])


MODELS = [normals, two_latents, global_and_local, with_priors, masked_and_scaled, partly_labelled, chain]


@pytest.mark.parametrize("model", MODELS)
def test_one_sample_of_the_elbo_under_the_exact_guide_is_the_objective(model):
    x, em = two_clusters(30), ExactEM(model)
    for _ in range(3):
        loss = em.evaluate_loss(x)
        assert Trace_ELBO().loss(model, em.guide, x) == pytest.approx(loss, abs=1e-9)
        assert em.step(x) == loss


@pytest.mark.parametrize("model", MODELS)
def test_a_fits_pair_works_in_pyros_tools_and_leaves_the_store_empty(model):
    x = two_clusters(30)
    fit = pyro_em.fit(model, x, seed=0)
    objective = fit.history.objective.iloc[-1]
    assert -Trace_ELBO().loss(fit.model, fit.guide, x) == pytest.approx(objective, abs=1e-8)
    parallel = Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
    if model is not with_priors:  # its `locs[z]` does not allow a dimension of particles
        assert -parallel.loss(fit.model, fit.guide, x.numpy()) == pytest.approx(objective, abs=1e-8)
    if model in (normals, two_latents):
        summed = pyro.infer.config_enumerate(fit.guide)
        assert -TraceEnum_ELBO(max_plate_nesting=1).loss(fit.model, summed, x) == pytest.approx(objective, abs=1e-8)
    assert not pyro.get_param_store()


@pytest.mark.parametrize("model", [normals, global_and_local])
def test_draws_from_the_guide_have_the_posteriors_frequencies(model):
    x, em = two_clusters(4), ExactEM(model)
    draws = Predictive(model, guide=em.guide, num_samples=4000, parallel=True, return_sites=["z"])(x)["z"]
    torch.testing.assert_close(draws.double().mean(0), brute_force(model, x)[1]["z"][:, 1], atol=0.03, rtol=0)


def test_the_guide_follows_a_subsampled_plate():
    def model(x):
        with pyro.plate("rows", len(x), subsample_size=5) as rows:
            z = pyro.sample("z", dist.Categorical(weights()))
            pyro.sample("x", dist.Normal(real("locs", [-1.0, 0.5])[z], 1.0), obs=x[rows])

    x, em = two_clusters(30), ExactEM(model)
    guide = poutine.trace(em.guide).get_trace(x)
    replayed = poutine.trace(poutine.replay(model, guide)).get_trace(x)
    locs, chosen = pyro.param("locs"), x[guide.nodes["rows"]["value"], None]
    expected = 6 * (dist.Normal(locs, 1.0).log_prob(chosen) + pyro.param("weights").log()).logsumexp(1).sum()
    torch.testing.assert_close(replayed.log_prob_sum() - guide.log_prob_sum(), expected)


def posterior_by_hand(x):
    store = pyro.get_param_store()
    return (dist.Normal(store["locs"], store["sds"]).log_prob(x[:, None]) + store["weights"].log()).softmax(1).detach()


def elbo_under(probs, x):
    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Categorical(probs), infer={"enumerate": "parallel"})

    return -TraceEnum_ELBO(max_plate_nesting=1).loss(normals, guide, x)


def test_any_other_guide_is_lower_by_its_kl():
    x, em = two_clusters(30), ExactEM(normals)
    log_likelihood = -em.evaluate_loss(x)
    for _ in range(5):
        probs = torch.randn(30, 2).softmax(1)
        kl = float((probs * (probs / posterior_by_hand(x)).log()).sum())
        assert kl > 1
        assert elbo_under(probs, x) == pytest.approx(log_likelihood - kl, abs=1e-9)


def test_each_step_passes_through_the_bound():
    x, em = two_clusters(100), ExactEM(normals)
    with pytest.warns(pyro_em.FitWarning, match="max_steps"):
        history = pyro_em.fit(normals, x, starts=1, accelerate=False, max_steps=8, tol=0).history
    for step in range(1, 9):
        old = -em.evaluate_loss(x)
        probs = em.e_step(x)["z"].probs
        torch.testing.assert_close(probs, posterior_by_hand(x))
        em.m_step()
        bound, new = elbo_under(probs, x), -float(enumerated_loss(normals, x).detach())
        assert new >= bound - 1e-10 and bound >= old - 1e-10
        assert (history.elbo[step], history.objective[step]) == pytest.approx((bound, new), abs=1e-9)


def test_a_pair_moves_between_em_and_svi():
    def guide(x):
        slope = pyro.param("slope", torch.tensor([-1.0, 1.0]))
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Categorical(logits=slope * x[:, None]), infer={"enumerate": "parallel"})

    x = two_clusters(100)
    svi, em = (
        SVI(normals, guide, pyro.optim.Adam({"lr": 0.1}), TraceEnum_ELBO(max_plate_nesting=1)),
        ExactEM(normals, guide),
    )
    for _ in range(2):
        svi.step(x)
        slope, leaf = pyro.param("slope").clone(), pyro.param("locs").unconstrained()
        assert em.step(x) > em.evaluate_loss(x) == pytest.approx(float(enumerated_loss(normals, x).detach()))
        assert torch.equal(pyro.param("slope"), slope) and pyro.param("locs").unconstrained() is leaf
