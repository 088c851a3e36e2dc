"""Tell whether two runs of a model did the same thing with the same data, so that a plan never outlives either."""

import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import threads
from ..kernels.checksum import checksum
from ..planning import Plan
from ..program import Call, Node, Program
from ..program.holdings import holdings
from .snapshot import snapshot

_PLAIN = {int, float, bool, str, type(None), torch.Size}
_MANY_SITES = 16


class Planned:
    """A plan, and the fingerprint of the call that it was made for."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self.plan = plan
        before, began = self._snapshot(call), time.perf_counter()
        self._fingerprint, read = self._glance(call), time.perf_counter()
        after = self._snapshot(call)
        # Both ways give the same answer, so the clock may choose. A long loop takes far longer to read than to fit.
        self._looks = time.perf_counter() - read < read - began or len(plan.program.sites) > _MANY_SITES
        self._state = before if self._looks and before == after else None

    def serves(self, call: Call) -> bool:
        """Whether the plan holds for this call too."""
        with suppress(Exception):  # a full reading will say what is wrong
            if self._state is not None and self._snapshot(call) == self._state:
                return True
            if self._glance(call) == self._fingerprint:
                self._state = self._snapshot(call) if self._looks else None
                return True
        return False

    def _snapshot(self, call: Call) -> list | None:
        program = self.plan.program
        return snapshot(call.converted(), [item.leaf for item in program.parameters.values() if item.leaf is not None])

    def _glance(self, call: Call) -> list:
        return fingerprint(Program(call.converted(), self.plan.program.reading))


def fingerprint(program: Program) -> list:
    """The dataflow of every site, with the contents of every constant, as plain values."""
    numbers: dict[Node, int] = {}
    sums: dict[tuple, tuple] = {}
    steps: list = []

    def plain(item: Any) -> Any:
        if type(item) in _PLAIN:
            return item
        if isinstance(item, Node):
            if item not in numbers:
                steps.append((item.name, item.op, item.shape, plain(item.args), item.kwargs and plain(item.kwargs)))
                numbers[item] = len(numbers)
            return "node", numbers[item]
        if isinstance(item, Tensor):
            place = item.data_ptr(), item.shape, item.stride(), item.dtype
            if place not in sums:
                sums[place] = checksum(item.numpy(force=True), threads.available())
            return item.shape, item.dtype, sums[place]
        if isinstance(item, np.generic | range):
            return item
        if isinstance(item, np.ndarray):
            return item.shape, item.dtype, checksum(item, 1)
        if isinstance(item, tuple | list):
            return tuple(map(plain, item))
        if isinstance(item, dict):
            return tuple(item), plain(tuple(item.values()))
        if isinstance(item, slice):
            return plain((item.start, item.stop, item.step))
        # Other objects, such as constraints, are made afresh in each run.
        return item if isinstance(item, int | float | str | type | torch.dtype | None) else type(item)

    for site in program.sites:
        parts = (*holdings(site.distribution).values(), site.value, site.mask, site.scale, site.present, site.label)
        steps.append(
            (site.name, site.role, site.shape, site.plates, site.loops, plain([program.value(part) for part in parts]))
        )
    if program.tape.escaped:  # the plan then runs the model itself, on arguments that no graph shows
        steps.append((plain(program.call.args), plain(dict(program.call.kwargs))))
        steps.append(
            [id(item) for item in (*program.call.args, *program.call.kwargs.values()) if plain(item) is type(item)]
        )
    return [steps, list(program.parameters), list(program.tape.substitutes)]
