"""A chain of continuous latents under the VAE, against dense Gaussian algebra and a filter on a grid."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from chain_zoo import noise
from oracle import positive, real, sample_sites
from pyro import poutine
from torch.distributions import constraints
from variational.zoo import vae

import pyro_em
from pyro_em.variational.chains.banded import Pattern

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]


def chain(emission=None, move=None, first=None, loop=pyro.markov):
    def model(y):
        belief = first or dist.Normal(0.0, 2.0)
        for t in loop(range(len(y))):
            z = pyro.sample(f"z_{t}", belief)
            pyro.sample(f"y_{t}", emission(z) if emission else dist.Normal(z, positive("sd", 1.0)), obs=y[t])
            belief = move(z) if move else dist.Normal(real("keep", 0.5) * z, positive("drift", 1.0))

    return model


def motion(y):
    turn, mixing = real("turn", [[0.9, 0.3], [-0.2, 0.8]]), real("mixing", [[1.0, 0.0, 0.5], [0.2, 1.0, -1.0]])
    cov = pyro.param("cov", torch.tensor([[1.0, 0.4], [0.4, 0.5]]), constraint=constraints.positive_definite)
    z = torch.zeros(2)
    for t in range(len(y)):
        z = pyro.sample(f"z_{t}", dist.MultivariateNormal(turn @ z, cov))
        pyro.sample(f"y_{t}", dist.Normal(z @ mixing, positive("sd", [0.5, 1.0, 2.0])).to_event(1), obs=y[t])


def trend(y):
    level, slope = torch.tensor(0.0), torch.tensor(0.0)
    for t in pyro.markov(range(len(y))):
        slope = pyro.sample(f"slope_{t}", dist.Normal(slope, positive("bend", 0.2)))
        level = pyro.sample(f"level_{t}", dist.Normal(level + slope, positive("drift", 0.5)))
        pyro.sample(f"y_{t}", dist.Normal(level, 0.7), obs=y[t])


def second_order(y):
    z = [torch.tensor(0.0)] * 2
    for t in pyro.markov(range(len(y)), history=2):
        z.append(pyro.sample(f"z_{t}", dist.Normal(real("a", 0.6) * z[-1] + real("b", 0.2) * z[-2], 1.0)))
    for t in range(len(y)):
        pyro.sample(f"y_{t}", dist.Normal(z[t + 2] + 0.1 * t, positive("sd", 0.5)), obs=y[t])


def panel(y, x, lengths):
    with pyro.plate("series", len(y)):
        own, z = pyro.sample("own", dist.Normal(0.0, positive("between", 1.0))), torch.zeros(len(y))
        for t in pyro.markov(range(y.shape[1])):
            with poutine.mask(mask=t < lengths):
                z = pyro.sample(f"z_{t}", dist.Normal(0.7 * z + real("push", 0.4) * x[:, t], 1.0))
                pyro.sample(f"y_{t}", dist.Normal(own + z * x[:, t], positive("sd", 0.5)), obs=y[:, t])


def one_after_another(y, lengths):
    for i in pyro.plate("series", len(y)):
        z = torch.tensor(0.0)
        for t in pyro.markov(range(int(lengths[i]))):
            z = pyro.sample(f"z_{i}_{t}", dist.Normal(z, positive("drift", 0.5)))
            pyro.sample(f"y_{i}_{t}", dist.Normal(z, 1.0), obs=y[i, t])


GAPPY = noise(7, 3).masked_fill(noise(7, 3, seed=1) > 0.5, math.nan)
LENGTHS = torch.tensor([7, 2, 5])
LINEAR = {
    "markov": (chain(), noise(7)),
    "plain loop": (chain(loop=iter), noise(7)),
    "missing steps": (chain(), GAPPY[:, 0]),
    "vectors with missing sensors": (motion, GAPPY),
    "two latents a step": (trend, noise(7)),
    "second order": (second_order, noise(7)),
    "ragged panel": (panel, noise(3, 7), noise(3, 7, seed=1), LENGTHS),
    "one after another": (one_after_another, noise(3, 7), LENGTHS),
}


def dense(fit, *args):
    """The log-likelihood, and each latent's mean and variance, from the Hessian of Pyro's own log joint."""
    sites = sample_sites(poutine.trace(fit.model).get_trace(*args))
    shapes = {name: site["value"].shape for name, site in sites.items() if not site["is_observed"]}

    def named(flat):
        parts = flat.split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def joint(flat):
        total = 0
        for name, site in sample_sites(
            poutine.trace(poutine.condition(fit.model, named(flat))).get_trace(*args)
        ).items():
            log_prob = site["fn"].log_prob(site["value"])
            total = total + (log_prob if name in shapes or site["mask"] is None else log_prob * site["mask"]).sum()
        return total

    zero = torch.zeros(sum(shape.numel() for shape in shapes.values()))
    covariance = -torch.autograd.functional.hessian(joint, zero).inverse()
    mean = covariance @ torch.autograd.functional.jacobian(joint, zero)
    return float(joint(mean) + (2 * math.pi * covariance).logdet() / 2), named(mean), named(covariance.diag())


def on_a_grid(fit, y, grid):
    """The log-likelihood of a chain with one number a step."""
    points = {f"z_{t}": grid[:, None] if t % 2 else grid for t in range(len(y))}
    sites = poutine.trace(poutine.condition(fit.model, points)).get_trace(y).nodes
    message = torch.zeros(1)
    for t in range(len(y)):
        own = sum(sites[f"{name}_{t}"]["fn"].log_prob(sites[f"{name}_{t}"]["value"]) for name in "zy")
        own = torch.atleast_2d(own.T if t % 2 else own) + math.log(grid[1] - grid[0])
        message = (message[:, None] + own).logsumexp(0)
    return float(message.logsumexp(0))


def wandering(steps, keep=0.9, drift=0.5):
    path = [torch.randn(())]
    for _ in range(steps - 1):
        path.append(keep * path[-1] + drift * torch.randn(()))
    return torch.stack(path)


@pytest.mark.parametrize("name", LINEAR)
def test_q_holds_the_posterior_of_a_linear_gaussian_chain(name):
    model, *args = LINEAR[name]
    fit = vae(model, *args, starts=1, max_steps=0)
    for weight in fit._estimate.outcome.approximation.values.values():
        weight.zero_()
    total, means, variances = dense(fit, *args)
    posterior, predicted = fit.posterior(), fit.predict()
    torch.testing.assert_close({site: own.mean for site, own in posterior.items()}, means)
    torch.testing.assert_close({site: own.variance for site, own in posterior.items()}, variances)
    torch.testing.assert_close(predicted, means)
    assert -pyro.infer.Trace_ELBO().loss(fit.model, fit.guide, *args) == pytest.approx(total)
    with fit._estimate.on(()) as program, fit._estimate.outcome.approximation.on(program) as answers:
        assert answers.pair.evaluate(answers.values).bound().over(1.0).item() == pytest.approx(total)


def test_draws_have_the_gradient_of_a_dense_solution():
    columns = torch.tensor([[0, 0], [1, 0], [2, 1], [3, 1], [0, 0], [2, 3], [3, 3]])
    matrix, target, shocks = noise(7, 2).requires_grad_(), noise(7, seed=1).requires_grad_(), noise(7, 2, seed=2)
    full = torch.zeros(7, 4).scatter_add(1, columns, matrix)
    expected = torch.linalg.solve(full.T @ full, full.T @ (target[:, None] + shocks)).T
    q = dist.MultivariateNormal((full.pinverse() @ target).detach(), precision_matrix=(full.T @ full).detach())
    found = Pattern(columns, 4).solve(matrix, target, shocks)
    for ours, theirs in ((found.draws, expected), (found.log_q.sum(1), q.log_prob(expected))):
        torch.testing.assert_close(ours, theirs)
        slopes = (torch.autograd.grad(own.sin().sum(), (matrix, target), retain_graph=True) for own in (ours, theirs))
        torch.testing.assert_close(*slopes)


def test_svi_alone_finds_the_maximum_far_from_the_start(tmp_path):
    statsmodels = pytest.importorskip("statsmodels.api")
    y = 5000 + 300 * (wandering(60, 1.0) + torch.randn(60))
    model = chain(move=lambda z: dist.Normal(z, positive("drift", 1.0)), first=dist.Normal(0.0, 1e4), loop=iter)
    peer = statsmodels.tsa.UnobservedComponents(y.numpy(), "llevel", loglikelihood_burn=0)
    peer.initialize_known([0.0], [[1e8]])
    best = peer.fit(disp=False, method="nm", maxiter=1000).llf
    fit = vae(model, y, starts=1)
    bound = fit.bound()
    assert fit.converged and best - 0.2 < bound.elbo < best + 3 * bound.elbo_error + 1e-3
    assert bound.exact and bound.log_likelihood == pytest.approx(best, abs=0.1)

    fit.save(tmp_path / "fit.pt")
    loaded, other = pyro_em.load(tmp_path / "fit.pt", model), y[20:35].flip(0)
    torch.testing.assert_close(loaded.predict(other), fit.predict(other))
    _, means, variances = dense(fit, other)
    assert (fit.posterior(other)["z_6"].mean - means["z_6"]).abs() < 0.2 * variances["z_6"].sqrt()
    assert fit.reconstruct()["y_9"].item() == pytest.approx(fit.predict()["z_9"].item())
    assert fit.bound(guide=loaded.guide).elbo == pytest.approx(bound.elbo, abs=0.1)


OTHERS = {
    "counts": (
        chain(lambda z: dist.Poisson((real("base", 0.0) + z).exp())),
        lambda z: torch.poisson((1.5 + z).exp()),
        torch.linspace(-7, 7, 300),
    ),
    "volatility": (
        chain(lambda z: dist.Normal(0.0, (z / 2).exp())),
        lambda z: z.exp() * torch.randn(len(z)),
        torch.linspace(-9, 9, 300),
    ),
    "positive and curved": (
        chain(
            lambda z: dist.Normal(z.sqrt(), 0.2),
            lambda z: dist.Gamma(8.0, 8.0 / (0.8 * z + positive("inflow", 1.0))),
            dist.Gamma(4.0, 1.0),
        ),
        lambda z: (z / 4).exp() * 1.5 + 0.2 * torch.randn(len(z)),
        torch.linspace(0.02, 16, 400),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_encoder_learns_what_is_not_gaussian(name):
    model, observe, grid = OTHERS[name]
    y = observe(wandering(40))
    fit = vae(model, y, starts=1, max_steps=700)
    exact, bound = on_a_grid(fit, y, grid), fit.bound()
    assert 0 < exact - bound.elbo < 1.5
    assert bound.log_likelihood == pytest.approx(exact, abs=0.3)
    elbo = pyro.infer.Trace_ELBO(num_particles=500, vectorize_particles=True, max_plate_nesting=0)
    assert -elbo.loss(fit.model, fit.guide, y) == pytest.approx(bound.elbo, abs=0.3)


def test_the_loop_does_not_run_at_each_step():
    runs = []

    def model(y):
        runs.append(None)
        chain()(y)

    vae(model, noise(20), starts=1, max_steps=5, tol=0)
    few = len(runs)
    vae(model, noise(20), starts=1, max_steps=100, tol=0)
    assert len(runs) == 2 * few


def test_weights_count_series():
    model, y, lengths = LINEAR["one after another"]
    counts = torch.tensor([2, 0, 1])
    fit = vae(model, 3 * y, lengths, weights=counts, starts=1)
    repeated = vae(model, 3 * y.repeat_interleave(counts, 0), lengths.repeat_interleave(counts), starts=1)
    assert fit.history.elbo.iloc[-1] == pytest.approx(repeated.history.elbo.iloc[-1], abs=0.1)
    assert fit.params["drift"].item() == pytest.approx(repeated.params["drift"].item(), rel=0.05)
