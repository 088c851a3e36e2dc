"""`fit` and each method of `Fit` as the rows grow, with the peak memory of a fit beyond the data."""

import subprocess
import sys
from pathlib import Path

from timing import header, line, medians, ms
from workloads import simulate

import pyro_em

COLUMNS, STATES = 10, 8
MEMORY = """
import pathlib, re, pyro_em, workloads
def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
work = workloads.simulate("diag", {}, {}, {})
pyro_em.fit(work.model(), work.x[:500], max_steps=2)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
pyro_em.fit(work.model(), work.x).log_likelihood
print(megabytes("VmHWM") - before)
"""


def measure(rows):
    work = simulate("diag", rows, COLUMNS, STATES)
    model, x = work.model(), work.x
    fit = pyro_em.fit(model, x, seed=0, progress=False)
    sides = {name: lambda name=name: getattr(fit, name)(x) for name in ("score", "posterior", "predict")}
    times = medians({"fit": lambda: pyro_em.fit(model, x, seed=0, progress=False), **sides}, rounds=3)
    command = [sys.executable, "-c", MEMORY.format(rows, COLUMNS, STATES)]
    peak = float(subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True).stdout)
    steps = f"{ms(times.pop('fit'))} ({len(fit.history) - 1} steps)"
    line(f"{rows:,}", steps, *map(ms, times.values()), f"{peak:,.0f} MB", f"{2 * x.nbytes / 2**20 + 200:,.0f} MB")


def main():
    header(
        f"Rows of {COLUMNS} columns, {STATES} diagonal",
        "`fit`",
        "`score`",
        "`posterior`",
        "`predict`",
        "Memory",
        "Limit",
    )
    for rows in (1_000, 10_000, 100_000, 1_000_000, 10_000_000):
        measure(rows)
