"""A progress report that appears only once the work has taken a second."""

import sys
import time
from typing import Any

DELAY = 1.0
LOG_INTERVAL = 30.0  # seconds between the lines of a log


class Progress:
    """A bar in a terminal or a notebook; in a log file, which would keep every redraw, a plain line now and then."""

    def __init__(self, label: str, enabled: bool, total: int | None = None, unit: str = "steps") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._enabled = enabled and sys.stderr is not None
        self._began = time.perf_counter()
        self._bar: Any = None
        self._next_line, self._unwritten = DELAY, ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._write()

    def show(self, step: int, objective: float | None = None) -> None:
        """Report the number of steps so far and the objective reached."""
        if not self._enabled or (elapsed := time.perf_counter() - self._began) < DELAY:
            return
        note = "" if objective is None else f"objective {objective:.3f}"
        if _can_redraw(sys.stderr):
            self._draw(step, note)
            return
        count = f"{step}{'' if self._total is None else f' of {self._total}'} {self._unit} in {elapsed:.0f} s"
        self._unwritten = f"{self._label}: {count}{note and ', '}{note}"
        if elapsed >= self._next_line:
            self._next_line = elapsed + LOG_INTERVAL
            self._write()

    def _draw(self, step: int, note: str) -> None:
        if self._bar is None:
            from tqdm import tqdm  # quick fits never pay for it

            self._bar = tqdm(desc=self._label, total=self._total, initial=step, unit=f" {self._unit}", mininterval=0.2)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(max(step - self._bar.n, 0))

    def _write(self) -> None:
        if self._unwritten:
            print(self._unwritten, file=sys.stderr, flush=True)
            self._unwritten = ""


def _can_redraw(stream: Any) -> bool:
    """Jupyter's stream is no terminal, but it honours a carriage return."""
    return type(stream).__module__.startswith("ipykernel") or getattr(stream, "isatty", bool)()
