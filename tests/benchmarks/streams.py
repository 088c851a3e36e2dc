"""Beyond one process's memory: a 4 GB file, online EM, and two ranks. The files go in the temporary folder.

`python streams.py JOB ...` runs one part, or one of the processes that a part starts.
"""

import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as td
from timing import header, line, ms
from workloads import Workload, simulate

import pyro_em
from pyro_em.em.loop import Climbs
from pyro_em.scale import chunks

COLUMNS, STATES, BLOCK = 10, 8, 500_000
RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(STATES, COLUMNS)) * 3 / COLUMNS**0.5
MODEL = Workload("diag", None, CENTRES + 0.3 * RNG.normal(size=CENTRES.shape)).model()
SHARDED = {"diag": (8_000_000, 10, 8), "full": (2_000_000, 16, 16)}
QUIET = {"seed": 0, "progress": False}


def draw(first, last, rows, by_class=False):
    rng = np.random.default_rng(first)
    z = np.arange(first, last) * STATES // rows if by_class else rng.integers(STATES, size=last - first)
    return CENTRES[z] + rng.normal(size=(last - first, COLUMNS))


def written(path, rows, by_class=False):
    with open(path, "wb") as file:
        for first in range(0, rows, BLOCK):
            draw(first, min(first + BLOCK, rows), rows, by_class).tofile(file)
    return opened(path)


def opened(path):
    return np.memmap(path, np.float64, "r").reshape(-1, COLUMNS)


def counted(x, **options):
    """A fit, and how many times it read the rows, whatever for."""
    rows, read = [], chunks._read
    chunks._read = lambda *args: rows.append(len(args[1])) or read(*args)
    try:
        return pyro_em.fit(MODEL, x, **QUIET, **options), sum(rows) / len(x)
    finally:
        chunks._read = read


def process(*arguments):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback})


def fit_file(path):
    began, (fit, passes) = time.perf_counter(), counted(opened(path))
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(json.dumps([time.perf_counter() - began, passes, peak, fit.converged]))


def files():
    header("Rows", "File", "`fit`", "Passes", "Peak resident memory", "Difference from the fit in memory")
    for rows in (2_000_000, 50_000_000):
        with tempfile.TemporaryDirectory() as folder:
            x = written(path := Path(folder, "x"), rows)
            seconds, passes, peak, converged = json.loads(process("fit_file", path).communicate()[0])
            assert converged
            difference = ""
            if rows < 10_000_000:
                ours, theirs = (pyro_em.fit(MODEL, each, **QUIET).params for each in (x, np.array(x)))
                difference = f"{max(float((ours[name] - theirs[name]).abs().max()) for name in ours):.0e}"
            line(
                f"{rows:,}",
                f"{x.nbytes / 1e9:.2f} GB",
                f"{seconds:.0f} s",
                f"{passes:.0f}",
                f"{peak:.0f} MB",
                difference,
            )


def online(rows=10_000_000, size=10_000):
    rows, size = int(rows), int(size)
    header("Order", "Full fit", "Online, one round of minibatches", "Furthest parameter", "Online, to convergence")
    for by_class in (False, True):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", pyro_em.FitWarning)  # of `max_steps`
            x = written(Path(folder, "x"), rows, by_class)
            full, passes = counted(x)
            early, few = counted(x, batch_size=size, max_steps=rows // size)
            finished, more = counted(x, batch_size=size)
            assert abs(finished.log_likelihood - full.log_likelihood) < 1e-3
            # The errors of a fiftieth of the rows, scaled, spare hundreds of passes.
            errors = pyro_em.fit(MODEL, np.array(x[::50]), init=full, starts=1, **QUIET).standard_errors
            far = (
                max(((early.params[name] - full.params[name]).abs() / errors[name]).max() for name in errors) * 50**0.5
            )
            order = "sorted by class" if by_class else "shuffled"
            line(order, f"{passes:.0f} passes", f"{few:.0f} passes", f"{far:.2f} standard errors", f"{more:.0f} passes")


def rank(number, store, kind, *sizes):
    """Whole fits, with their default search, by turns on one rank and on both."""
    number, work = int(number), simulate(kind, *map(int, sizes))
    torch.set_num_threads(1)
    td.init_process_group("gloo", store=td.FileStore(store, 2), rank=number, world_size=2)
    model, shard, sent, reduce = work.model(), np.array_split(work.x, 2)[number], [], td.all_reduce
    td.all_reduce = lambda buffer: sent.append(buffer.nbytes) or reduce(buffer)
    pyro_em.fit(model, work.x[:5000], starts=1, tol=1e9, **QUIET)
    times, rounds, advance = {False: [], True: []}, [], Climbs.advance

    def timed(self, climbs):
        began = time.perf_counter()
        advance(self, climbs)
        rounds.append((time.perf_counter() - began) / len(climbs))

    Climbs.advance = timed
    for distributed in [False, True] * 3:
        td.barrier()
        began = time.perf_counter()
        if distributed or not number:
            fit = pyro_em.fit(model, shard if distributed else work.x, distributed=distributed, **QUIET)
            times[distributed].append((time.perf_counter() - began, statistics.median(rounds[-8:]), fit.log_likelihood))
            del fit
    print(json.dumps([list(times.values()), min(sent)]))
    td.destroy_process_group()


def ranks(*kinds):
    header("Mixture", "`fit`: one process, two ranks", "A step: one process, two ranks", "All-reduce for one start")
    for kind in kinds or SHARDED:
        rows, columns, states = SHARDED[kind]
        with tempfile.TemporaryDirectory() as folder:
            both = [process("rank", number, Path(folder, "store"), kind, *SHARDED[kind]) for number in range(2)]
            ((alone, together), sent), _ = (json.loads(each.communicate()[0]) for each in both)
        assert abs(alone[0][2] - together[0][2]) < 1e-4
        pairs = [[statistics.median(run[column] for run in runs) for runs in (alone, together)] for column in (0, 1)]
        cells = [f"{ms(one)}, {ms(two)}: {one / two:.2f}×" for one, two in pairs]
        line(f"{rows:,} × {columns}, {states} {kind}", *cells, f"{sent:,} bytes")


def main():
    for part in files, online, ranks:
        part()
        print()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
