"""State-space models beside dynamax, and factor analysis beside scikit-learn."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from sklearn.decomposition import FactorAnalysis
from timing import header, line, medians, ms
from torch.distributions import constraints

import pyro_em


def state_space_workload(steps, sensors, states):
    generator = np.random.default_rng(0)
    moves = 0.95 * np.linalg.qr(generator.normal(size=(states, states)))[0]
    loadings, path = generator.normal(size=(sensors, states)), generator.normal(size=(steps, states))
    for step in range(1, steps):
        path[step] += moves @ path[step - 1]
    y = path @ loadings.T + generator.normal(size=(steps, sensors))
    return y, moves + 0.02 * generator.normal(size=moves.shape), loadings + 0.2 * generator.normal(size=loadings.shape)


def state_space_model(first_moves, first_loadings, identified=False):
    sensors, states = first_loadings.shape

    def model(y):
        def normal(name, size):
            covariance = pyro.param(name, torch.eye(size).double(), constraints.positive_definite)
            return dist.MultivariateNormal(torch.zeros(size).double(), covariance)

        moves, loadings = (
            pyro.param("moves", torch.tensor(first_moves.T)),
            pyro.param("loadings", torch.tensor(first_loadings.T)),
        )
        start = dist.MultivariateNormal(torch.zeros(states).double(), torch.eye(states).double())
        pyro.sample(
            "y",
            dist.GaussianHMM(
                start, moves, start if identified else normal("shake", states), loadings, normal("errors", sensors)
            ),
            obs=y,
        )

    return model


def dynamax_step(y, moves, loadings):
    """One compiled step of EM, and the log-likelihood before it."""
    import jax
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    sensors, states = loadings.shape
    peer = LinearGaussianSSM(states, sensors, has_dynamics_bias=False, has_emissions_bias=False)
    params, properties = peer.initialize(
        initial_mean=np.zeros(states),
        initial_covariance=moves @ moves.T + np.eye(states),  # Pyro's chain starts one step earlier
        dynamics_weights=moves,
        dynamics_covariance=np.eye(states),
        emission_weights=loadings,
        emission_covariance=np.eye(sensors),
    )

    @jax.jit
    def step(params, y):
        statistics, likelihood = jax.vmap(lambda series: peer.e_step(params, series))(y[None])
        return peer.m_step(params, properties, statistics, None)[0], likelihood.sum()

    data = jax.numpy.asarray(y)
    return lambda: float(jax.block_until_ready(step(params, data))[1])


def state_space():
    header("One EM step", "pyro_em", "dynamax", "Ratio")
    for shape in [(20_000, 8, 4), (500, 3, 2), (5000, 30, 12)]:
        pyro.clear_param_store()
        y, *start = state_space_workload(*shape)
        em, data, peer = pyro_em.ExactEM(state_space_model(*start)), torch.tensor(y), dynamax_step(y, *start)
        np.testing.assert_allclose(-em.evaluate_loss(data), peer(), rtol=1e-4)  # dynamax works in float32
        found = medians({"ours": lambda em=em, data=data: em.step(data), "peer": peer}, 3, 3)
        name = "State space, {:,} × {}, {} states".format(*shape)
        line(name, ms(found["ours"]), ms(found["peer"]), f"{found['peer'] / found['ours']:.1f}×")


def factor_model(x, factors):
    mean = pyro.param("mean", torch.zeros(x.shape[1]))
    loadings = pyro.param("loadings", lambda: 0.3 * torch.randn(factors, x.shape[1]))
    noise = pyro.param("noise", torch.ones(x.shape[1]), constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(factors), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(mean + z @ loadings, noise).to_event(1), obs=x)


def factor_workload(rows, columns, factors):
    generator = np.random.default_rng(0)
    signal = generator.normal(size=(rows, factors)) @ generator.normal(size=(factors, columns))
    return 3 + signal + generator.normal(size=(rows, columns)) * generator.uniform(0.5, 2, columns)


def factor_analysis():
    header("Whole job", "pyro_em", "scikit-learn", "Ratio")
    for rows, columns, factors in [(100_000, 100, 10), (5000, 300, 5), (1000, 12, 3)]:
        x = factor_workload(rows, columns, factors)

        def ours(x=x, factors=factors):
            return pyro_em.fit(factor_model, x, factors, seed=0, progress=False)

        def theirs(x=x, factors=factors):
            return FactorAnalysis(factors).fit(x)

        assert ours().log_likelihood > theirs().score(x) * rows - 1e-3
        found = medians({"ours": ours, "peer": theirs}, 3)
        name = f"Factor analysis, {rows:,} × {columns}, {factors} factors"
        line(name, ms(found["ours"]), ms(found["peer"]), f"{found['peer'] / found['ours']:.1f}×")


def main():
    state_space()
    print()
    factor_analysis()
