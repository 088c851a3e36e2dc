"""Run a model at many values at once, under `vmap`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import operations
from .casting import Casting
from .graph import leaves


class Refreshing(Casting):
    """Casting that can bring what a model computed from some tensors before its loop up to date with them.

    It never looks at values, which `vmap` forbids: the data have been checked, and draws need not be.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._derived = {id(tensor): tensor for tensor in tensors}
        self._steps: list[tuple] = []

    def apply(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        result = args[0].detach() if name == "data" else func(*args, **kwargs)  # `vmap` forbids that too
        if self._derived and isinstance(result, Tensor) and any(id(item) in self._derived for item in leaves(args)):
            fresh = id(result) not in self._derived and not result._is_view() and not operations.is_in_place(name)
            self._derived[id(result)] = result
            if fresh and name not in operations.VIEWS | operations.BROADCASTS and result.numel() > 1:
                self._steps.append((result, func, args, kwargs))
        return result

    def refresh(self) -> None:
        """The first call ends the recording."""
        self._derived = {}
        for result, func, args, kwargs in self._steps:
            result.copy_(func(*args, **kwargs))

    def _with_whole_gaps(self, tensor: Tensor) -> Tensor:
        return tensor.nan_to_num() if tensor.is_floating_point() else tensor

    def _as_index(self, item: Any) -> Any:
        return item.long() if isinstance(item, Tensor) and item.is_floating_point() else item


def mapped(
    function: Callable[[dict[str, Tensor]], dict[Any, Tensor]], inputs: Mapping[str, Tensor], randomness: str = "same"
) -> dict[Any, Tensor]:
    """Apply `function` along the first dimension of `inputs`: under `vmap` where that works, else one by one."""
    count = len(next(iter(inputs.values()))) if inputs else 1
    if count > 1:
        with suppress(RuntimeError), warnings.catch_warnings():  # a fault of the model's own recurs below
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(function, randomness=randomness)(dict(inputs))
    results = [function({name: values[index] for name, values in inputs.items()}) for index in range(count)]
    if count == 1:
        return {key: value.unsqueeze(0) for key, value in results[0].items()}
    return {key: torch.stack([result[key] for result in results]) for key in results[0]}


class FreshNoise(TorchFunctionMode):
    """Let samplers that fill a blank tensor draw anew for each entry of a `vmap`. `zero` is batched by that map."""

    FILLS = frozenset({"normal_", "uniform_", "exponential_", "cauchy_"})

    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self.zero = zero

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in self.FILLS:
            args = (args[0] + self.zero.to(args[0].dtype), *args[1:])
        elif func is torch.binomial:  # it sizes its result by the counts alone
            args = (args[0] + torch.zeros_like(args[1]), *args[1:])
        return func(*args, **(kwargs or {}))
