"""Latent classes, for answers of shape (people, items) coded from 0, with NaN where one is missing."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import class_weights, classify, one_hot


def model(answers: Tensor, classes: int = 2, categories: int = 2) -> None:
    """Within a class the items are independent."""
    weights = class_weights(classes)
    shape = classes, answers.shape[1], categories
    probs = pyro.param("probs", lambda: torch.randn(shape).softmax(-1), constraint=constraints.simplex)
    with pyro.plate("people", len(answers)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("answers", dist.Categorical(probs[z]).to_event(1), obs=answers)


def guide(answers: Tensor, classes: int = 2, categories: int = 2) -> None:
    """Log-odds that are linear in the answers' indicators, as the true posterior's are."""
    with pyro.plate("people", len(answers)):
        classify("z", one_hot(answers, categories), classes)
