"""A small part of big data, on which starts can be raced."""

from contextlib import suppress

import torch
from torch import Tensor

from ..planning import Plan, make_plan
from ..program import record

_SUBSET = 8192  # rows, or steps of series


def small_plan(plan: Plan, weights: Tensor | None) -> Plan | None:
    """The plan for some of the rows; None if the data is small or cannot be cut."""
    program = plan.program
    size = max(_SUBSET, 256 * max(int(site.num_states) for site in program.summed))
    if program.row_plate is None or program.rows < 4 * size:
        return None
    rows = torch.randint(program.rows // size, (size,)) + torch.arange(size) * program.rows // size
    with suppress(RuntimeError, ValueError, IndexError):  # the model holds sizes or data of its own
        small = record(program.take(rows), program.reading)
        if small.rows == size and small.parameters.keys() == program.parameters.keys():
            return make_plan(small, None if weights is None else weights[rows])
    return None
