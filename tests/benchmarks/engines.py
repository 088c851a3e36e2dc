"""Each engine through each call, as the data grows. An observation is a row, or one step of a series."""

import sys
import time
import warnings

import chains
import continuous
import pyro
import pyro.distributions as dist
import torch
from timing import header, line, ms
from torch.distributions import constraints
from workloads import simulate

import pyro_em

SIZES = 100, 10_000, 1_000_000


def mixture(size):
    work = simulate("full", size, 3, 3)
    return work.model(), torch.from_numpy(work.x)


def with_gaps(size):
    model, x = mixture(size)
    return model, x.masked_fill(torch.rand(x.shape) < 0.1, torch.nan)


def hidden_markov(size):
    return chains.workload("Gaussian", 1, size, 3, 2, False)[:2]


def state_space(size):
    y, *start = continuous.state_space_workload(size, 4, 2)
    return continuous.state_space_model(*start, identified=True), torch.tensor(y)


def factors(size):
    return continuous.factor_model, torch.tensor(continuous.factor_workload(size, 10, 2)), 2


def intercepts(size):
    def model(group, y):
        mean, spread = pyro.param("mean", torch.tensor(0.0)), pyro.param("spread", torch.ones(()), constraints.positive)
        with pyro.plate("groups", size // 10):
            own = pyro.sample("own", dist.Normal(mean, spread))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(own[group], pyro.param("sd", torch.ones(()), constraints.positive)), obs=y)

    group = torch.randint(size // 10, (size,))
    return model, group, 3 + 2 * torch.randn(size // 10)[group] + torch.randn(size)


def ratings(size):
    raters = min(size // 20, 1000)

    def model(item, rater, rating):
        shares = pyro.param("shares", torch.ones(3) / 3, constraints.simplex)
        confusion = pyro.param("confusion", (0.1 + 0.7 * torch.eye(3)).repeat(raters, 1, 1), constraints.simplex)
        with pyro.plate("items", size // 5):
            truth = pyro.sample("truth", dist.Categorical(shares))
        with pyro.plate("ratings", len(rating)):
            pyro.sample("rating", dist.Categorical(confusion[rater, truth[item]]), obs=rating)

    item = torch.arange(size) // 5
    rating = torch.where(torch.rand(size) < 0.7, torch.randint(3, (size // 5,))[item], torch.randint(3, (size,)))
    return model, item, torch.randint(raters, (size,)), rating


def item_response(size):
    def model(correct):
        slopes, ease = pyro.param("slopes", torch.ones(8)), pyro.param("ease", torch.zeros(8))
        with pyro.plate("people", len(correct)):
            ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
            pyro.sample("correct", dist.Bernoulli(logits=ability[..., None] * slopes + ease).to_event(1), obs=correct)

    return model, dist.Bernoulli(logits=torch.randn(size, 1) + torch.linspace(-1, 1, 8)).sample()


WORKLOADS = {
    "3 full Gaussians, 3 columns": mixture,
    "The same, a tenth missing": with_gaps,
    "HMM, 3 states": hidden_markov,
    "State space, 4 sensors, 2 states": state_space,
    "2 factors, 10 columns": factors,
    "Random intercepts, long": intercepts,
    "Ratings, long": ratings,
    "Item response, 8 items": item_response,
}


def timed(call):
    """The quicker of two calls, or one if it takes over a second."""
    times = []
    while len(times) < 2 and sum(times) < 1:
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return result, min(times)


def measure(name, size):
    torch.manual_seed(0)
    pyro.clear_param_store()
    model, *args = WORKLOADS[name](size)
    em = pyro_em.ExactEM(model)
    em.step(*args)
    step = timed(lambda: em.step(*args))[1]
    fit, whole = timed(lambda: pyro_em.fit(model, *args, seed=0, progress=False))
    others = (ms(timed(getattr(fit, method))[1]) for method in ("score", "posterior", "predict"))
    line(name, f"{size:,}", ms(step), f"{ms(whole)} ({len(fit.history) - 1} steps)", *others)


def main(sizes=SIZES):
    warnings.simplefilter("ignore")
    header("Model", "Observations", "`ExactEM.step`", "`fit`", "`score`", "`posterior`", "`predict`")
    for name in WORKLOADS:
        for size in sizes:
            measure(name, size)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or SIZES)
