"""Models with seeded data, for fits that are made a part at a time. Most data is sorted, so that parts differ."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch.distributions import constraints

from pyro_em.scale import reference, sources, table

POSITIVE, SIMPLEX = constraints.positive, constraints.simplex
ROWS = 1500


def shrink(patch, sample=False):
    """Make small data count as large. With `sample`, it is also too large to be its own sample."""
    patch(sources, "HELD_BYTES", 2**13)
    patch(reference, "CHUNK_BYTES", 2**13)
    if sample:
        patch(table, "WHOLE_ROWS", 100)
        patch(table, "SAMPLE_ROWS", 100)


def largest_difference(first, second):
    return max(float((value - second[name]).abs().max()) for name, value in first.items())


def _class(count=2):
    return pyro.sample("z", dist.Categorical(pyro.param("share", torch.ones(count) / count, constraint=SIMPLEX)))


def mixture(x):
    loc = pyro.param("loc", torch.tensor([[-1.0, 0.0], [1.0, 0.5]]))
    cov = pyro.param("cov", torch.eye(2).repeat(2, 1, 1), constraint=constraints.positive_definite)
    with pyro.plate("rows", len(x)):
        z = _class()
        pyro.sample("x", dist.MultivariateNormal(loc[z], cov[z]), obs=x)


def priors(y):
    """Strong ones, of which that on the scale is not conjugate."""
    share = pyro.sample("share", dist.Dirichlet(torch.tensor([300.0, 100.0])))
    loc = pyro.sample("loc", dist.Normal(torch.tensor([-1.0, 1.0]), 0.05).to_event(1))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.05))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(loc[pyro.sample("z", dist.Categorical(share))], scale), obs=y)


def raters(rater, answer, y):
    """The number of raters comes from the data, and one of them is met in three rows."""
    count = int(rater.max()) + 1
    start = torch.tensor([[3.0, 2.0], [2.0, 3.0]]).expand(count, 2, 2)
    confusion = pyro.sample("confusion", dist.Dirichlet(start).to_event(2))
    loc = pyro.param("loc", torch.tensor([-1.0, 1.0]))
    with pyro.plate("rows", len(rater)):
        z = _class()
        pyro.sample("answer", dist.Categorical(confusion[rater, z]), obs=answer)
        pyro.sample("y", dist.Normal(loc[z], 1.0), obs=y)


def regression(x, y):
    """One covariate is 0 in all rows but a few."""
    slope = pyro.param("slope", torch.tensor([[-1.0, 0.0, 0.0], [1.0, 0.0, 0.0]]))
    sd = pyro.param("sd", torch.ones(2), constraint=POSITIVE)
    with pyro.plate("rows", len(y)):
        z = _class()
        pyro.sample("y", dist.Normal((slope[z] * x).sum(-1), sd[z]), obs=y)


def gammas(y):
    """Maximised numerically, from statistics."""
    shape = pyro.param("shape", torch.tensor([2.0, 9.0]), constraint=POSITIVE)
    rate = pyro.param("rate", torch.ones(2), constraint=POSITIVE)
    with pyro.plate("rows", len(y)):
        z = _class()
        pyro.sample("y", dist.Gamma(shape[z], rate[z]), obs=y)


def counts(x, y):
    """Maximised numerically, row by row, under a prior."""
    level = pyro.param("level", torch.tensor([0.0, 2.0]))
    slope = pyro.sample("slope", dist.Normal(0.0, 0.02))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((level[_class()] + slope * x).exp()), obs=y)


def known_errors(y, error):
    """A constant that differs by row makes a cell of every row."""
    loc = pyro.param("loc", torch.tensor([-1.0, 1.0]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(loc[_class()], error), obs=y)


def factors(x):
    """A Gaussian latent."""
    loading = pyro.param("loading", torch.full((x.shape[1],), 0.5))
    noise = pyro.param("noise", torch.ones(x.shape[1]), constraint=POSITIVE)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(z[:, None] * loading, noise).to_event(1), obs=x)


def abilities(answers):
    """A latent on a grid, which the fit outgrows."""
    ease = pyro.param("ease", torch.zeros(answers.shape[1]))
    spread = pyro.param("spread", torch.tensor(0.2), constraint=POSITIVE)
    with pyro.plate("rows", len(answers)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("answers", dist.Bernoulli(logits=spread * z[:, None] + ease).to_event(1), obs=answers)


def levels(series):
    """A Gaussian chain."""
    drift, noise = (pyro.param(name, torch.tensor(0.7), constraint=POSITIVE) for name in ("drift", "noise"))
    with pyro.plate("series", len(series)):
        level = 0.0
        for t in pyro.markov(range(series.shape[1])):
            level = pyro.sample(f"level_{t}", dist.Normal(level, drift))
            pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=series[:, t])


def _chain():
    first = pyro.param("first", torch.tensor([0.5, 0.5]), constraint=SIMPLEX)
    move = pyro.param("move", torch.tensor([[0.7, 0.3], [0.3, 0.7]]), constraint=SIMPLEX)
    return (
        first,
        move,
        pyro.param("loc", torch.tensor([-1.0, 1.0])),
        pyro.param("sd", torch.ones(2), constraint=POSITIVE),
    )


def hmm(series):
    first, move, loc, sd = _chain()
    with pyro.plate("series", len(series)):
        pyro.sample("y", dist.DiscreteHMM(first.log(), move.log(), dist.Normal(loc, sd)), obs=series)


def markov(series):
    first, move, loc, sd = _chain()
    with pyro.plate("series", len(series)):
        z = None
        for t in pyro.markov(range(series.shape[1])):
            z = pyro.sample(f"z_{t}", dist.Categorical(first if z is None else move[z]))
            pyro.sample(f"y_{t}", dist.Normal(loc[z], sd[z]), obs=series[:, t])


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = torch.nn.Sequential(torch.nn.Linear(1, 128), torch.nn.Tanh(), torch.nn.Linear(128, 8))

    def forward(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(1), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), 0.3).to_event(1), obs=x)


def data(model, rows=ROWS):
    rng = np.random.default_rng(0)
    z = np.sort(rng.random(rows) < 0.4).astype(int)
    y, x = rng.normal(3.0 * z - 1.5), rng.normal(size=rows)
    if model is mixture:
        return (np.stack([y, 0.5 * y + x], 1),)
    if model is Network:
        return (np.tanh(np.sort(x)[:, None] * np.linspace(-2, 2, 8)) + 0.3 * rng.normal(size=(rows, 8)),)
    if model is factors:
        return (np.sort(x)[:, None] * np.array([1.0, 0.8, 1.5, 0.4]) + rng.normal(size=(rows, 4)),)
    if model is abilities:
        return (3 * np.sort(x)[:, None] + np.linspace(-1, 1, 8) > rng.logistic(size=(rows, 8)),)
    if model is levels:
        return (rng.normal(rng.normal(size=(rows // 5, 6)).cumsum(1), 0.5),)
    if model is raters:
        rater = np.sort(rng.integers(3, size=rows))
        rater[[701, 702, 703]] = 3
        return rater, np.where(rng.random(rows) < 0.8, z, 1 - z), y
    if model is regression:
        rare = np.isin(np.arange(rows) % 1000, np.arange(1, 14)) * 1.0
        return np.stack([np.ones(rows), x, rare], 1), y + (2 * z - 1) * x + rare
    if model is gammas:
        return (rng.gamma(np.where(z, 20, 2)),)
    if model is counts:
        return x, rng.poisson(np.exp(2.5 * z + 0.3 * x))
    if model is known_errors:
        error = rng.uniform(0.5, 1.5, rows)
        return 3.0 * z - 1.5 + error * x, error
    if model in (hmm, markov):
        states = (z[: rows // 5, None] + (rng.random((rows // 5, 6)) < 0.2).cumsum(1)) % 2
        return (rng.normal(3.0 * states - 1.5),)
    return (y,)


def parts(arrays, count):
    return list(zip(*(np.array_split(array, count) for array in arrays), strict=True))
