"""Every wording of a chain is rolled up, and gives the answers of brute force and of the unrolled model."""

import gc

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import GAPPY, HIDDEN, LOOPS, Y, looped, noise, normal, table
from oracle import brute_force, enumerated_loss, weights

import pyro_em
from pyro_em.planning import make_plan
from pyro_em.posteriors import Chain
from pyro_em.program.loading import load_program

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def at_start(model, *args):
    fit = pyro_em.fit(model, *args, starts=1, max_steps=0)
    assert all(isinstance(part.engine, Chain) for part in fit._estimate.plan.parts)
    return fit


def probs(distribution):
    found = distribution.probs
    return torch.stack([1 - found, found], -1) if isinstance(distribution, dist.Bernoulli) else found


@pytest.mark.parametrize("name", LOOPS)
def test_loops_equal_brute_force(name):
    fit = at_start(*LOOPS[name])
    total, marginals, best = brute_force(*LOOPS[name])
    assert fit.log_likelihood == pytest.approx(total, abs=1e-9)
    posterior, predicted = fit.posterior(), fit.predict()
    for site, expected in marginals.items():
        torch.testing.assert_close(probs(posterior[site]), expected, atol=1e-9, rtol=0)
        assert name == "hidden mixture" or torch.equal(predicted[site], best[site])


@pytest.mark.parametrize("name", HIDDEN)
def test_discrete_hmm_equals_pyros_density(name):
    assert at_start(*HIDDEN[name]).log_likelihood == pytest.approx(-enumerated_loss(*HIDDEN[name]).item(), abs=1e-9)


@pytest.mark.parametrize("case", [*LOOPS.values(), *HIDDEN.values()], ids=[*LOOPS, *HIDDEN])
def test_statistics_give_the_likelihoods_gradient(case):
    program = load_program(case[0], case[1:], {})
    gradients = []
    for plan in (make_plan(program), make_plan(program, general=True)):
        params = {name: item.value[None].clone().requires_grad_() for name, item in program.free.items()}
        with torch.no_grad():
            statistics = plan.expect(plan.encode()).statistics
        # Off the simplex two wordings of a density may differ, so only moves along it are compared.
        along = {
            name: value / value.sum(-1, keepdim=True) if "Simplex" in repr(program.free[name].constraint) else value
            for name, value in params.items()
        }
        found = torch.autograd.grad(plan.expected(along, statistics), list(params.values()), materialize_grads=True)
        found = [(own + own.mT) if name == "covs" else own for name, own in zip(params, found, strict=True)]
        gradients.append([own * value for own, value in zip(found, params.values(), strict=True)])
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=0)


@pytest.mark.parametrize("name", LOOPS)
def test_one_draw_of_the_guide_gives_the_likelihood(name):
    model, *args = LOOPS[name]
    fit = at_start(model, *args)
    elbo = -pyro.infer.Trace_ELBO().loss(fit.model, fit.guide, *args)
    assert elbo == pytest.approx(fit.log_likelihood, abs=1e-8)


@pytest.mark.parametrize("name", ["markov", "second order", "mixture emission", "class of a series", "factorial"])
def test_drawn_paths_follow_the_joint_posterior(name):
    fit = at_start(*LOOPS[name])
    drawn = fit._estimate.plan.posterior(fit.params).draw(20_000)
    unrolled = make_plan(fit._estimate.program, general=True).posterior(fit.params).draw(20_000)
    ours, theirs = (
        torch.cat([some[site].reshape(20_000, -1) for site in drawn], 1).double() for some in (drawn, unrolled)
    )
    torch.testing.assert_close(ours.T @ ours / 20_000, theirs.T @ theirs / 20_000, atol=0.06, rtol=0)


@pytest.mark.parametrize("name", ["markov", "second order", "mixture emission", "factorial", "autoregressive"])
def test_filtering_is_smoothing_of_the_past_alone(name):
    model, y = LOOPS[name]
    filtered = at_start(model, y).filtered()
    for steps in range(2, len(y) + 1):
        for site, expected in brute_force(model, y[:steps])[1].items():
            if site.endswith(f"_{steps - 1}"):
                torch.testing.assert_close(filtered[site].probs, expected)


def test_hidden_states_follow_pyros_convention():
    model, y = HIDDEN["normal"]
    fit = at_start(model, y)

    def written_out(y):
        state = pyro.sample("before", dist.Categorical(weights()))
        for t in range(len(y)):
            state = pyro.sample(str(t), dist.Categorical(table("moves", 2, 2)[state]))
            pyro.sample(f"y_{t}", normal(state), obs=y[t])

    _, marginals, _ = brute_force(written_out, y[1])
    torch.testing.assert_close(fit.posterior()["y"].probs[1], torch.stack([marginals[str(t)] for t in range(7)]))
    hmm = pyro.poutine.trace(fit.model).get_trace(y).nodes["y"]["fn"]
    torch.testing.assert_close(fit.filtered()["y"].probs[:, -1], hmm.filter(y).probs)
    assert fit.predict()["y"].shape == fit.guide(y)["y"].shape == y.shape
    paths = torch.stack([fit.guide(y)["y"] for _ in range(300)]).double()
    torch.testing.assert_close(paths.mean(0), fit.posterior()["y"].probs[..., 1], atol=0.12, rtol=0)


def test_missing_steps_are_summed_out():
    def masked(y):
        looped(lambda state, y, t: normal(state).mask(not GAPPY[t].isnan()))(y)

    total, marginals, _ = brute_force(masked, Y)
    fit = at_start(looped(), GAPPY)
    assert fit.log_likelihood == pytest.approx(total)
    torch.testing.assert_close(fit.posterior()["state_5"].probs, marginals["state_5"])

    model, y = HIDDEN["masked"]
    gappy = y.masked_fill(torch.arange(3) >= torch.tensor([[3], [1], [2]]), torch.nan)
    assert at_start(HIDDEN["normal"][0], gappy).log_likelihood == pytest.approx(at_start(model, y).log_likelihood)


@pytest.mark.parametrize("wording", ["nan", "none", "obs_mask"])
def test_partly_known_states(wording):
    labels = torch.tensor([torch.nan, 1, torch.nan, torch.nan, 0, torch.nan])

    def model(y, wording=wording):
        probs = weights()
        for t in pyro.markov(range(len(y))):
            known, label = ~labels[t].isnan(), labels[t].nan_to_num().long()
            given = {"nan": {"obs": labels[t]}, "none": {"obs": label if known else None}}
            state = pyro.sample(
                f"s{t}", dist.Categorical(probs), **given.get(wording, {"obs": label, "obs_mask": known})
            )
            pyro.sample(f"y_{t}", normal(state), obs=y[t])
            probs = table("moves", 2, 2)[state]

    fit = at_start(model, Y)
    total, marginals, _ = brute_force(model, Y, "none")
    assert fit.score(pointwise=True).tolist() == pytest.approx([total])
    torch.testing.assert_close(fit.posterior()["s2"].probs, marginals["s2"])
    assert fit.posterior()["s1"].probs.tolist() == [0, 1]


def test_the_loop_runs_once_for_many_steps():
    runs, shift, y = [], torch.zeros(()), noise(40)
    inner = looped(lambda state, y, t: dist.Normal(normal(state).loc + (shift if t > 30 else 0), 1.0))

    def model(y):
        runs.append(None)
        inner(y)

    em = pyro_em.ExactEM(model)
    em.step(y), em.step(y)
    before = len(runs)
    losses = [em.step(y) for _ in range(5)]
    assert len(runs) == before and losses == sorted(losses, reverse=True)
    for change in (lambda: y.numpy().__setitem__(35, 4.0), lambda: shift.add_(1)):
        change()
        assert em.evaluate_loss(y) == pytest.approx(enumerated_loss(model, y).item())
    shift = torch.tensor(-2.0)
    assert em.evaluate_loss(y) == pytest.approx(enumerated_loss(model, y).item())


def test_numpy_scalars_and_a_squeezed_state_are_rolled_up():
    month, gain = np.array([0, 1, 1, 0, 1, 0]), np.float32([1, 2, 1, 3, 2, 1])

    def emission(state, y, t):
        return dist.Normal(normal(state.squeeze(-1)).loc * gain[t] + table("season", 2)[month[t]], 1.0)

    model = looped(emission)
    assert at_start(model, Y).log_likelihood == pytest.approx(brute_force(model, Y)[0])


def test_a_change_of_a_numpy_scalar_or_of_an_attribute_is_seen():
    def model(y, column):
        looped(lambda state, y, t: dist.Normal(table("loc", 2, 2)[column][state], model.sd))(y)

    em = pyro_em.ExactEM(model)
    for column, model.sd in [(0, 1.0), (0, 1.0), (1, 1.0), (1, 3.0)]:
        assert em.evaluate_loss(Y, np.int64(column)) == pytest.approx(enumerated_loss(model, Y, column).item())


def odd_at_77(change):
    def model(counts):
        moves, rates, state = table("moves", 2, 2), pyro.param("rates", torch.tensor([2.0, 5.0])), 0
        for t in pyro.markov(range(len(counts))):
            state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
            own = rates * 1.0
            pyro.sample(f"count_{t}", dist.Poisson((change(own) if t == 77 else own)[state]), obs=counts[t])

    return model


def test_one_odd_step_of_a_long_loop_is_seen():
    def through_a_view(rates):
        rates[:].mul_(3)
        return rates

    counts = torch.arange(90) % 7
    fit = at_start(odd_at_77(lambda rates: 3 * rates), counts)
    forward = torch.eye(2)[0]
    for t, count in enumerate(counts):
        emission = dist.Poisson(fit.params["rates"] * (3 if t == 77 else 1))
        forward = forward @ fit.params["moves"] * emission.log_prob(count).exp()
    assert fit.log_likelihood == pytest.approx(forward.sum().log().item(), abs=1e-9)
    with pytest.raises(pyro_em.IntractableError):  # no graph shows the write, so it is for the check to find
        at_start(odd_at_77(through_a_view), counts)
    with pytest.raises(ValueError, match=r"'count_77'.*holds -1"):
        at_start(odd_at_77(lambda rates: rates), counts.index_fill(0, torch.tensor(77), -1))
    with pytest.raises(ValueError, match=r"'count_77'.*covariate"):
        at_start(odd_at_77(lambda rates: rates * torch.tensor(torch.nan)), counts)
    assert gc.isenabled()
