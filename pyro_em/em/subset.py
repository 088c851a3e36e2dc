"""A small part of big data, on which starts can be raced."""

from contextlib import suppress

import torch
from torch import Tensor

from ..planning import Plan, make_plan
from ..program import Call, Program, Role, record
from ..program.graph import leaves
from ..program.hidden import hides_chain

SUBSET = 8192  # rows, or steps of series
_STRETCH = 64  # consecutive steps taken from a long series
FEWEST_SERIES = 8


def small_plan(plan: Plan, weights: Tensor | None) -> Plan | None:
    """The plan for some of the rows, or for stretches of long series; None if the data is small or cannot be cut."""
    program, call, rows = plan.program, plan.program.call, None
    size = SUBSET if plan.all_in_kernel else SUBSET // 2  # a row costs torch some fifty times as much
    size = max(size, 256 * max((int(site.num_states) for site in plan.view.summed), default=1))
    steps = max(unit.timeline.steps if unit.timeline else 1 for unit in plan.view.units)
    wanted = max(size // steps, FEWEST_SERIES)
    if program.row_plate is not None and program.rows >= 4 * wanted:
        rows = spread(wanted, program.rows)
        call = program.take(rows)
    hidden = [site for site in program.sites if hides_chain(site)]
    wanted = size // (program.rows if rows is None else len(rows)) // _STRETCH + 1
    if len(hidden) == 1 and steps >= 4 * wanted * _STRETCH:
        times = (spread(wanted, steps // _STRETCH)[:, None] * _STRETCH + torch.arange(_STRETCH)).flatten()
        call = _cut_in_time(program, call, times, steps)
    if call is program.call or all(getattr(part.engine, "compressed", None) for part in plan.parts):
        return None
    with suppress(RuntimeError, ValueError, IndexError):  # the model holds sizes or data of its own
        small = record(call, program.reading)
        if small.parameters.keys() == program.parameters.keys() and 2 * _entries(small) < _entries(program):
            if rows is None:
                return make_plan(small, weights)
            return make_plan(small, None if weights is None else weights[rows]) if small.rows == len(rows) else None
    return None


def spread(count: int, size: int) -> Tensor:
    """One random place in each of `count` equal parts."""
    return torch.randint(size // count, (count,)) + torch.arange(count) * size // count


def _cut_in_time(program: Program, call: Call, times: Tensor, steps: int) -> Call:
    """An argument may be a few steps longer than the series, to hold its first lags."""
    lengths = {size for item in leaves(call.args) if isinstance(item, Tensor) for size in item.shape}
    for extra in sorted(length - steps for length in lengths | {steps} if steps <= length < steps + _STRETCH):
        call = program.take(torch.cat([torch.arange(extra), times + extra]), steps + extra, call)
    return call


def _entries(program: Program) -> int:
    return sum(site.value.numel() for site in program.sites if site.role is not Role.MODE)
