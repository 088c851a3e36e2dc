"""What every fitting method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class Options:
    """The options of `fit` that steer a method. Each method sets aside those of the others."""

    starts: int | None = None
    max_steps: int | None = None
    tol: float | None = None
    weights: Tensor | None = None  # float64, one for each row
    progress: bool = False
    accelerate: bool = True
    guide: Callable[..., Any] | None = None
    batch_size: int | None = None
    optim: Any = None
    loss: Any = None
    kl_warmup: int = 0
    held_out: Any = None
    callback: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Outcome:
    """Where a method stopped, and why."""

    params: dict[str, Tensor]  # every parameter of the model, constrained, in float64
    converged: bool
    status: str
    history: Callable[[], dict[str, list[float]]]  # "objective", "log_likelihood" and "elbo"; line 0 is the start
    warnings: list[str] = field(default_factory=list)
    interrupted: bool = False
    approximation: Any = None  # a `variational.Approximation`, where the posterior was learned
    log_likelihood: float | None = None  # of all the data, where the method knows it


class Checkpoint(Protocol):
    """Where a method keeps its state, in case the process dies."""

    saved: dict[str, Any] | None  # the state that an earlier run offered

    def offer(self, snapshot: Callable[[], tuple[Outcome, dict[str, Any]]], last: bool = False) -> None:
        """Write the best fit so far and the state, if it is time to."""
