"""Every option of `fit`, with every engine: it works, or it is refused with a way out."""

import functools

import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import mixture, positive, real, two_clusters, weights
from torch.distributions import constraints

import pyro_em

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::pyro_em.FitWarning")]
X = two_clusters(40, 4, gap=3.0)
GROUP = torch.arange(160) // 4


def loc():
    return real("loc", [-1.0, 1.0])


def moves():
    return pyro.param("moves", torch.tensor([[0.8, 0.2], [0.3, 0.7]]), constraints.simplex)


def nested(x):
    with pyro.plate("rows", len(x), dim=-2):
        z = pyro.sample("z", dist.Categorical(weights()))
        with pyro.plate("items", 4, dim=-1):
            wide = pyro.sample("wide", dist.Bernoulli(0.1))
            pyro.sample("x", dist.Normal(loc()[z], positive("sd", 1.0) * (1 + wide)), obs=x)


def branching(z):
    sd = positive("sd", 1.0)
    return dist.Normal(loc()[z][..., None], sd if sd < 5 else sd.sqrt()).to_event(1)


def loop(x):
    with pyro.plate("rows", len(x)):
        probs = torch.tensor([0.5, 0.5])
        for t in pyro.markov(range(x.shape[1])):
            state = pyro.sample(f"z_{t}", dist.Categorical(probs))
            pyro.sample(f"x_{t}", dist.Normal(loc()[state], positive("sd", 1.0)), obs=x[:, t])
            probs = moves()[state]


def hidden(x):
    with pyro.plate("rows", len(x)):
        pyro.sample(
            "x", dist.DiscreteHMM(torch.zeros(2), moves().log(), dist.Normal(loc(), positive("sd", 1.0))), obs=x
        )


def factor(link):
    def model(x):
        with pyro.plate("rows", len(x)):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.sample(
                "x", dist.Normal(real("slope", 1.0) * link(u)[..., None], positive("sd", 1.0)).to_event(1), obs=x
            )

    return model


def level(x):
    with pyro.plate("rows", len(x)):
        belief = dist.Normal(0.0, 2.0)
        for t in pyro.markov(range(x.shape[1])):
            now = pyro.sample(f"u_{t}", belief)
            pyro.sample(f"x_{t}", dist.Normal(now, positive("sd", 1.0)), obs=x[:, t])
            belief = dist.Normal(now, 0.3)


def long_form(discrete):
    def model(group, x):
        with pyro.plate("groups", 40):
            own = pyro.sample(
                "z", dist.Categorical(weights()) if discrete else dist.Normal(0.0, positive("spread", 1.0))
            )
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(loc()[own[group]] if discrete else own[group], positive("sd", 1.0)), obs=x)

    return model


ENGINES = {
    "rows": (mixture(lambda z: dist.Normal(loc()[z][..., None], positive("sd", 1.0)).to_event(1)), X),
    "elimination": (nested, X),
    "reruns": (mixture(branching), X),
    "loop": (loop, X),
    "DiscreteHMM": (hidden, X),
    "Gaussian": (factor(lambda u: u), X),
    "Kalman": (level, X),
    "quadrature": (factor(lambda u: u + 0.3 * u.tanh()), X),
    "long classes": (long_form(True), GROUP, X.flatten()),
    "long effects": (long_form(False), GROUP, X.flatten()),
}
LONG = "long classes", "long effects"


def fit(engine, **options):
    return pyro_em.fit(*ENGINES[engine], **{"starts": 1, "seed": 0, "progress": False} | options)


@functools.cache
def best(engine):
    return fit(engine)


def is_best(found, engine, times=1):
    assert found.converged
    assert found.log_likelihood == pytest.approx(times * best(engine).log_likelihood, abs=2e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_options_of_the_search(engine):
    is_best(fit(engine, starts=3), engine)
    is_best(fit(engine, init=best(engine), accelerate=False, tol=1e-4), engine)
    short = fit(engine, max_steps=1, tol=0, guide=lambda *_: None, optim=pyro.optim.Adam({}))
    assert not short.converged and short.log_likelihood < best(engine).log_likelihood


@pytest.mark.parametrize("engine", ENGINES)
def test_options_that_change_the_answer(engine):
    held = fit(engine, init={"sd": 1.3}, fixed="sd")
    assert held.params["sd"] == 1.3 and held.num_params == best(engine).num_params - 1
    is_best(fit(engine, weights=[2] * 40), engine, times=2)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_checkpoint_resumes(engine, tmp_path):
    fit(engine, max_steps=2, checkpoint=tmp_path / "fit")
    is_best(fit(engine, checkpoint=tmp_path / "fit"), engine)


@pytest.mark.parametrize("engine", ENGINES)
def test_minibatches_and_batches(engine):
    model, *args = ENGINES[engine]
    batches = list(zip(*(column.chunk(2) for column in args), strict=True))
    is_best(fit(engine, batch_size=10), engine)
    if engine in LONG:
        with pytest.raises(pyro_em.IntractableError, match="Reshape"):
            pyro_em.fit(model, batches=batches)
    else:
        is_best(pyro_em.fit(model, batches=batches, starts=1), engine)


@pytest.mark.parametrize("inference", ["vae", "variational_em"])
@pytest.mark.parametrize("engine", ENGINES)
def test_the_other_methods(engine, inference):
    calls = []
    options = {"init": {"sd": 1.3}, "fixed": "sd", "kl_warmup": 2, "callback": lambda *_: calls.append(None)}
    found = fit(engine, inference=inference, max_steps=6, **options)
    assert calls and found.params["sd"] == 1.3 and "max_steps" in found.status
    exact = fit(engine, init=found, max_steps=0)
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-3)
