"""A progress bar that appears only once the work has taken a second."""

import sys
import time
from typing import Any

DELAY = 1.0


class Progress:
    """Counts steps and shows the objective. Quick fits never import the library that draws it."""

    def __init__(self, label: str, enabled: bool, total: int | None = None, unit: str = "steps") -> None:
        self._label, self._enabled, self._total, self._unit = label, enabled, total, unit
        self._began = time.perf_counter()
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, step: int, objective: float | None = None) -> None:
        """Report the number of steps so far and the objective reached."""
        if not self._enabled or time.perf_counter() - self._began < DELAY:
            return
        if self._bar is None:
            from tqdm import tqdm

            # A log file keeps every redraw, so it gets few.
            live = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(
                desc=self._label,
                total=self._total,
                initial=step,
                unit=f" {self._unit}",
                mininterval=0.2 if live else 30,
                maxinterval=60,
            )
        if objective is not None:
            self._bar.set_postfix_str(f"objective {objective:.3f}", refresh=False)
        self._bar.update(max(step - self._bar.n, 0))
