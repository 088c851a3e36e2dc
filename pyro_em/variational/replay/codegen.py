"""Turn a list of torch kernels into one straight-line Python function, without the constant and the unused ones."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...program.casting import map_operands
from ...program.graph import leaves
from .substitutes import quicker

aten = torch.ops.aten


class Astray(Exception):
    """A replay met a value or a shape that would have sent the function down another path."""


def storage_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return tensor.untyped_storage()._cdata


def _tensors(*items: Any) -> list[Tensor]:
    return [item for item in leaves(items) if isinstance(item, Tensor)]


@dataclass(eq=False)
class Kernel:
    """One call of a torch operator. It keeps its tensors alive, so that their identities stay unique."""

    op: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any

    @cached_property
    def reads(self) -> list[Tensor]:
        return _tensors(*self.args, *self.kwargs.values())

    @cached_property
    def makes(self) -> list[Tensor]:
        return _tensors(self.result)

    @cached_property
    def writes(self) -> set[int]:
        """The storages that it changes in place."""
        if not self.op._schema.is_mutable and "batch_norm" not in self.op.__name__:
            return set()
        formal = self.op._schema.arguments
        given = dict(zip((item.name for item in formal), self.args, strict=False)) | self.kwargs
        names = [item.name for item in formal if item.alias_info and item.alias_info.is_write]
        if "batch_norm" in self.op.__name__ and given.get("training"):  # its schema does not own up to this
            names += ["running_mean", "running_var"]
        return set(map(storage_of, _tensors(*map(given.get, names))))

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def sized_by_values(self) -> bool:
        if self.op is aten.index.Tensor:
            return any(index.dtype == torch.bool for index in self.reads[1:])
        return torch.Tag.dynamic_output_shape in self.op.tags


def compile_kernels(
    kernels: list[Kernel],
    inputs: Sequence[Tensor],
    state: Sequence[Tensor],
    outputs: Sequence[Tensor],
    exported: Collection[int],
) -> Callable[..., list[Tensor]] | None:
    """A function of `inputs` that repeats the kernels; None if values that vary reached Python without a kernel."""
    written = set().union(*(kernel.writes for kernel in kernels))
    lasting = written | set(map(storage_of, state))
    varying = {storage_of(tensor) for tensor in inputs} | lasting
    known = set(map(id, inputs))
    live = []
    for kernel in kernels:
        if kernel.is_random or not varying.isdisjoint(map(storage_of, kernel.reads + kernel.makes)):
            if any(id(item) not in known and storage_of(item) in varying - lasting for item in kernel.reads):
                return None  # an alias that no kernel made
            varying.update(map(storage_of, kernel.makes))
            known.update(map(id, kernel.makes))
            live.append(kernel)
    if not varying.isdisjoint(exported):
        return None
    live, outputs = _without_repeated_views(live, outputs, written)
    return _Source(inputs).function(_needed(live, outputs, state), outputs)


def _without_repeated_views(
    kernels: list[Kernel], outputs: Sequence[Tensor], written: Collection[int]
) -> tuple[list[Kernel], list[Tensor]]:
    """Where views lead back to a tensor that is at hand, such as by `unsqueeze` and then `squeeze`, use that one."""
    at_hand: dict[tuple, Tensor] = {}
    earlier: dict[int, Tensor] = {}
    kept = []
    for kernel in kernels:
        if not earlier.keys().isdisjoint(map(id, kernel.reads)):
            args, kwargs = map_operands(lambda item: earlier.get(id(item), item), kernel.args, kernel.kwargs)
            kernel = Kernel(kernel.op, args, kwargs, kernel.result)
        if kernel.op.is_view and isinstance(view := kernel.result, Tensor) and storage_of(view) not in written:
            at_hand.setdefault(_layout(kernel.args[0]), kernel.args[0])
            if (same := at_hand.setdefault(_layout(view), view)) is not view:
                earlier[id(view)] = same
                continue
        kept.append(kernel)
    return kept, [earlier.get(id(output), output) for output in outputs]


def _layout(tensor: Tensor) -> tuple:
    strides = tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, strides, reading


def _needed(kernels: list[Kernel], outputs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Kernel]:
    """The kernels behind the outputs, the state and the guards. Random ones stay, to keep the stream of noise."""
    tensors, storages = set(map(id, outputs)), set(map(storage_of, [*outputs, *state]))
    kept = []
    for kernel in reversed(kernels):
        guards = not kernel.makes or kernel.sized_by_values
        if guards or kernel.is_random or kernel.writes & storages or not tensors.isdisjoint(map(id, kernel.makes)):
            tensors.update(map(id, kernel.reads))
            storages.update(map(storage_of, kernel.reads))
            kept.append(kernel)
    return kept[::-1]


class _Source:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.names = {id(tensor): f"input_{position}" for position, tensor in enumerate(inputs)}
        self.header = f"def replay({', '.join(self.names.values())}):"
        self.constants: dict[str, Any] = {"Astray": Astray}
        self.last_use: dict[str, int] = {}
        self.lines: list[str] = []

    def function(self, kernels: list[Kernel], outputs: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        for kernel in kernels:
            self.lines.append(self._statement(kernel))
        last = f"return {self._spell(list(outputs))}"
        for name, position in self.last_use.items():  # freed memory is reused while it is still in cache
            if position < len(self.lines):
                self.lines[position] += f"\n    del {name}"
        exec(compile("\n    ".join([self.header, *self.lines, last]), "<replay>", "exec"), self.constants)
        return self.constants.pop("replay")

    def _statement(self, kernel: Kernel) -> str:
        op, args = quicker(kernel.op, kernel.args, kernel.kwargs)
        spelled = [*map(self._spell, args), *(f"{key}={self._spell(item)}" for key, item in kernel.kwargs.items())]
        call = f"{self._spell(op)}({', '.join(spelled)})"
        if not kernel.makes:
            return f"if {call} != {self._spell(kernel.result)}: raise Astray"
        parts = [kernel.result] if isinstance(kernel.result, Tensor) else kernel.result
        names = [f"value_{len(self.lines)}_{position}" for position in range(len(parts))]
        self.names |= {id(part): name for part, name in zip(parts, names, strict=True) if part is not None}
        statement = f"{', '.join(names)}{'' if isinstance(kernel.result, Tensor) else ','} = {call}"
        if kernel.sized_by_values:
            statement += f"\n    if {names[0]}.shape != {tuple(parts[0].shape)}: raise Astray"
        return statement

    def _spell(self, item: Any) -> str:
        if isinstance(item, Tensor) and id(item) in self.names:
            self.last_use[self.names[id(item)]] = len(self.lines)
            return self.names[id(item)]
        if type(item) in (list, tuple) and _tensors(item):
            return f"[{', '.join(map(self._spell, item))}]"
        name = f"constant_{len(self.constants)}"
        self.constants[name] = item
        return name
