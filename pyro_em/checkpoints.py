"""A running fit kept in a file, in the format of `Fit.save`, so that a killed one can go on."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import storage
from .errors import IntractableError
from .estimate import Estimate
from .method import Outcome
from .ranks import Ranks

TIME_SHARE = 0.05  # of the fit, at most, that goes into writing


class CheckpointFile:
    """Only the first rank touches the file. `describe` must be set before anything is offered."""

    describe: Callable[[Outcome], Estimate]

    def __init__(self, path: storage.FileName, inference: str, ranks: Ranks) -> None:
        self.path, self.inference, self.ranks = path, inference, ranks
        self.saved = ranks.first(self._read)
        self._due = 0.0
        self._state: dict[str, Any] | None = None

    def _read(self) -> dict[str, Any] | None:
        if not storage.target_of(self.path).exists():
            return None
        contents, name = storage.read(self.path), os.fspath(self.path)
        if contents.get("resume") is None or contents["inference"] != self.inference:
            raise ValueError(
                f"{name!r} is a saved fit, but not a checkpoint of inference={self.inference!r}, so it is left as it "
                "is. Give another file's name; to start from its values, pass `init=pyro_em.load(...)`."
            )
        return contents["resume"]

    def offer(self, snapshot: Callable[[], tuple[Outcome, dict[str, Any]]], last: bool = False) -> None:
        """Write the best fit so far and the method's own state, unless the last writing was too recent."""
        if self.ranks.rank or (not last and time.perf_counter() < self._due):
            return
        began = time.perf_counter()
        outcome, self._state = snapshot()
        self.amend(outcome)
        self._due = began + (time.perf_counter() - began) / TIME_SHARE

    def amend(self, outcome: Outcome) -> None:
        """Write this fit, beside the state that was last offered."""
        if self._state is None:
            return
        estimate = self.describe(outcome)
        if estimate.known_plan is not None:
            with suppress(IntractableError):  # `load` checks the file on a grid that is accurate at its values
                estimate.known_plan = estimate.known_plan.accurate_at(outcome.params)
        storage.save(estimate, Path(self.path), self._state)
