"""Timing by turns, and tables."""

import statistics
import time

# Thread pools spin for a while after their work, and would take a core from the next side.
REST = 0.15


def medians(sides, rounds=5, calls=1, rest=REST):
    """Median seconds for a call of each side. The sides alternate, and each has an untimed first turn."""
    times = {name: [] for name in sides}
    for turn in range(rounds + 1):
        for name, side in sides.items():
            time.sleep(rest)
            for _ in range(calls.get(name, 1) if isinstance(calls, dict) else calls):
                began = time.perf_counter()
                side()
                times[name] += [time.perf_counter() - began] * (turn > 0)
    return {name: statistics.median(some) for name, some in times.items()}


def ms(seconds):
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def header(*names):
    line(*names)
    line(*["---"] * len(names))


def line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)
