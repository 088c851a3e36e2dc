"""Take Python out of a loop: note the kernels that one call of a function runs, and from then on run only those.

The notes are taken below autograd and `vmap`, so they hold the backward pass too, and the replay does the arithmetic
of the function itself. Whatever the function read from a tensor into Python becomes a guard. If a guard fails, or a
check against the function does, the function is called instead.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...program.graph import leaves
from .codegen import Astray, Kernel, compile_kernels, storage_of

# The function is given up on once more than this many calls, and more than a tenth of them, have gone astray.
_MOST_ASTRAY = 3


class Captured:
    """`function(*inputs) -> list of tensors`, replayed when that gives the same answer.

    Inputs keep their shapes from call to call. `state` lists the other tensors that change between calls, in place.
    `owners` are the user's callables behind the function, which are watched for Python state of their own.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], state: Sequence[Tensor] = (), owners: Sequence[Any] = ()
    ) -> None:
        self.function, self.state, self.owners = function, list(state), owners
        self.dynamic = False
        self._replay: Callable[..., list[Tensor]] | None = None
        self._calls = self._astray = self._replays = 0
        self._seen: list[Any] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self._calls += 1
        if self.dynamic:
            return self.function(*inputs)
        if self._replay is None:
            return self._capture(inputs)
        self._replays += 1
        if self._replays in (1, 4, 16) or self._replays % 512 == 0:
            return self._checked(inputs)
        return self._replayed(inputs) or self.function(*inputs)

    def notice_changes(self) -> None:
        """Capture again if something else, such as a callback, has changed the owners' Python state."""
        if self._replay is not None and self._seen != python_state(self.owners):
            self._go_astray()
            self._replay = None

    def _capture(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        before = python_state(self.owners)
        with _Exports() as exports, _Notes() as notes:
            outputs = self.function(*inputs)
        self._seen = python_state(self.owners)
        if self._seen == before:
            self._replay = compile_kernels(notes.kernels, inputs, self.state, outputs, exports.storages)
        self._replays = 0
        self.dynamic = self._replay is None and self._calls > 1  # a first call may fill a cache
        return [output.detach().clone() for output in outputs]

    def _replayed(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        assert self._replay is not None
        noise = torch.get_rng_state()
        try:
            with torch.no_grad():
                return self._replay(*inputs)
        except Astray:
            torch.set_rng_state(noise)  # a fresh draw would favour the branch that was captured
            self._go_astray()
            return None

    def _checked(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        noise = torch.get_rng_state()
        replayed = self._replayed(inputs)
        torch.set_rng_state(noise)
        outputs = self.function(*inputs)
        if replayed is not None and not all(map(_agree, outputs, replayed)):
            self.dynamic = True
        return outputs

    def _go_astray(self) -> None:
        self._astray += 1
        self.dynamic = self._astray > max(_MOST_ASTRAY, self._calls / 10)


def repeated(function: Callable[[], Sequence[Tensor]], count: int, owners: Sequence[Any]) -> Iterator[Sequence[Tensor]]:
    """`count` results of a random function. What does not depend on the noise is computed once."""
    call = Captured(function, owners=owners) if count > 8 else function
    return (call() for _ in range(count))


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    one, other = (tensor.detach().nan_to_num(0.0, 0.0, 0.0) for tensor in (one, other))
    # In float32 a product may be summed in another order, and that can tip a ReLU over.
    slack = 1e-10 if one.dtype == torch.float64 else 2e-2 if one.numel() > 1 else 1e-4
    return bool((one - other).norm() <= slack * one.norm())


class _Notes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing the compiler, only to turn it off, takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # a literal that is written to must start afresh
            func = torch.ops.aten.clone.default
        result = func(*args, **(kwargs or {}))
        self.kernels.append(Kernel(func, args, kwargs or {}, result))
        return result


class _Exports(TorchFunctionMode):
    """Notes the tensors whose memory Python reads without any kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in ("tolist", "numpy", "__array__", "__dlpack__", "tensor"):
            self.storages |= {storage_of(item): item for item in leaves(args) if isinstance(item, Tensor)}
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Written:
    identity: int
    version: int


def python_state(owners: Sequence[Any]) -> list[Any]:
    """The plain values that some callables can reach, and the state of Python's and NumPy's generators."""
    legacy: Any = np.random.get_state()
    found: list[Any] = [random.getstate(), legacy[1].tobytes(), legacy[2]]
    met: set[int] = set()

    def visit(item: Any, depth: int) -> None:
        if isinstance(item, int | float | str | None):
            found.append(repr(item))
        elif isinstance(item, Tensor):
            found.append(_Written(id(item), 0 if item.is_inference() else item._version))
        elif isinstance(item, np.random.Generator):
            found.append(repr(item.bit_generator.state))
        elif id(item) not in met and depth:
            met.add(id(item))
            parts = _parts(item)
            found.append(len(parts))
            for part in parts[:64]:
                visit(part, depth - 1)

    for owner in owners:
        visit(owner, 4)
    return found


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict | list | tuple | set):
        return list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, torch.nn.Module):  # its weights and buffers are stood in for
        return [*(part for name, part in vars(item).items() if name[0] != "_" and name != "training"), *item.children()]
    if hasattr(item, "__func__"):
        return [item.__self__, item.__func__]
    if isinstance(item, type(_parts)):
        cells = []
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # a name that is not bound yet
                cells.append(cell.cell_contents)
        return [*cells, *(item.__defaults__ or ()), *map(item.__globals__.get, item.__code__.co_names)]
    return [] if isinstance(item, type | type(torch)) else list(getattr(item, "__dict__", {}).values())
