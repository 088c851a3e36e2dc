"""Chains in many wordings. Each entry is a model and its arguments, small enough for brute force."""

import pyro
import pyro.distributions as dist
import torch
from oracle import positive, real, weights
from pyro import poutine
from pyro.ops.indexing import Vindex
from torch.distributions import constraints


def table(name, *shape):
    start = torch.rand(shape, generator=torch.Generator().manual_seed(len(name) + sum(shape))) + 0.3
    return pyro.param(name, start / start.sum(-1, keepdim=True), constraint=constraints.simplex)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def normal(state):
    return dist.Normal(real("loc", [-1.0, 1.0])[state], positive("sd", [0.8, 1.1])[state])


def looped(
    emission=lambda state, y, t: normal(state), moves=lambda state, t: table("moves", 2, 2)[state], loop=pyro.markov
):
    def model(y):
        state = None
        for t in loop(range(len(y))):
            state = pyro.sample(f"state_{t}", dist.Categorical(weights() if t == 0 else moves(state, t)))
            pyro.sample(f"y_{t}", emission(state, y, t), obs=y[t])

    return model


def from_a_fixed_state(y):
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(
            "abcdefgh"[t], dist.Categorical(table("moves", 2, 2)[state]), infer={"enumerate": "parallel"}
        )
        pyro.sample("ABCDEFGH"[t], normal(state), obs=y[t])


def first_state_outside(y):
    state = pyro.sample("first", dist.Categorical(weights()))
    for t, value in enumerate(y):
        state = pyro.sample(f"state_{t}", dist.Categorical(logits=real("logits", [[0.5, 0.0], [0.1, 0.7]])[state]))
        pyro.sample(f"y_{t}", normal(state), obs=value)


def emissions_afterwards(y):
    states = [pyro.sample("state_0", dist.Categorical(weights()))]
    for t in range(1, len(y)):
        states.append(pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[states[-1]])))
    for t, state in enumerate(states):
        pyro.sample(f"y_{t}", normal(state), obs=y[t])


def binary(y):
    on = torch.tensor(0.0)
    for t in pyro.markov(range(len(y))):
        on = pyro.sample(f"on_{t}", dist.Bernoulli(real("switch", [-0.4, 0.6]).sigmoid()[on.long()]))
        pyro.sample(f"y_{t}", dist.Normal(real("low", -1.0) + real("rise", 2.0) * on, positive("sd", 1.0)), obs=y[t])


def one_hot(y):
    probs = weights()
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.OneHotCategorical(probs))
        pyro.sample(f"y_{t}", dist.Normal(state @ real("loc", [-1.0, 1.0]), 1.0), obs=y[t])
        probs = state @ table("moves", 2, 2)


def second_order(y):
    before = pyro.sample("state_0", dist.Categorical(weights()))
    pyro.sample("y_0", normal(before), obs=y[0])
    state = pyro.sample("state_1", dist.Categorical(table("second", 2, 2)[before]))
    pyro.sample("y_1", normal(state), obs=y[1])
    for t in pyro.markov(range(2, len(y)), history=2):
        before, state = (
            state,
            pyro.sample(f"state_{t}", dist.Categorical(Vindex(table("moves", 2, 2, 2))[before, state])),
        )
        pyro.sample(f"y_{t}", normal(state), obs=y[t])


def switching_mean(y):
    before = pyro.sample("state_0", dist.Categorical(weights()))
    loc = real("loc", [-1.0, 1.0])
    for t in pyro.markov(range(1, len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[before]))
        pyro.sample(f"y_{t}", dist.Normal(loc[state] + real("phi", 0.3) * (y[t - 1] - loc[before]), 1.0), obs=y[t])
        before = state


def factorial(y):
    a = b = 0
    for t in pyro.markov(range(len(y))):
        a = pyro.sample(f"a_{t}", dist.Categorical(table("moves_a", 2, 2)[a]))
        b = pyro.sample(f"b_{t}", dist.Categorical(table("moves_of_b", 3, 3)[b]))
        pyro.sample(f"y_{t}", dist.Normal(real("u", [-1.0, 1.0])[a] + real("v", [0.0, 0.5, 1.2])[b], 1.0), obs=y[t])


def mixture_emission(y):
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[state]))
        part = pyro.sample(f"part_{t}", dist.Categorical(table("parts", 2, 2)[state]))
        pyro.sample(f"y_{t}", dist.Normal(real("loc", [[-2.0, -0.5], [0.4, 1.5]])[state, part], 0.9), obs=y[t])


def class_of_series(y):
    with pyro.plate("series", len(y)):
        kind, state = pyro.sample("kind", dist.Categorical(weights())), 0
        for t in pyro.markov(range(y.shape[1])):
            state = pyro.sample(f"state_{t}", dist.Categorical(Vindex(table("moves", 2, 2, 2))[kind, state]))
            pyro.sample(f"y_{t}", normal(state), obs=y[:, t])


def ragged(y, lengths):
    with pyro.plate("series", len(y)):
        probs = weights()
        for t in pyro.markov(range(y.shape[1])):
            with poutine.mask(mask=t < lengths):
                state = pyro.sample(f"state_{t}", dist.Categorical(probs))
                pyro.sample(f"y_{t}", normal(state), obs=y[:, t])
            probs = table("moves", 2, 2)[state]


def one_after_another(y, lengths):
    for i in pyro.plate("series", len(y)):
        probs = weights()
        for t in pyro.markov(range(int(lengths[i]))):
            state = pyro.sample(f"state_{i}_{t}", dist.Categorical(probs))
            pyro.sample(f"y_{i}_{t}", normal(state), obs=y[i, t])
            probs = table("moves", 2, 2)[state]


def chords(y):
    tones, state = pyro.plate("tones", y.shape[2], dim=-1), 0
    with pyro.plate("series", len(y), dim=-2) as batch:
        for t in pyro.markov(range(y.shape[1])):
            state = pyro.sample(f"state_{t}", dist.Categorical(table("moves", 2, 2)[state]))
            with tones:
                probs = real("notes", [[0.1, -0.5, 1.0], [0.4, 0.9, -1.0]]).sigmoid()
                pyro.sample(f"y_{t}", dist.Bernoulli(probs[state.squeeze(-1)]), obs=y[batch, t])


def covariates(y, x):
    with pyro.plate("series", len(y)):
        state = pyro.sample("state_0", dist.Categorical(weights()))
        for t in pyro.markov(range(1, y.shape[1])):
            logits = real("base", [[0.3, 0.0], [0.0, 0.4]])[state] + real("push", [0.0, 0.5]) * x[:, t, None]
            state = pyro.sample(f"state_{t}", dist.Categorical(logits=logits))
            loc = real("loc", [-1.0, 1.0])[state] + x[:, t - 1 : t + 1] @ real("slopes", [0.2, -0.1])
            pyro.sample(f"y_{t}", dist.Normal(loc, positive("sd", 1.0)), obs=y[:, t])


def vector(state, y, t):
    covs = pyro.param("covs", torch.tensor([[1.0, 0.3], [0.3, 2.0]]).repeat(2, 1, 1), constraints.positive_definite)
    return dist.MultivariateNormal(real("locs", [[-1.0, 0.0], [1.0, 0.5]])[state], covs[state])


def with_zeros(state, t):
    return pyro.param("moves", torch.tensor([[0.6, 0.4], [0.0, 1.0]]), constraints.simplex)[state]


Y, LENGTHS = noise(6), torch.tensor([3, 1, 2])
GAPPY = Y.index_fill(0, torch.tensor([0, 3, 5]), torch.nan)
SYMBOLS = torch.tensor([0, 2, 1, 1, 0, 2])

LOOPS = {
    "markov": (looped(), Y),
    "plain loop": (looped(loop=iter), Y),
    "one step": (looped(), Y[:1]),
    "two steps": (looped(), Y[:2]),
    "from a fixed state": (from_a_fixed_state, Y),
    "first state outside": (first_state_outside, Y),
    "emissions afterwards": (emissions_afterwards, Y),
    "binary": (binary, Y),
    "one-hot": (one_hot, Y),
    "second order": (second_order, Y),
    "switching mean": (switching_mean, Y),
    "factorial": (factorial, Y[:3]),
    "mixture emission": (mixture_emission, Y[:4]),
    "class of a series": (class_of_series, noise(2, 3)),
    "ragged": (ragged, noise(3, 3), LENGTHS),
    "one after another": (one_after_another, noise(3, 3), LENGTHS),
    "chords": (chords, (noise(2, 3, 3) > 0).double()),
    "covariates": (covariates, noise(2, 4), noise(2, 4, seed=1)),
    "vectors": (looped(vector), noise(6, 2)),
    "symbols": (looped(lambda state, y, t: dist.Categorical(table("symbols", 2, 3)[state])), SYMBOLS),
    "symbol after symbol": (looped(lambda s, y, t: dist.Categorical(table("symbols", 2, 3, 3)[s, y[t - 1]])), SYMBOLS),
    "student": (looped(lambda state, y, t: dist.StudentT(4.0, real("loc", [-1.0, 1.0])[state], 1.0)), Y),
    "autoregressive": (
        looped(
            lambda s, y, t: dist.Normal(
                real("a", [-1.0, 1.0])[s] + real("b", [0.1, 0.4])[s] * (y[t - 1] if t else 0), 1.0
            )
        ),
        Y,
    ),
    "trend": (looped(lambda s, y, t: dist.Normal(real("a", [-1.0, 1.0])[s] + real("b", 0.1) * t, 1.0)), Y),
    "hidden mixture": (
        looped(
            lambda state, y, t: dist.MixtureSameFamily(
                dist.Categorical(table("parts", 2, 2)[state]),
                dist.Normal(real("loc", [[-2.0, -0.5], [0.4, 1.5]])[state], 0.9),
            )
        ),
        Y[:4],
    ),
    "seasons": (looped(moves=lambda state, t: table("moves", 2, 2, 2)[t % 2, state]), Y),
    "a branch at one step": (looped(moves=lambda state, t: table("odd" if t == 3 else "moves", 2, 2)[state]), Y),
    "forbidden move": (looped(moves=with_zeros), Y),
}


def hidden(emission, duration=False):
    def model(y):
        with pyro.plate("series", len(y)):
            hmm = dist.DiscreteHMM(
                weights().log(), table("moves", 2, 2).log(), emission(y), duration=y.shape[1] if duration else None
            )
            pyro.sample("y", hmm, obs=y)

    return model


def class_of_hidden(y):
    with pyro.plate("series", len(y)):
        kind = pyro.sample("kind", dist.Categorical(table("kinds", 2)))
        moves = table("moves", 2, 2, 2)[kind].log()[..., None, :, :]
        pyro.sample("y", dist.DiscreteHMM(weights().log(), moves, normal(slice(None))), obs=y)


def hidden_one_after_another(y, lengths):
    hmm = dist.DiscreteHMM(weights().log(), table("moves", 2, 2).log(), normal(slice(None)))
    for i in pyro.plate("series", len(y)):
        pyro.sample(f"y_{i}", hmm, obs=y[i, : lengths[i]])


def hidden_covariates(y, x):
    moves = real("base", [[0.3, 0.0], [0.0, 0.4]]) + real("push", [0.0, 0.5]) * x[1:, None, None]
    loc = real("a", [-1.0, 1.0]) + real("b", [0.1, 0.4]) * y[:-1, None]
    pyro.sample("y", dist.DiscreteHMM(weights().log(), moves, dist.Normal(loc, positive("sd", 1.0))), obs=y[1:])


ALL = slice(None)
HIDDEN = {
    "normal": (hidden(lambda y: normal(ALL)), noise(3, 7)),
    "with a duration": (hidden(lambda y: normal(ALL), duration=True), noise(3, 7)),
    "one step": (hidden(lambda y: normal(ALL)), noise(3, 1)),
    "diagonal": (
        hidden(lambda y: dist.Normal(real("loc", [[-1.0, 0.0], [1.0, 0.5]]), 1.0).to_event(1)),
        noise(3, 7, 2),
    ),
    "vectors": (hidden(lambda y: vector(ALL, y, 0)), noise(3, 7, 2)),
    "symbols": (hidden(lambda y: dist.Categorical(table("symbols", 2, 3))), SYMBOLS.view(2, 3)),
    "student": (hidden(lambda y: dist.StudentT(4.0, real("loc", [-1.0, 1.0]), 1.0)), noise(3, 7)),
    "masked": (hidden(lambda y: normal(ALL).mask((torch.arange(3) < LENGTHS[:, None])[..., None])), noise(3, 3)),
    "mixture emission": (
        hidden(
            lambda y: dist.MixtureSameFamily(
                dist.Categorical(table("parts", 2, 2)), dist.Normal(real("loc", [[-2.0, -0.5], [0.4, 1.5]]), 0.9)
            )
        ),
        noise(3, 7),
    ),
    "class of a series": (class_of_hidden, noise(3, 7)),
    "one after another": (hidden_one_after_another, noise(3, 3), LENGTHS),
    "covariates": (hidden_covariates, noise(9), noise(9, seed=1)),
}
