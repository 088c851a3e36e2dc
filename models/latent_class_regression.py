"""Latent classes whose shares depend on covariates of shape (people, columns). An intercept is added."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import classify, one_hot


def model(answers: Tensor, covariates: Tensor, classes: int = 2, categories: int = 2) -> None:
    """The log-odds of each class against class 0 are linear in the covariates."""
    intercept = pyro.param("intercept", torch.zeros(classes - 1))
    coef = pyro.param("coef", torch.zeros(covariates.shape[1], classes - 1))
    shape = classes, answers.shape[1], categories
    probs = pyro.param("probs", lambda: torch.randn(shape).softmax(-1), constraint=constraints.simplex)
    logits = torch.nn.functional.pad(intercept + covariates @ coef, (1, 0))
    with pyro.plate("people", len(answers)):
        z = pyro.sample("z", dist.Categorical(logits=logits))
        pyro.sample("answers", dist.Categorical(probs[z]).to_event(1), obs=answers)


def guide(answers: Tensor, covariates: Tensor, classes: int = 2, categories: int = 2) -> None:
    """Log-odds that are linear in the answers' indicators and the covariates."""
    with pyro.plate("people", len(answers)):
        classify("z", torch.cat([one_hot(answers, categories), covariates], 1), classes)
