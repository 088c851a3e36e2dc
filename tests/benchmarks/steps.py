"""One EM step through `ExactEM.step`, against each peer's own step from the same start.

Each peer is a function from a workload to a step, which returns the mean log-likelihood before its update. The peers'
checks of their input and their final E-steps are left out, and gmmx is compiled first.
"""

import warnings

import jax
import numpy as np
import pyro
import torch
from gmmx import EMFitter, GaussianMixtureModelJax
from pomegranate.distributions import Bernoulli, Normal
from pomegranate.gmm import GeneralMixtureModel
from sklearn.mixture import GaussianMixture
from stepmix.stepmix import StepMix
from timing import header, line, medians, ms
from workloads import simulate

import pyro_em

# Kind, rows, columns, states, target. Nothing was tuned for those without a target.
SHAPES = [
    ("diag", 1_000_000, 1, 2, 15),
    ("diag", 100_000, 64, 32, 5),
    ("full", 100_000, 16, 16, 7),
    ("full", 50_000, 64, 10, 3),
    ("classes", 100_000, 50, 8, 10),
    ("full", 300_000, 3, 5, None),
    ("diag", 20_000, 500, 7, None),
    ("diag", 50_000, 10, 200, None),
    ("classes", 10_000, 784, 10, None),
    ("full", 2_000, 5, 3, None),
]


def unit_spreads(work):
    states, columns = work.start.shape
    return np.ones((states, columns)) if work.kind == "diag" else np.tile(np.eye(columns), (states, 1, 1))


def ours(work):
    pyro.clear_param_store()
    em, x = pyro_em.ExactEM(work.model()), torch.from_numpy(work.x)
    return lambda: -em.step(x) / len(x)


def scikit_learn(work):
    states = len(work.start)
    peer = GaussianMixture(
        states, covariance_type=work.kind, reg_covar=0,
        weights_init=np.ones(states) / states, means_init=work.start, precisions_init=unit_spreads(work),
    )  # fmt: skip
    peer._initialize_parameters(work.x, np.random.RandomState(0))

    def step():
        log_likelihood, log_shares = peer._e_step(work.x)
        peer._m_step(work.x, log_shares)
        return log_likelihood

    return step


def gmmx(work):
    fitter, x = EMFitter(reg_covar=0), jax.numpy.asarray(work.x, "float32")
    shares = np.ones(len(work.start)) / len(work.start)
    state = [GaussianMixtureModelJax.from_squeezed(work.start, unit_spreads(work), shares, work.kind)]

    @jax.jit
    def update(x, mixture):
        log_likelihood, log_shares = fitter.e_step(x, mixture)
        return log_likelihood, fitter.m_step(x, mixture, log_shares)

    def step():
        log_likelihood, state[0] = jax.block_until_ready(update(x, state[0]))
        return float(log_likelihood)

    return step


def pomegranate(work):
    x, start = torch.tensor(work.x).float(), torch.tensor(work.start).float()
    if work.kind == "classes":
        parts = [Bernoulli(probs, check_data=False) for probs in start]
    else:
        spreads = torch.tensor(unit_spreads(work)).float()
        parts = [
            Normal(*pair, covariance_type=work.kind, check_data=False) for pair in zip(start, spreads, strict=True)
        ]
    peer = GeneralMixtureModel(parts, priors=torch.ones(len(parts)) / len(parts), check_data=False)

    def step():
        log_likelihood = peer.summarize(x)
        peer.from_summaries()
        return float(log_likelihood) / len(x)

    return step


def stepmix(work):
    peer = StepMix(len(work.start), measurement="binary", max_iter=1, progress_bar=0, random_state=0).fit(work.x[:500])
    peer.set_parameters(
        {
            "weights": np.ones(len(work.start)) / len(work.start),
            "measurement": {"pis": work.start.copy()},
            "measurement_in": work.x.shape[1],
        }
    )
    weights = np.ones(len(work.x))

    def step():
        log_likelihood, log_shares = peer._e_step(work.x, None, weights)
        peer._m_step(work.x, np.exp(log_shares), None, weights)
        return log_likelihood

    return step


def main():
    warnings.simplefilter("ignore")
    header("One EM step", "pyro_em", "Peers", "Ratio", "Target")
    for kind, rows, columns, states, target in SHAPES:
        work = simulate(kind, rows, columns, states)
        peers = {"StepMix": stepmix} if kind == "classes" else {"gmmx": gmmx, "scikit-learn": scikit_learn}
        sides = {name: make(work) for name, make in {"ours": ours, **peers, "pomegranate": pomegranate}.items()}
        third = {name: [step() for _ in range(3)][-1] for name, step in sides.items()}
        assert np.allclose(list(third.values()), third["ours"], rtol=1e-3), third
        times = medians(sides, calls=dict.fromkeys(sides, 2) | {"ours": 6})
        own = times.pop("ours")
        others = ", ".join(f"{name} {ms(time)}" for name, time in sorted(times.items(), key=lambda item: item[1]))
        name = f"{rows:,} × {columns}, {states} {kind}"
        line(name, ms(own), others, f"{min(times.values()) / own:.1f}×", f"{target}×" if target else "")
