"""What `Fit.to_arviz` is asked for, and the draws of the parameters that answer it."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import IntractableError
from ..uncertainty.bootstrap import bootstrap_draws
from ..uncertainty.errors import Uncertainty
from ..uncertainty.laplace import Draws, laplace_draws

METHODS = ("laplace", "sandwich", "bootstrap")
MAX_ENTRIES = 30_000_000  # in one group: 240 MB


@dataclass(frozen=True)
class Request:
    """The options of `Fit.to_arviz`."""

    draws: int = 1000
    method: str = "laplace"
    latents: bool | None = None
    clusters: Any = None
    coords: Mapping[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    max_entries: float = MAX_ENTRIES
    progress: bool = True

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method={self.method!r} is not one of {', '.join(map(repr, METHODS))}")
        if isinstance(self.draws, bool) or not isinstance(self.draws, numbers.Integral) or self.draws < 1:
            raise ValueError(f"draws={self.draws!r}: give a whole number, at least 1")


def parameter_draws(uncertainty: Uncertainty, request: Request) -> Draws:
    """By the method asked for; none where the fit has no measure of uncertainty."""
    by_em = uncertainty.estimate.inference == "em"
    # Refits have no limit on the number of parameters.
    if obstacle := uncertainty.never_has_errors if by_em and request.method == "bootstrap" else uncertainty.obstacle:
        if request.method != "laplace" or request.clusters is not None:
            raise IntractableError(f"this fit has no draws by method={request.method!r} or by clusters: {obstacle}")
        note = f"the parameters are held at their estimates and have no draws: {obstacle}"
        return Draws({}, {}, {"method": "point estimate", "draws": note}, [note] * (not uncertainty.never_has_errors))
    if request.method == "bootstrap":
        return bootstrap_draws(uncertainty, request.draws, request.clusters, request.progress)
    kind = uncertainty.kind("sandwich" if request.method == "sandwich" else None, request.clusters)
    return laplace_draws(uncertainty, request.draws, kind, request.clusters)
