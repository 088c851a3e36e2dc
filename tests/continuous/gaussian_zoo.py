"""Linear-Gaussian models in many wordings, and their exact answers from Pyro's own log joint."""

import itertools
import math

import pyro
import pyro.distributions as dist
import torch
from oracle import positive, real, sample_sites, weights
from pyro import poutine
from torch.distributions import constraints


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def matrix(name, *shape):
    return pyro.param(name, 0.5 * noise(*shape, seed=len(name)))


def tril(name, size):
    return pyro.param(
        name, 0.3 * noise(size, size, seed=len(name)).tril(-1) + torch.eye(size), constraints.lower_cholesky
    )


def dense(model, *args):
    """The log-likelihood, and each continuous latent's posterior mean and variance. It is differentiable."""
    latents = {n: s for n, s in sample_sites(poutine.trace(model).get_trace(*args)).items() if not s["is_observed"]}
    shapes = {name: site["value"].shape for name, site in latents.items() if site["value"].is_floating_point()}
    classes = {name: site for name, site in latents.items() if name not in shapes}
    sizes = [shape.numel() for shape in shapes.values()]
    options = [
        [
            torch.tensor(states).view(site["value"].shape)
            for states in itertools.product(range(2), repeat=site["value"].numel())
        ]
        for site in classes.values()
    ]
    totals, means, squares = [], [], []
    for states in itertools.product(*options):

        def joint(u, states=states):
            values = {name: part.view(shapes[name]) for name, part in zip(shapes, u.split(sizes), strict=True)}
            sites = sample_sites(
                poutine.trace(poutine.condition(model, values | dict(zip(classes, states, strict=True)))).get_trace(
                    *args
                )
            )
            masks = {
                n: torch.as_tensor(True if s["mask"] is None or n in latents else s["mask"]) for n, s in sites.items()
            }
            return sum((site["fn"].log_prob(site["value"]) * masks[name]).sum() for name, site in sites.items())

        zero = torch.zeros(sum(sizes), requires_grad=True)
        (slope,) = torch.autograd.grad(height := joint(zero), zero, create_graph=True)
        precision = -torch.stack([torch.autograd.grad(entry, zero, create_graph=True)[0] for entry in slope])
        means.append(torch.linalg.solve(precision, slope))
        squares.append(precision.inverse().diagonal() + means[-1] ** 2)
        totals.append(height + 0.5 * (slope @ means[-1] - precision.logdet() + len(slope) * math.log(2 * math.pi)))
    shares = torch.stack(totals).softmax(0)
    mean = (shares @ torch.stack(means)).detach()
    variance = (shares @ torch.stack(squares)).detach() - mean**2
    parts = zip(shapes.items(), mean.split(sizes), variance.split(sizes), strict=True)
    return torch.stack(totals).logsumexp(0), {name: (a.view(shape), b.view(shape)) for (name, shape), a, b in parts}


def factors(location, observed=lambda loc: dist.Normal(loc, positive("sd", [1.0, 0.7, 1.3])).to_event(1), prior=None):
    def model(x):
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", prior() if prior else dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", observed(location(z)), obs=x)

    return model


def plain(z):
    return matrix("mean", 3) + z @ matrix("loadings", 2, 3)


LAYER = torch.nn.Linear(2, 3).double()


def item_plate(x, seen):
    with pyro.plate("rows", len(x), dim=-2):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("items", 3, dim=-1), poutine.mask(mask=seen):
            pyro.sample("x", dist.Normal(matrix("mean", 3) + z * matrix("loadings", 3), positive("sd", 1.0)), obs=x)


def two_latents(x):
    with pyro.plate("rows", len(x)):
        first = pyro.sample("first", dist.Normal(0.0, 1.0))
        second = pyro.sample("second", dist.Normal(real("path", 0.5) * first, positive("rest", 0.8)))
        pyro.sample("a", dist.Normal(first, positive("sd", 0.9)), obs=x[:, 0])
        pyro.sample("b", dist.Normal(real("mean", 0.2) + second, 0.7), obs=x[:, 1])
        pyro.sample("c", dist.LogNormal(real("slope", 0.4) * (first + second), 1.1), obs=x[:, 2].exp())


def analysers(x):
    with pyro.plate("rows", len(x)):
        k = pyro.sample("k", dist.Categorical(weights()))
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        loc = matrix("means", 2, 3)[k] + (matrix("loadings", 2, 3, 2)[k] @ z[..., None]).squeeze(-1)
        pyro.sample("x", dist.Normal(loc, positive("sd", [1.0, 0.7, 1.3])).to_event(1), obs=x)


def mixed(wording):
    def model(subject, day, y):
        fixed, root = real("fixed", [0.5, 0.1]), tril("tril", 2)
        if wording == "to_event":
            effects = pyro.sample("effects", dist.MultivariateNormal(fixed, scale_tril=root).expand([4]).to_event(1))
        elif wording == "diagonal":
            with pyro.plate("subjects", 4):
                effects = pyro.sample("effects", dist.MultivariateNormal(fixed, positive("v", [1.0, 0.5]).diag()))
        elif wording == "independent":
            effects = pyro.sample("effects", dist.Normal(fixed, positive("sds", [1.0, 0.5])).expand([4, 2]).to_event(2))
        else:
            with pyro.plate("subjects", 4):
                if wording == "centred":
                    effects = pyro.sample("effects", dist.MultivariateNormal(fixed, scale_tril=root))
                else:
                    effects = fixed + pyro.sample("effects", dist.Normal(torch.zeros(2), 1.0).to_event(1)) @ root.T
        with pyro.plate("trials", len(y)):
            pyro.sample(
                "y", dist.Normal(effects[subject, 0] + effects[subject][:, 1] * day, positive("sd", 0.8)), obs=y
            )

    return model


def growth_classes(subject, day, y):
    with pyro.plate("subjects", 4):
        k = pyro.sample("k", dist.Categorical(weights()))
        level = pyro.sample("level", dist.Normal(real("levels", [-1.0, 1.0])[k], positive("spread", 0.6)))
    with pyro.plate("trials", len(y)):
        pyro.sample("y", dist.Normal(level[subject] + real("slopes", [0.1, 0.5])[k[subject]] * day, 0.8), obs=y)


def effects(location, sizes=(4, 3)):
    def model(subject, day, y):
        with pyro.plate("first", sizes[0]):
            a = pyro.sample("a", dist.Normal(0.0, positive("sd_a", 0.9)))
        with pyro.plate("second", sizes[1]):
            b = pyro.sample("b", dist.Normal(0.0, positive("sd_b", 0.6)))
        with pyro.plate("trials", len(y)):
            fixed = torch.stack([torch.ones_like(day), day], 1) @ real("beta", [0.3, -0.2])
            pyro.sample("y", dist.Normal(fixed + location(a, b, subject), positive("sd", 0.8)), obs=y)

    return model


def nested_plates(x):
    with pyro.plate("schools", len(x), dim=-2):
        school = pyro.sample("school", dist.Normal(real("mean", 0.1), positive("sd_school", 1.0)))
        with pyro.plate("classes", 3, dim=-1):
            room = pyro.sample("room", dist.Normal(school, positive("sd_room", 0.7)))
            pyro.sample("x", dist.Normal(room, 0.5), obs=x)


def level(loop):
    def model(y):
        belief = dist.Normal(0.0, 30.0)
        for t in loop(range(len(y))):
            now = pyro.sample(f"level_{t}", belief)
            pyro.sample(f"y_{t}", dist.Normal(now, positive("noise", 0.8)), obs=y[t])
            belief = dist.Normal(now, positive("drift", 0.5))

    return model


def state_space(y, push):
    state = pyro.sample("state_0", dist.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)))
    for t in pyro.markov(range(len(y))):
        loc = matrix("moves", 2, 2) @ state + matrix("gain", 2) * push[t]
        state = pyro.sample(f"state_{t + 1}", dist.MultivariateNormal(loc, scale_tril=tril("shake", 2)))
        pyro.sample(
            f"y_{t}", dist.MultivariateNormal(matrix("sensors", 3, 2) @ state, scale_tril=tril("errors", 3)), obs=y[t]
        )


def panel(y, lengths):
    with pyro.plate("people", len(y)):
        own = pyro.sample("own", dist.Normal(real("mean", 0.2), positive("spread", 0.7)))
        before = now = torch.zeros(())
        for t in pyro.markov(range(y.shape[1]), history=2):
            loc = real("phi", [0.5, -0.2])[0] * now + real("phi", [0.5, -0.2])[1] * before
            before, now = now, pyro.sample(f"x_{t}", dist.Normal(loc, positive("shake", 0.6)))
            with poutine.mask(mask=t < lengths):
                pyro.sample(f"y_{t}", dist.Normal(own + now, positive("noise", 0.5)), obs=y[:, t])


def trend(y):
    now, slope = torch.zeros(()), torch.zeros(())
    for t in pyro.markov(range(len(y))):
        now = pyro.sample(f"level_{t}", dist.Normal(now + real("damping", 0.0).sigmoid() * slope, positive("a", 0.5)))
        slope = pyro.sample(f"slope_{t}", dist.Normal(slope, positive("b", 0.3)))
        pyro.sample(f"y_{t}", dist.Normal(now, positive("c", 0.8)), obs=y[t])


def summed_steps(y):
    steps = pyro.sample("steps", dist.Normal(torch.zeros(len(y)), positive("drift", 0.5)).to_event(1))
    pyro.sample("y", dist.Normal(steps.cumsum(0), positive("noise", 0.8)).to_event(1), obs=y)


def summed_shocks(y):
    shocks = pyro.sample("shocks", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
    level = real("start", 0.2) + (positive("drift", 0.5) * shocks).cumsum(0)
    pyro.sample("y", dist.Normal(level, positive("noise", 0.8)).to_event(1), obs=y)


def hidden(diagonal):
    def model(y):
        def spread(name, size):
            if diagonal:
                return dist.Normal(matrix(f"{name}_loc", size), positive(name, [0.8] * size)).to_event(1)
            return dist.MultivariateNormal(torch.zeros(size), scale_tril=tril(name, size))

        parts = (
            spread("start", 2),
            matrix("moves", 2, 2),
            spread("shake", 2),
            matrix("sensors", 2, 3),
            spread("errors", 3),
        )
        with pyro.plate_stack("series", y.shape[:-2]):
            pyro.sample("y", dist.GaussianHMM(*parts, duration=y.shape[-2]), obs=y)

    return model


X = noise(20, 3)
SUBJECT, ITEM = torch.tensor([0, 0, 0, 1, 3, 3, 1, 0, 3]), torch.tensor([0, 1, 2, 0, 1, 2, 2, 1, 0])
LONG = SUBJECT, noise(9, seed=1), noise(9, seed=2)
PATTERN = torch.tensor([[1.0, 1, 0], [0, 0, 1]])

CLOSED = {
    "factors": (factors(plain), X),
    "few rows": (factors(plain), X[:3]),
    "a layer": (factors(lambda z: pyro.module("layer", LAYER)(z)), X),
    "a sum of products": (factors(lambda z: (z[..., None, :] * matrix("loadings", 3, 2)).sum(-1)), X),
    "spherical": (factors(plain, lambda loc: dist.Normal(loc, real("log_sd", 0.1).exp()).to_event(1)), X),
    "a diagonal matrix": (
        factors(plain, lambda loc: dist.MultivariateNormal(loc, positive("v", [1.0, 2, 3]).diag())),
        X,
    ),
    "a full matrix": (factors(plain, lambda loc: dist.MultivariateNormal(loc, scale_tril=tril("errors", 3))), X),
    "confirmatory": (
        factors(
            lambda z: z @ (matrix("loadings", 2, 3) * PATTERN),
            prior=lambda: dist.MultivariateNormal(real("means", [0.1, 0.2]), scale_tril=tril("tril", 2)),
        ),
        X,
    ),
    "a plate of items": (item_plate, X, noise(20, 3, seed=5) > -0.5),
    "two latents": (two_latents, X[:6]),
    "analysers": (analysers, X[:3]),
    "centred effects": (mixed("centred"), *LONG),
    "effects by to_event": (mixed("to_event"), *LONG),
    "independent effects": (mixed("independent"), *LONG),
    "diagonal effects": (mixed("diagonal"), *LONG),
    "growth classes": (growth_classes, *LONG),
    "crossed": (effects(lambda a, b, subject: a[subject] + b[ITEM]), *LONG),
    "nested": (effects(lambda a, b, subject: a[subject] + b[torch.tensor([0, 0, 1, 2])][subject]), *LONG),
    "contests": (effects(lambda a, b, subject: a[subject] - a[ITEM] + b[ITEM]), *LONG),
    "nested plates": (nested_plates, X[:4]),
    "level": (level(pyro.markov), X[:8, 0]),
    "level in a plain loop": (level(iter), X[:8, 0]),
    "one level": (level(pyro.markov), X[:1, 0]),
    "state space": (state_space, X[:6], noise(6, seed=3)),
    "panel": (panel, noise(3, 7), torch.tensor([7, 2, 5])),
    "summed steps": (summed_steps, X[:8, 0]),
}
NUMERIC = {
    "summed shocks": (summed_shocks, X[:8, 0]),
    "non-centred effects": (mixed("non-centred"), *LONG),
    "positive loadings": (factors(lambda z: z @ matrix("loadings", 2, 3).exp()), X),
    "damped trend": (trend, X[:6, 0]),
}
MODELS = CLOSED | NUMERIC
HIDDEN = {
    "full": (hidden(False), X),
    "diagonal": (hidden(True), X),
    "several series": (hidden(False), noise(3, 5, 3)),
}
