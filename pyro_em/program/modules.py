"""Put the `nn.Module`s that a model calls in the right mode, without being told which they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


@contextmanager
def module_mode(training: bool, *owners: Any) -> Iterator[list[Module]]:
    """Set dropout and batch norm in every module that is called, and yield the list of those met.

    `owners` are callables whose own modules count too, for those that are run through `.forward` and so go unseen.
    """
    met: list[Module] = []
    before: dict[int, bool] = {}

    def meet(module: Module, *_: Any) -> None:
        if id(module) not in before:
            before[id(module)] = module.training
            met.append(module)
            frozen = (weights := list(module.parameters())) and not any(weight.requires_grad for weight in weights)
            module.training = training and (module.training or not frozen)

    for owner in (getattr(owner, "__self__", owner) for owner in owners):
        for module in owner.modules() if isinstance(owner, Module) else ():
            meet(module)
    handle = torch.nn.modules.module.register_module_forward_pre_hook(meet)
    try:
        yield met
    finally:
        handle.remove()
        for module in met:
            module.training = before[id(module)]


class Buffers:
    """A copy of some modules' buffers, such as batch norm's running statistics, that can stand in for theirs."""

    def __init__(self, modules: list[Module], dtype: torch.dtype, values: Mapping[str, Tensor] | None = None) -> None:
        self.places = [(module, name) for module in modules for name, _ in module.named_buffers(recurse=False)]
        self.values = {}
        for index, (module, name) in enumerate(self.places):
            key = f"{index} {name}"
            value = (values or {}).get(key, getattr(module, name)).detach()
            self.values[key] = value.to(dtype if value.is_floating_point() else value.dtype, copy=True)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the modules read and update the copy."""
        own = [getattr(module, name) for module, name in self.places]
        self._install(list(self.values.values()))
        try:
            yield
        finally:
            self._install(own)

    def write(self) -> None:
        """Give the modules these values for good."""
        for (module, name), value in zip(self.places, self.values.values(), strict=True):
            getattr(module, name).copy_(value)

    def _install(self, tensors: list[Tensor]) -> None:
        for (module, name), tensor in zip(self.places, tensors, strict=True):
            module._buffers[name] = tensor
