"""Latents with a list of states: between positions in that list, values, and distributions of the site's own kind."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from ..program import Plate, Site

# From log-weights (..., *plates, states) to states (..., *plates); or from a continuous distribution to a value.
Chooser = Callable[[Site, Any], Tensor]


def sample_states(logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A state for each vector of log-weights."""
    uniform = torch.rand(*logits.shape[:-1], 1, dtype=logits.dtype, generator=generator)
    running = logits.softmax(-1).cumsum(-1)
    return (running <= uniform * running[..., -1:]).sum(-1)


def look_up(table: Tensor, scope: Sequence[Site], plates: Sequence[Plate], chosen: dict[Site, Tensor]) -> Tensor:
    """The entries of a table (*scope, *plates, ...) at states that vary over each latent's own plates."""
    if not scope:
        return table
    index = []
    for latent in scope:
        own = {plate.dim for plate in latent.plates}
        index.append(chosen[latent][(..., *(slice(None) if plate.dim in own else None for plate in plates))])
    sizes = table.shape[len(scope) : len(scope) + len(plates)]
    places = [torch.arange(size).view(size, *[1] * (len(sizes) - axis - 1)) for axis, size in enumerate(sizes)]
    return table[(*index, *places)]


def batch_shape(latent: Site, sizes: Sequence[int]) -> tuple[int, ...]:
    """The site's own batch shape, given the sizes of its plates."""
    shape = [1] * (len(latent.shape) - (0 if latent.hidden else latent.event_rank))
    for plate, size in zip(latent.plates, sizes, strict=True):
        shape[latent.axis(plate)] = size
    return tuple(shape)


def in_site_shape(latent: Site, tensor: Tensor, own: int = 0) -> Tensor:
    """From (..., *plates, *own dimensions) to the site's batch shape in the place of the plates."""
    end = tensor.dim() - own
    first = end - len(latent.plates)
    return tensor.reshape((*tensor.shape[:first], *batch_shape(latent, tensor.shape[first:end]), *tensor.shape[end:]))


def values_of(chosen: dict[Site, Tensor]) -> dict[str, Tensor]:
    """From positions in each latent's list of states to its values, in its own shape."""
    return {latent.name: latent.states[in_site_shape(latent, states)] for latent, states in chosen.items()}


class Categorical(dist.Categorical):
    """Pyro's own, for logits that are normalised already: doing so again would take longer than the E-step did."""

    @classmethod
    def of(cls, logs: Tensor) -> "Categorical":
        """Made as `expand` makes one."""
        made = cls.__new__(cls)
        made.logits = made._param = logs
        made._num_events = logs.shape[-1]
        torch.distributions.Distribution.__init__(made, logs.shape[:-1], validate_args=False)
        return made

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.exp()


def distribution(latent: Site, logits: Tensor, normalised: bool = False) -> Any:
    """A distribution of the site's own kind, from log-weights (..., *plates, states)."""
    logits = in_site_shape(latent, logits, 1)
    kind = latent.distribution
    if latent.states.dim() == 1 + len(kind.event_shape):
        if isinstance(kind, torch.distributions.Categorical):
            return Categorical.of(logits) if normalised else dist.Categorical(logits=logits, validate_args=False)
        if isinstance(kind, torch.distributions.OneHotCategorical):
            return dist.OneHotCategorical(logits=logits, validate_args=False)
        if isinstance(kind, torch.distributions.Bernoulli):
            return dist.Bernoulli(logits=(logits[..., 1] - logits[..., 0]).clamp(-1e4, 1e4), validate_args=False)
    return Listed(latent.states, logits)


class Listed(dist.TorchDistribution):
    """A distribution over the values `states`, with probabilities `probs` along the last dimension."""

    arg_constraints: ClassVar[dict] = {}
    has_enumerate_support = True

    def __init__(self, states: Tensor, logits: Tensor) -> None:
        self.states, self._choice = states, dist.Categorical(logits=logits, validate_args=False)
        self.logits, self.probs = self._choice.logits, self._choice.probs
        super().__init__(logits.shape[:-1], states.shape[1:], validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.nonnegative_integer, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return torch.tensordot(self.probs, self.states.to(self.probs.dtype), 1)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Listed":
        return Listed(self.states, self.logits.expand(*batch_shape, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.states[self._choice.sample(torch.Size(sample_shape))]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._choice.log_prob(state_of(self.states, value))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.states[self._choice.enumerate_support(expand)]


def state_of(states: Tensor, value: Tensor) -> Tensor:
    """The position of each value in a list of states."""
    same = value.unsqueeze(-states.dim()) == states
    return (same.flatten(1 - states.dim()).all(-1) if states.dim() > 1 else same).byte().argmax(-1)
