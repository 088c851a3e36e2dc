"""Hidden Markov models beside hmmlearn."""

import logging
import os

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from hmmlearn import hmm
from timing import header, line, medians, ms
from torch.distributions import constraints

import pyro_em


def simulated_states(series, steps, states, generator):
    jumps = generator.integers(states, size=(series, steps)) * (generator.random((series, steps)) < 0.1)
    return jumps.cumsum(1) % states


def workload(kind, series, steps, states, width, looped):
    """Our model and data, and hmmlearn's at the same start. `width` counts columns or symbols."""
    generator = np.random.default_rng(0)
    path = simulated_states(series, steps, states, generator)
    start, moves = np.full(states, 1 / states), 0.2 / states + 0.8 * np.eye(states)
    options = {"n_iter": 1, "init_params": "", "implementation": "scaling"}
    if kind == "Gaussian":
        means = 2 * generator.normal(size=(states, width))
        y = means[path] + generator.normal(size=(series, steps, width))
        peer = hmm.GaussianHMM(states, covars_prior=0, min_covar=0, **options)
        peer.means_, peer.covars_ = means + 0.3 * generator.normal(size=means.shape), np.ones(means.shape)
        first = torch.tensor(peer.means_)
    else:
        probs = generator.dirichlet(np.full(width, 0.3), states)
        y = (probs.cumsum(1)[path] < generator.random((series, steps, 1))).sum(2).clip(max=width - 1)
        peer = hmm.CategoricalHMM(states, n_features=width, **options)
        peer.emissionprob_ = 0.5 * probs + 0.5 / width
        first = torch.tensor(peer.emissionprob_)
    peer.startprob_, peer.transmat_ = start, moves

    def model(y):
        initial = pyro.param("start", torch.tensor(start), constraints.simplex)
        transition = pyro.param("moves", torch.tensor(moves), constraints.simplex)
        table = pyro.param("table", first, constraints.real if kind == "Gaussian" else constraints.simplex)
        sd = pyro.param("sd", torch.ones_like(first), constraints.positive) if kind == "Gaussian" else None

        def emission(state):
            return dist.Categorical(table[state]) if sd is None else dist.Normal(table[state], sd[state]).to_event(1)

        with pyro.plate("series", len(y)):
            if not looped:
                pyro.sample("y", dist.DiscreteHMM(initial.log(), transition.log(), emission(slice(None))), obs=y)
            for t in pyro.markov(range(y.shape[1] * looped)):
                state = pyro.sample(f"state_{t}", dist.Categorical(initial))
                pyro.sample(f"y_{t}", emission(state), obs=y[:, t])
                initial = transition[state]

    return model, torch.tensor(y), peer, (y.reshape(series * steps, -1), [steps] * series)


WORKLOADS = [
    ("Gaussian", 1, 500_000, 8, 4, False),
    ("Categorical", 2000, 200, 16, 100, False),
    ("Categorical", 2000, 200, 16, 100, True),
    ("Gaussian", 100_000, 5, 3, 2, True),
    ("Gaussian", 1, 20_000, 100, 3, False),
    ("Categorical", 1, 1000, 3, 5, False),
]


def steps():
    header("One EM step", "pyro_em", "hmmlearn", "Ratio")
    for shape in WORKLOADS:
        pyro.clear_param_store()
        model, y, peer, data = workload(*shape)
        em = pyro_em.ExactEM(model)
        np.testing.assert_allclose(-em.evaluate_loss(y), peer.score(*data), rtol=1e-10)
        found = medians(
            {"ours": lambda em=em, y=y: em.step(y), "peer": lambda p=peer, d=data: p.fit(*d)}, 3, {"ours": 3}
        )
        kind, series, length, states, width, looped = shape
        unit = "columns" if kind == "Gaussian" else "symbols"
        size = f"{series:,} series of {length:,}, {states} states, {width} {unit}"
        name = f"{kind}, {size}, {'`pyro.markov`' if looped else '`DiscreteHMM`'}"
        line(name, ms(found["ours"]), ms(found["peer"]), f"{found['peer'] / found['ours']:.1f}×")


def answers():
    model, y, peer, data = workload(*WORKLOADS[0])
    fit = pyro_em.fit(model, y, seed=0, progress=False)
    header("The first of those", "pyro_em", "hmmlearn", "Ratio")
    for name, theirs in (("score", peer.score), ("posterior", peer.predict_proba), ("predict", peer.predict)):
        found = medians({"ours": getattr(fit, name), "peer": lambda theirs=theirs: theirs(*data)}, 3)
        line(f"`{name}`", ms(found["ours"]), ms(found["peer"]), f"{found['peer'] / found['ours']:.1f}×")


def poisson_hmm(counts):
    probs = pyro.param("start", torch.ones(3) / 3, constraints.simplex)
    transition = pyro.param("transition", 0.1 + 0.7 * torch.eye(3), constraints.simplex)
    rates = pyro.param("rates", torch.tensor([10.0, 20.0, 30.0]), constraints.positive)
    for t in pyro.markov(range(len(counts))):
        state = pyro.sample(f"state_{t}", dist.Categorical(probs))
        pyro.sample(f"count_{t}", dist.Poisson(rates[state]), obs=counts[t])
        probs = transition[state]


def small_job(counts):
    def theirs():
        options = {"n_iter": 1000, "tol": 1e-4, "implementation": "scaling"}
        return max(
            hmm.PoissonHMM(3, random_state=seed, **options).fit(counts[:, None]).score(counts[:, None])
            for seed in range(10)
        )

    def ours():
        return pyro_em.fit(poisson_hmm, counts, seed=0, progress=False).log_likelihood

    assert abs(ours() - theirs()) < 0.01
    found = medians({"ours": ours, "peer": theirs})
    header("Whole job", "pyro_em", "hmmlearn, 10 starts", "Ratio")
    line(
        "Earthquakes, 3 states, `pyro.markov`",
        ms(found["ours"]),
        ms(found["peer"]),
        f"{found['peer'] / found['ours']:.1f}×",
    )


def main():
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    steps()
    print()
    answers()
    if path := os.environ.get("EARTHQUAKES_CSV"):  # a column "count", for 1900 to 2006
        print()
        small_job(np.genfromtxt(path, delimiter=",", names=True)["count"].astype(int))
