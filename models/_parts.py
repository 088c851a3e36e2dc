"""Pieces that several of the pairs share."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints


def class_weights(classes: int) -> Tensor:
    """The parameter "weights": each class's share, equal at first."""
    return pyro.param("weights", torch.ones(classes) / classes, constraint=constraints.simplex)


def average(x: Tensor) -> Tensor:
    """Each column's mean without its gaps. The data may be integers."""
    return (x * 1.0).nanmean(0)


def spread_rows(x: Tensor, count: int) -> Tensor:
    """Rows at evenly spaced ranks of the first column, as starting locations."""
    x = torch.where(x.isnan(), average(x), x)
    order = x.reshape(len(x), -1)[:, 0].argsort()
    return x[order[(2 * torch.arange(count) + 1) * len(x) // (2 * count)]]


def deviation(x: Tensor) -> Tensor:
    """Each column's deviation without its gaps, or 1 where it has none."""
    spread = (x - average(x)).square().nanmean(0).sqrt()
    return torch.where(spread > 0, spread, 1.0)


def one_hot(codes: Tensor, categories: int) -> Tensor:
    """A row's codes as indicators. A missing code sets none."""
    return (codes[..., None] == torch.arange(categories)).flatten(1).to(torch.get_default_dtype())


def classify(site: str, features: Tensor, classes: int, hidden: int = 0) -> Tensor:
    """Draw each row's class from a small network of its features. Call it inside the plate of the rows."""
    features = features.reshape(len(features), -1) * 1.0
    # Parameters, so that a minibatch or a new row is scaled as the training data was; detached, so that they stay put.
    centre = pyro.param("guide_centre", lambda: features.nanmean(0)).detach()
    unit = pyro.param("guide_unit", lambda: deviation(features)).detach()
    inputs = ((features - centre) / unit).nan_to_num()
    if hidden:
        weight = pyro.param("guide_hidden", lambda: torch.randn(inputs.shape[1], hidden) / inputs.shape[1] ** 0.5)
        bias = pyro.param("guide_hidden_bias", lambda: torch.randn(hidden))
        inputs = torch.cat([inputs, (inputs @ weight + bias).tanh()], 1)
    slopes = pyro.param("guide_slopes", lambda: torch.zeros(inputs.shape[1], classes))
    offsets = pyro.param("guide_offsets", lambda: torch.zeros(classes))
    return pyro.sample(site, dist.Categorical(logits=inputs @ slopes + offsets), infer={"enumerate": "parallel"})


def standardised(x: Tensor) -> Tensor:
    """Each row's entries, in the units of the training data."""
    x = x.reshape(len(x), -1)
    centre = pyro.param("guide_data_centre", lambda: average(x)).detach()
    return (x - centre) / pyro.param("guide_data_unit", lambda: deviation(x)).detach()


def triangles(name: str, *shape: int) -> Tensor:
    """A parameter of lower Cholesky factors, at first the identity. The last of `shape` is their size."""
    return pyro.param(name, lambda: torch.eye(shape[-1]).repeat(*shape[:-1], 1, 1), constraints.lower_cholesky)


def products(x: Tensor) -> Tensor:
    """Each row's standardised entries and their products: the posterior of a Gaussian mixture is linear in these."""
    x = standardised(x)
    left, right = torch.tril_indices(x.shape[1], x.shape[1])
    return torch.cat([x, x[:, left] * x[:, right]], 1)


def chain(emission: dist.Distribution) -> dist.DiscreteHMM:
    """A series from emissions with the states last. "start" is for the state one step before the first observation."""
    states = emission.batch_shape[-1]
    start = pyro.param("start", torch.ones(states) / states, constraint=constraints.simplex)
    moves = pyro.param("moves", 0.8 * torch.eye(states) + 0.2 / states, constraint=constraints.simplex)
    return dist.DiscreteHMM(start.log(), moves.log(), emission)
