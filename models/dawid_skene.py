"""Dawid and Skene's model of raters, for ratings of shape (items, raters) coded from 0, with NaN for none."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ._parts import classify, one_hot


def model(ratings: Tensor, categories: int = 2) -> None:
    """`confusion[rater, truth]` is the distribution of that rater's answer. Raters start as mostly right."""
    raters = ratings.shape[1]
    prevalence = pyro.param("prevalence", torch.ones(categories) / categories, constraint=constraints.simplex)
    mostly_right = 0.4 / categories + 0.6 * torch.eye(categories)
    confusion = pyro.param("confusion", mostly_right.repeat(raters, 1, 1), constraint=constraints.simplex)
    with pyro.plate("items", len(ratings)):
        truth = pyro.sample("truth", dist.Categorical(prevalence))
        pyro.sample("ratings", dist.Categorical(confusion.transpose(0, 1)[truth]).to_event(1), obs=ratings)


def guide(ratings: Tensor, categories: int = 2) -> None:
    """Log-odds that are linear in the ratings' indicators, as the true posterior's are."""
    with pyro.plate("items", len(ratings)):
        classify("truth", one_hot(ratings, categories), categories)
