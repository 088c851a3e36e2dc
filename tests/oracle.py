"""Answers that owe nothing to pyro_em: every assignment of the latents, scored by Pyro."""

import itertools

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch.distributions import constraints


class Substitute(poutine.messenger.Messenger):
    def __init__(self, params):
        self.params = params

    def _pyro_param(self, msg):
        msg["value"] = self.params[msg["name"]]


def sample_sites(trace):
    return {
        name: site for name, site in trace.nodes.items() if site["type"] == "sample" and not site_is_subsample(site)
    }


def brute_force(model, *args, params=None):
    """The log joint summed over the discrete latents, their marginals (*shape, states), and the best assignment."""
    if params is not None:
        model = poutine.condition(Substitute(params)(model), data=params)
    sites = sample_sites(poutine.trace(model).get_trace(*args))
    latents = {name: site for name, site in sites.items() if not site["is_observed"]}
    supports, shapes = {}, {}
    for name, site in latents.items():
        fn = site["fn"].base_dist if isinstance(site["fn"], torch.distributions.Independent) else site["fn"]
        supports[name] = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
        shapes[name] = fn.batch_shape
    places = [range(len(supports[name])) for name in latents for _ in range(shapes[name].numel())]
    choices = torch.tensor(list(itertools.product(*places)), dtype=torch.long)
    pieces = choices.split([shape.numel() for shape in shapes.values()], 1) if latents else ()
    states = {name: piece.reshape(-1, *shapes[name]) for name, piece in zip(latents, pieces, strict=True)}

    joints = []
    for line in range(len(choices)):
        values = {name: supports[name][states[name][line]] for name in latents}
        total = torch.zeros((), dtype=torch.float64)
        for name, site in sample_sites(poutine.trace(poutine.condition(model, values)).get_trace(*args)).items():
            log_prob = site["fn"].log_prob(site["value"]) * site["scale"]
            # A masked latent keeps its prior, which sums to 1.
            masked = site["mask"] is not None and name not in latents
            total = total + (torch.where(torch.as_tensor(site["mask"]), log_prob, 0) if masked else log_prob).sum()
        joints.append(total.detach())
    joints = torch.stack(joints)
    marginals = {
        name: torch.tensordot(
            joints.softmax(0), torch.nn.functional.one_hot(states[name], len(supports[name])).double(), 1
        )
        for name in latents
    }
    best = {name: supports[name][states[name][joints.argmax()]] for name in latents}
    return float(joints.logsumexp(0)), marginals, best


def enumerated_loss(model, *args):
    """Minus the log-likelihood by Pyro's own enumeration, differentiable in the store's parameters."""
    elbo = pyro.infer.TraceEnum_ELBO(strict_enumeration_warning=False)
    return elbo.differentiable_loss(pyro.infer.config_enumerate(model), lambda *_: None, *args)


def weights(states=2, name="weights"):
    start = torch.arange(2.0, 2 + states)
    return pyro.param(name, start / start.sum(), constraint=constraints.simplex)


def positive(name, value):
    return pyro.param(name, torch.tensor(value), constraint=constraints.positive)


def real(name, value):
    return pyro.param(name, torch.tensor(value))


def mixture(component, states=2):
    """The model of one class for each row, with `component(z)` as the distribution of the row."""

    def model(x):
        share = weights(states)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", component(pyro.sample("z", dist.Categorical(share))), obs=x)

    return model


def two_clusters(rows=200, columns=None, gap=4.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (rows,) if columns is None else (rows, columns)
    second = (
        (torch.rand(rows, generator=generator, dtype=torch.float64) < 0.4).double().view(-1, *[1] * (len(shape) - 1))
    )
    return torch.randn(shape, generator=generator, dtype=torch.float64) * (1 - 0.3 * second) + gap * (second - 0.5)
