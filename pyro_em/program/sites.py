"""What one run of a model consists of: parameters, sites and plates."""

import copy
import enum
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from .scope import unvalidated

REACHES = 1.0, 1e-4, 1e-9  # for `Parameter.nudged`, to try in turn
# Above this, the states of one site are not listed.
MOST_STATES = 2**16
JOINT_NORMALS = torch.distributions.MultivariateNormal, torch.distributions.LowRankMultivariateNormal


class Role(enum.Enum):
    """What a fit does with a site."""

    OBSERVED = "observed"
    SUMMED = "summed out"
    MODE = "a parameter with a prior"
    INTEGRATED = "integrated out"


@dataclass(frozen=True, order=True)
class Plate:
    """A dimension along which a site's entries are independent. Plates of one position and size are the same."""

    dim: int
    size: int
    name: str = field(compare=False, default="")  # empty where the model declared none


@dataclass(frozen=True)
class Parameter:
    """Something to fit: a `pyro.param`, a weight of a module, or a latent site that has the role of a parameter."""

    name: str
    value: Tensor  # constrained
    constraint: constraints.Constraint
    leaf: Tensor | None = None  # the unconstrained tensor in the param store or the module

    def nudged(self, value: Tensor, generator: torch.Generator, reach: float = 1.0) -> Tensor:
        """An interior value near this one, with no two entries alike, at which coincidences do not hold.

        `reach` shortens the step of an unconstrained value, which a large covariate may multiply.
        """
        transform = transform_to(self.constraint)
        free = transform.inv(value).nan_to_num(0.0, 5.0, -5.0)
        noise = 0.05 + 0.1 * torch.rand(free.shape, generator=generator, dtype=free.dtype)
        # Off the diagonal, a step must be small beside the diagonal. A correlation's coordinates are a plain vector.
        if self.constraint.event_dim == 2 and free.shape == value.shape:
            least = free.diagonal(0, -2, -1).amin(-1)[..., None, None].exp().clamp(max=1)
            return transform(free + noise * least / free.shape[-1])
        if base_constraint(self.constraint) is constraints.real:
            return value + reach * noise * (min(float(value.abs().max()), 1.0) or 1.0) if value.numel() else value
        bounded = self.constraint is constraints.simplex or hasattr(base_constraint(self.constraint), "upper_bound")
        return transform((free.clamp(-8, 8) if bounded else free) + noise)

    def write(self, value: Tensor) -> None:
        """Put a constrained value into the leaf, in place, so that modules and optimisers see it."""
        if self.leaf is not None:
            leaf, free = self.leaf.detach(), transform_to(self.constraint).inv(value)
            if not math.isfinite(free.sum()):  # an infinity would give SVI NaN gradients, unless the user put it there
                edge = -math.log(torch.finfo(leaf.dtype).tiny)
                free = torch.where(leaf.isinf(), free, free.nan_to_num(math.nan, edge, -edge))
            leaf.copy_(free)


class OnGrid(NamedTuple):
    """A continuous latent at the node that its site has chosen."""

    value: Tensor
    volume: Tensor  # the logarithm of the volume that the node stands for
    noise: Tensor  # at all the nodes


@dataclass(eq=False)
class Site:
    """One sample statement, with `to_event`, `mask` and `expand` peeled off its distribution.

    Its tensors are the model's own; `Program.value` gives the dataflow behind them.
    """

    name: str
    role: Role
    distribution: Any
    value: Tensor
    shape: tuple[int, ...]  # of the log-density, before the dimensions of `to_event` are summed
    event_rank: int  # how many of those come from `to_event`
    plates: tuple[Plate, ...]  # in order of `dim`; a `dim` of 0 or more is among those of `to_event`
    loops: tuple[tuple[str, int], ...] = ()  # sequential plates, outermost first, with the iteration
    mask: Tensor | None = None  # broadcasts to `shape`
    scale: Tensor | float = 1.0  # broadcasts to `shape`
    present: Tensor | None = None  # where an observation, or a partly known label, is not missing
    label: Tensor | None = None  # the values of a partly known latent, where present
    component: Tensor | None = None  # the hidden class of an observed MixtureSameFamily
    component_rank: int = 0  # dimensions of `shape` to the right of that class
    grid: OnGrid | None = None  # if it is a continuous latent under quadrature
    whole: bool = False  # a continuous latent that was recorded with a value of its own at each place
    hidden: bool = False  # the class of a MixtureSameFamily: no statement of the model draws it
    split: bool = False  # written with `obs_mask`, so Pyro calls the latent part "<name>_unobserved"
    turn: int | None = None  # of the `pyro.markov` loop around it
    statement: int = 0  # the same for the sites that one line of the model makes in a loop
    conditioned: bool = False  # given its value by `poutine.condition`

    @property
    def in_markov(self) -> bool:
        return self.turn is not None

    def axis(self, plate: Plate) -> int:
        """The position of a plate in `shape`."""
        return len(self.shape) - self.event_rank + plate.dim

    def pick(self, tensor: Tensor, event_dim: int) -> Tensor:
        """An argument of the distribution, for the hidden class if there is one."""
        if self.component is None:
            return tensor
        dim = -1 - self.component_rank - event_dim
        index = self.component[(..., *[None] * -dim)]
        return torch.take_along_dim(tensor[(None,) * (index.dim() - tensor.dim())], index, dim).squeeze(dim)

    def log_prob(self) -> Tensor:
        """The distribution's own log-density of each entry, before mask and scale."""
        with unvalidated():  # the data has been checked, and a check would take values into Python
            if self.present is not None and type(self.distribution) is dist.DiscreteHMM:
                return _without_gaps(self.distribution, self.present).log_prob(self.value)
            if self.component is None:
                return log_prob_of_seen(self.distribution, self.value, self.present)
            dim = -1 - self.component_rank - len(self.distribution.event_shape)
            present = None if self.present is None else self.present.expand(self.value.shape).unsqueeze(dim)
            return self.pick(log_prob_of_seen(self.distribution, self.value.unsqueeze(dim), present), 0)

    def weighted_log_prob(self) -> Tensor:
        """With missing entries, mask and scale applied. A summed latent's prior sums to 1, so it takes no mask."""
        result = self.log_prob()
        for mask in (self.mask, self.seen) if self.role is not Role.SUMMED else ():
            result = result if mask is None else torch.where(mask, result, 0.0)
        return result if isinstance(self.scale, float) and self.scale == 1 else result * self.scale

    @property
    def seen(self) -> Tensor | None:
        """`present` for whole values, so that it broadcasts to `shape`."""
        event_dim = len(self.distribution.event_shape)
        return self.present.flatten(-event_dim).any(-1) if self.present is not None and event_dim else self.present

    @cached_property
    def num_states(self) -> int | float:
        """How many values a discrete latent can take at one place in its plates; infinite if they cannot be listed."""
        if self._listed is None:
            return math.inf
        return len(self._listed) ** math.prod(self._joint_shape)

    @cached_property
    def states(self) -> Tensor:
        """Those values, along dimension 0. Under `to_event` they are all the combinations."""
        assert self._listed is not None
        if not self._joint_shape:
            return self._listed
        choices = torch.tensor(list(itertools.product(range(len(self._listed)), repeat=math.prod(self._joint_shape))))
        return self._listed[choices.view(-1, *self._joint_shape)]

    def spread(self, states: Tensor) -> Tensor:
        """Values of the latent, along dimension 0, with a dimension of size 1 for each of its plates."""
        return states.reshape(len(states), *[1] * (len(self.shape) - len(self._joint_shape)), *states.shape[1:])

    @property
    def _joint_shape(self) -> tuple[int, ...]:
        return () if self.hidden else self.shape[len(self.shape) - self.event_rank :]

    @cached_property
    def _listed(self) -> Tensor | None:
        if not self.distribution.has_enumerate_support:
            return None
        with torch._C.DisableTorchFunction():
            try:
                values = self.distribution.enumerate_support(expand=False)
            except NotImplementedError:  # a Binomial whose total differs by row
                return None
            values = values.reshape(len(values), *self.distribution.event_shape)
            return values.to(torch.get_default_dtype()) if values.is_floating_point() else values


def log_prob_of_seen(distribution: Any, value: Tensor, present: Tensor | None) -> Tensor:
    """The coordinates that a multivariate Normal lacks are integrated out."""
    if present is None or not isinstance(distribution, JOINT_NORMALS):
        return distribution.log_prob(value)
    present = present.expand(*present.shape[:-1], value.shape[-1])
    unit = torch.eye(value.shape[-1], dtype=distribution.loc.dtype)
    tril = torch.linalg.cholesky(
        torch.where(present[..., None] & present[..., None, :], distribution.covariance_matrix, unit)
    )
    residual = torch.where(present, value - distribution.loc, 0.0)[..., None]
    distance = torch.linalg.solve_triangular(tril, residual, upper=False).square().sum((-2, -1))
    return -0.5 * (distance + math.log(2 * math.pi) * present.sum(-1).to(distance.dtype)) - tril.diagonal(
        0, -2, -1
    ).log().sum(-1)


def _without_gaps(hmm: Any, present: Tensor) -> Any:
    """A `DiscreteHMM` that scores only these entries."""
    hmm, emission, rank = copy.copy(hmm), hmm.observation_dist, 0
    while isinstance(emission, torch.distributions.Independent):
        emission, rank = emission.base_dist, rank + emission.reinterpreted_batch_ndims
    whole = len(emission.event_shape)
    present = present.flatten(-whole).any(-1) if whole else present
    hmm.observation_dist = emission.mask(present.unsqueeze(-1 - rank)).to_event(rank)
    return hmm


def base_constraint(constraint: Any) -> Any:
    """A constraint without the wrappers that only group or mix its entries."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def support_of(distribution: Any) -> Any:
    """The support of a distribution; the real line if it does not say."""
    try:
        support = distribution.support
    except NotImplementedError:
        return constraints.real
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        own = support.base_constraint  # which serves, unless each component has bounds of its own
        support = support if any(map(torch.is_tensor, vars(base_constraint(own)).values())) else own
    return constraints.real if support is None or constraints.is_dependent(support) else support
