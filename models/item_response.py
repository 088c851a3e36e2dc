"""The two-parameter logistic model of item response, for answers (people, items) of 0 and 1, with NaN for none."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import one_hot


def model(answers: Tensor) -> None:
    """The log-odds of a 1 are `discrimination` · ability + `easiness`. EM integrates the ability by quadrature."""
    items = answers.shape[1]
    discrimination = pyro.param("discrimination", torch.ones(items), constraint=constraints.positive)
    easiness = pyro.param("easiness", torch.zeros(items))
    with pyro.plate("people", len(answers)):
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
        logits = discrimination * ability[..., None] + easiness
        pyro.sample("answers", dist.Bernoulli(logits=logits).to_event(1), obs=answers)


def guide(answers: Tensor) -> None:
    """A Normal that follows a weighted score, which is all that the true posterior depends on if nothing is missing."""
    points = pyro.param("guide_points", lambda: torch.tensor([-1.0, 1.0]).repeat(answers.shape[1]) / answers.shape[1])
    curves = pyro.param("guide_curves", torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 0.0], [0.0, 0.0]]))
    score = one_hot(answers, 2) @ points
    loc, log_scale = (
        torch.stack([torch.ones_like(score), score, score.tanh() ** 2, score.tanh()], -1) @ curves
    ).unbind(-1)
    with pyro.plate("people", len(answers)):
        pyro.sample("ability", dist.Normal(loc, log_scale.exp()))
