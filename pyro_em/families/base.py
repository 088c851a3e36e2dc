"""What a family of distributions provides, and what its M-step is told about the parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .forms import Form, safe_log
from .maps import Chain

Tables = Mapping[str, Tensor]  # by argument: (starts, *cells, *event)
AT_FLOOR = 0.999  # of `Family.sharpness`
EMPTY = 1e-30  # a cell with less weight than this keeps its values


class Argument(NamedTuple):
    """Where a distribution keeps an argument, and how to turn it into the family's own."""

    tensor: Tensor
    chain: Chain = ()
    matrix: str = ""  # how a matrix is given, if it is one


def _same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Domain:
    """The values of an argument, and coordinates in which to extrapolate them: every point there is a valid value."""

    event_dim: int = 0
    chart: Callable[[Tensor], Tensor] = _same
    unchart: Callable[[Tensor], Tensor] = _same
    low: float = -math.inf
    interior: tuple[float, float] | None = (
        None  # of a log-probability or logit: beyond it, the probability has vanished
    )


REAL = Domain()
VECTOR = Domain(1)
POSITIVE = Domain(0, torch.log, torch.exp, 0.0)
# Square roots even out the information, and let an estimate reach 0 without dominating the length of a step.
RATE = Domain(0, torch.sqrt, torch.square, 0.0)
LOGIT = Domain(0, lambda x: (x / 2).exp().atan(), lambda u: safe_log(u.tan().square()), interior=(-11, 11))
LOG_WEIGHTS = Domain(
    1, lambda x: x.softmax(-1).sqrt(), lambda u: safe_log(u.square()).log_softmax(-1), interior=(-11, math.inf)
)
CHOLESKY = Domain(2, _same, lambda u: u * u.diagonal(0, -2, -1).sign()[..., None, :])


@dataclass(frozen=True)
class Tie:
    """How the cells of one argument share the entries of parameters. Tensors have the shape (cells, *event)."""

    entry: Tensor | None = None  # flat, numbering the distinct entries; None if no two places share one
    held: Tensor | None = None  # the constants
    bounds: tuple[Tensor, Tensor] | None = None  # what the parameter can reach
    prior: tuple[Tensor, Tensor] | None = None  # added to the numerator and the denominator of the estimate

    def pool(self, x: Tensor) -> Tensor:
        """In each place, the sum over the places that share its entry."""
        if self.entry is None:
            return x
        flat = x.flatten(1)
        return torch.zeros_like(flat).index_add_(1, self.entry, flat)[:, self.entry].view(x.shape)

    def sums(self, numerator: Tensor, denominator: Tensor) -> tuple[Tensor, Tensor]:
        """Both parts of a ratio, pooled, with the prior's share."""
        numerator, denominator = self.pool(numerator), self.pool(denominator)
        return (
            (numerator, denominator) if self.prior is None else (numerator + self.prior[0], denominator + self.prior[1])
        )

    def settle(self, estimate: Tensor, weight: Tensor, current: Tensor) -> Tensor:
        """The estimate, within reach, where it is free and has data; elsewhere the current value."""
        usable = weight > EMPTY if self.held is None else (weight > EMPTY) & ~self.held
        return torch.where(usable, estimate if self.bounds is None else estimate.clamp(*self.bounds), current)


@dataclass(frozen=True)
class Layout:
    """What an M-step needs besides the statistics."""

    ties: Mapping[str, Tie]
    floor: Tensor | None = None  # (cells, columns): the least deviation
    alternate: bool = False  # the best location depends on the scale, so the two are updated in turn


class Family:
    """A family whose log-density is a `Form` in some statistics T(x), plus a part that is free of the arguments."""

    types: ClassVar[tuple[str, ...]]  # class names in torch.distributions and pyro.distributions
    domains: ClassVar[dict[str, Domain]]
    quadratic: ClassVar[bool] = False
    has_floor: ClassVar[bool] = False  # whether `sharpness` needs the least deviation of the data
    closed: ClassVar[bool] = True  # whether `estimate` exists

    @property
    def name(self) -> str:
        return type(self).__name__

    def read(self, distribution: Any) -> dict[str, Argument]:
        """The arguments that parameters may set."""
        return {name: Argument(getattr(distribution, name)) for name in self.domains}

    def given(self, distribution: Any) -> tuple[Tensor, ...]:
        """Arguments that count as data, and follow the value in `columns` and `base`."""
        return ()

    def codes(self, value: Tensor) -> Tensor | None:
        """If T(x) is one-hot, the position of its 1."""
        return None

    def columns(self, value: Tensor, *given: Tensor) -> Tensor:
        """T(x), along a new last dimension."""
        raise NotImplementedError

    def base(self, value: Tensor, *given: Tensor) -> Tensor | None:
        """The part of the log-density that is free of the arguments."""
        return None

    def form(self, tables: Tables) -> Form:
        """The natural parameters."""
        raise NotImplementedError

    def estimate(self, statistics: Any, tables: Tables, layout: Layout) -> Tables:
        """The arguments that maximise the expected log-density."""
        raise NotImplementedError

    def pseudo_data(self, argument: str, chain: Chain, prior: Any) -> tuple[Tensor, Tensor] | None:
        """A conjugate prior as a `Tie.prior`, in the parameter's shape; None if it is not conjugate."""
        return None

    def units(self, spread: Tensor, responses: int) -> Tables:
        """A natural length for arguments whose chart has none, from the data's spread in each cell and column."""
        return {}

    def sharpness(self, tables: Tables, form: Form, floor: Tensor | None) -> Tensor | None:
        """For each cell, a number that reaches 1 as the density collapses to a spike; None if it cannot."""
        return None


def concentrations(prior: Any) -> Tensor:
    """The powers, plus 1, of a Dirichlet, Beta or Gamma prior, as the fit takes them.

    Below 1 the density has no finite mode. The mode is then taken in log coordinates, whose Jacobian adds 1 to each.
    """
    concentration = prior._dirichlet.concentration if hasattr(prior, "_dirichlet") else prior.concentration
    return concentration + 1 if (concentration < 1).any() else concentration
