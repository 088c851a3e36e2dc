"""Run a model in one floating-point type, with each tensor cast by the use that is made of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import operations
from .graph import leaves, map_leaves, operands_of

_WHOLE_GAP = -(2**63)


def is_gap(value: Tensor) -> Tensor:
    """Where a value is missing: NaN, or what the model made of one by `.long()`."""
    return value == _WHOLE_GAP if value.dtype == torch.long else value.isnan()


class Casting(TorchFunctionMode):
    """Cast float operands to `dtype`, integers used as numbers to floats, and indices and conditions to their types.

    `substitutes` maps `id(tensor)` to a stand-in: that is how an `nn.Module` runs at values that it does not hold.
    Operations purely in the default dtype are left in it, so that new parameters keep the type the user gave them.
    """

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.dtype = dtype
        self.substitutes: dict[int, Tensor] = {}
        self.was_needed = False  # whether any operation would have gone otherwise without this mode
        self._kept = {dtype, torch.long, torch.bool}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = operations.name_of(func)
        if name in operations.METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.dispatch(name, func, args, kwargs or {})

    def dispatch(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Cast the operands, then apply the operation."""
        if self.substitutes:
            self.was_needed = True
            args, kwargs = map_operands(lambda item: self.substitutes.get(id(item), item), args, kwargs)
        items = operands_of(args, kwargs)
        types = {item.dtype for item in items if isinstance(item, Tensor)}
        named = [item for item in items if type(item) is torch.dtype]
        if name in operations.NEED_INDICES and len(args) > (position := operations.NEED_INDICES[name]):
            args = self._with_indices(name, args, position)
        elif name in operations.NEED_FLAGS and types != {torch.bool}:
            args = self._with_flags(name, func, args)
        elif name == "long" or (name == "to" and torch.long in named):
            args = (self._with_whole_gaps(args[0]), *args[1:])
        if self.dtype in types or torch.get_default_dtype() == self.dtype:
            if name == "float":
                func, args, self.was_needed = Tensor.to, (args[0], self.dtype), True
            numeric = name in operations.NEED_FLOATS or (name in ("sub", "rsub") and torch.bool in types)
            if torch.float32 in named or not types <= ({self.dtype} if numeric else self._kept):
                target = args[:1] if operations.is_in_place(name) else ()
                args, kwargs = map_operands(lambda item: self._as_float(item, numeric), args[len(target) :], kwargs)
                args, self.was_needed = target + args, True
        return self.apply(name, func, args, kwargs)

    def apply(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Run an operation whose operands have been cast."""
        return func(*args, **kwargs)

    def _cast(self, func: Callable, *args: Any) -> Tensor:
        self.was_needed = True
        return self.apply(func.__name__, func, args, {})

    def _as_float(self, item: Any, numeric: bool) -> Any:
        if isinstance(item, Tensor) and item.dtype != self.dtype and (numeric or item.is_floating_point()):
            return self._cast(Tensor.to, item, self.dtype)
        return self.dtype if item is torch.float32 else item

    def _with_whole_gaps(self, tensor: Tensor) -> Tensor:
        """What NaN becomes as an integer depends on the processor; this makes it a mark that `is_gap` knows."""
        has_gaps = tensor.is_floating_point() and tensor.sum().isnan()
        return self._cast(Tensor.nan_to_num, tensor, float(_WHOLE_GAP)) if has_gaps else tensor

    def _with_flags(self, name: str, func: Callable, args: tuple) -> tuple:
        """Numbers as bools, where torch would refuse them: a boolean column is numbers once it is in a matrix."""
        if name in operations.LOGICAL:
            has_floats = any(isinstance(item, Tensor) and item.is_floating_point() for item in args)
            return tuple(map(self._as_flag, args)) if has_floats else args
        position = 0 if func is torch.where else 1
        if len(args) < 2:  # `torch.where(x)` lists the entries that are not 0
            return args
        return (*args[:position], self._as_flag(args[position]), *args[position + 1 :])

    def _as_flag(self, item: Any) -> Any:
        if not isinstance(item, Tensor) or item.dtype == torch.bool:
            return item
        _refuse(item, (item != 0) & (item != 1), "a condition", "0 or 1; compare it first, as in `column == 1`")
        return self._cast(Tensor.bool, item)

    def _with_indices(self, name: str, args: tuple, position: int) -> tuple:
        index = args[position : position + 1]
        if isinstance(index[0], str):
            raise ValueError(
                f"the model asks for the column {index[0]!r}, but a DataFrame reaches it as one tensor. "
                "Pass `dict(frame)` to have a tensor for each column."
            )
        if not (columns := [item for item in leaves(index) if isinstance(item, Tensor) and item.is_floating_point()]):
            return args
        if name in ("getitem", "setitem"):
            self._index_with(args[0], index[0], columns)
        return (*args[:position], *map_leaves(self._as_index, index), *args[position + 1 :])

    def _index_with(self, table: Tensor, index: Any, columns: list[Tensor]) -> None:
        """Called before the floats in `table[index]` are taken as positions."""

    def _as_index(self, item: Any) -> Any:
        if not (isinstance(item, Tensor) and item.is_floating_point()):
            return item
        rule = "a whole number; to leave a label open, pass it as `obs=` and index with what `pyro.sample` returns"
        _refuse(item, item != item.round(), "an index", rule)
        return self._cast(Tensor.long, item)


class Uncast(Casting):
    """In place of a `Casting` that is known to have nothing to do. Even an idle mode doubles the cost of a loop."""

    def __enter__(self) -> "Uncast":
        return self

    def __exit__(self, *_: Any) -> None:
        pass


def refuse_mask_of_numbers(table: Tensor, index: Any, column: Tensor) -> None:
    """Raise if a column of floats in `table[index]` would serve as a mask too, and so may have been one."""
    if column.numel() < 2 or column.shape[0] not in table.shape or ((column != 0) & (column != 1)).any():
        return

    def flags(item: Any) -> Any:
        if item is column:
            return column.bool()
        return torch.zeros((), dtype=torch.long) if isinstance(item, Tensor) and item.is_floating_point() else item

    try:
        torch.empty(()).expand(table.shape)[map_leaves(flags, (index,))[0]]
    except IndexError:
        return
    raise ValueError(
        f"the model indexes a tensor of shape {tuple(table.shape)} with as many numbers, all 0 or 1. That is what a "
        "boolean column becomes beside numeric columns. To select the rows where it is true, write `x[column == 1]`; "
        "to pick entry 0 or 1, write `x[column.long()]`."
    )


def _refuse(column: Tensor, bad: Tensor, use: str, rule: str) -> None:
    if bad.any():
        row = int(torch.atleast_1d(bad).nonzero()[0, 0])
        raise ValueError(
            f"a column that the model uses as {use} holds {column[bad][0].item()} in row {row}. "
            f"{use.capitalize()} must be {rule}."
        )


def map_operands(function: Callable[[Any], Any], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Positional and keyword arguments, with `function` applied to their leaves."""
    if kwargs:
        kwargs = dict(zip(kwargs, map_leaves(function, tuple(kwargs.values())), strict=True))
    return map_leaves(function, args), kwargs
