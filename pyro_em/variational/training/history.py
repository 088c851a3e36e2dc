"""What a fit reports as it runs, and what it keeps of that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ...errors import IntractableError
from ...planning import make_plan
from ...program import Program, isolated


@dataclass(frozen=True)
class Step:
    """What a callback is given after each step. It may return True to stop the fit."""

    step: int  # updates so far
    objective: float  # the ELBO plus the log prior before this update, estimated from its batch for the whole data
    held_out: float | None  # the latest ELBO of the held-out data
    _params: Callable[[], dict[str, Tensor]] = field(repr=False)

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of the model's parameters; to be read during the call."""
        return self._params()


class History:
    """The bound at each step. The exact log-likelihood is worked out on request, at some of the steps."""

    def __init__(self, program: Program, frequencies: Tensor | None) -> None:
        self.program, self.frequencies = program, frequencies
        self.lines: list[tuple[float, float]] = []  # the bound and the log prior
        self.marks: dict[int, dict[str, Tensor]] = {}

    def __call__(self) -> dict[str, list[float]]:
        return {
            "objective": [bound + log_prior for bound, log_prior in self.lines],
            "log_likelihood": self._log_likelihoods(),
            "elbo": [bound for bound, _ in self.lines],
        }

    def _log_likelihoods(self) -> list[float]:
        found = [math.nan] * len(self.lines)
        with isolated(0):
            try:
                plan = make_plan(self.program, self.frequencies, grid=0)
            except IntractableError:
                return found
            for line, params in self.marks.items():
                rows = plan.pointwise(params)[0]
                found[line] = float(
                    (rows if self.frequencies is None else (rows * self.frequencies)[self.frequencies > 0]).sum()
                )
        return found
