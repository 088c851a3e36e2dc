"""Draw the series that one of Pyro's HMMs stands for, with its states laid open."""

from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from pyro.ops.gaussian import AffineNormal
from torch import Tensor

from ..errors import IntractableError
from .drawing import expanded, with_float_arguments
from .sites import Site
from .statements import append_dims


def hides_states(site: Site) -> bool:
    """Whether the site is one of Pyro's HMMs, with a whole series as its value."""
    return isinstance(site.distribution, dist.hmm.HiddenMarkovModel)


def draw_series(site: Site, held: Tensor | None, known: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """The states and the observations of one of Pyro's HMMs. The states are `held` at the steps that are `known`."""
    hmm = expanded(site)
    if not isinstance(hmm, dist.DiscreteHMM):
        if held is not None and known is not None:
            raise IntractableError(
                f"site {site.name!r} cannot be forecast, since its transitions read earlier observations. "
                "Write the chain as a `pyro.markov` loop."
            )
        return held, hmm.sample() if held is None else hmm._obs.left_condition(held).rsample()
    shape = (*hmm.batch_shape, hmm.duration, hmm.initial_logits.shape[-1])
    states = held if held is not None and known is None else _draw_states(hmm, shape, held, known)
    rank = hmm.observation_dist.event_dim
    values = with_float_arguments(hmm.observation_dist).expand(shape).sample()
    return states, values.take_along_dim(append_dims(states, 1 + rank), -1 - rank).squeeze(-1 - rank)


def _draw_states(hmm: Any, shape: tuple[int, ...], held: Tensor | None, known: Tensor | None) -> Tensor:
    bounds = hmm.transition_logits.softmax(-1).cumsum(-1).expand(*shape, -1)
    noise, moves = torch.rand(*shape[:-1], 1), torch.zeros(shape, dtype=torch.long)
    for bit in reversed(range((shape[-1] - 1).bit_length())):  # bisect for the next state, from each state
        further = (moves + 2**bit).clamp(max=shape[-1] - 1)
        moves = further.where(bounds.gather(-1, further[..., None] - 1)[..., 0] <= noise, moves)
    if held is not None and known is not None:
        moves = held[..., None].where(known[..., None], moves)
    first = dist.Categorical(logits=hmm.initial_logits.expand(*shape[:-2], -1)).sample()
    return dist.hmm._sequential_index(moves).take_along_dim(first[..., None, None], -1)[..., 0]


def given_states(site: Site, states: Tensor) -> Site:
    """A `GaussianHMM`'s site as independent observations, one for each of these states."""
    given = site.distribution._obs.left_condition(states)
    if isinstance(given, AffineNormal):
        emission, rank = dist.Normal(given.loc, given.scale, validate_args=False), 2
    else:
        loc = torch.linalg.solve(given.precision, given.info_vec[..., None])[..., 0]
        emission, rank = dist.MultivariateNormal(loc, precision_matrix=given.precision, validate_args=False), 1
    shape = (*site.shape, *site.value.shape[-2:][:rank])
    mask, scale = append_dims(site.mask, rank), append_dims(site.scale, rank)
    return replace(site, distribution=emission, shape=shape, event_rank=site.event_rank + rank, mask=mask, scale=scale)
