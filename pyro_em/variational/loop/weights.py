"""The unconstrained tensors that a fit moves."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from ...program import Parameter
from ...program.sites import base_constraint

# Where a start on a boundary is put, on a log scale: near enough to cost nothing, and far enough to have a gradient.
EDGE = 20.0


class Weights:
    """A leaf for each free parameter. Names for one and the same weight of a module share theirs."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        start: Mapping[str, Tensor],
        held: Collection[str],
        dtype: torch.dtype,
        state: Sequence[Tensor] = (),
    ) -> None:
        self.parameters, self.leaves, self.held = parameters, dict[str, Tensor](), dict[str, Tensor]()
        self._first: dict[str, str] = {}
        owners: dict[int, str] = {}
        for name, item in parameters.items():
            self._first[name] = name if item.leaf is None else owners.setdefault(id(item.leaf), name)
            value = start.get(name, item.value)
            if self._first[name] in held:
                self.held[name] = value
            elif self._first[name] == name:
                free = self._free(name, value)
                self.leaves[name] = free.to(dtype, copy=True, memory_format=torch.contiguous_format).requires_grad_()
        self.state = [*self.leaves.values(), *state]  # all that changes as the fit runs

    def values(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Every parameter, constrained. With a `dtype` they are copies of that type, apart from the graph."""
        leaves = self.leaves
        if dtype is not None:
            leaves = {name: leaf.detach().to(dtype, copy=True) for name, leaf in leaves.items()}
        own = {name: transform_to(self.parameters[name].constraint)(leaf) for name, leaf in leaves.items()}
        return {name: self.held[name] if name in self.held else own[first] for name, first in self._first.items()}

    def set(self, values: Mapping[str, Tensor]) -> None:
        """Move the free ones among these parameters to the given constrained values."""
        for name in values.keys() & self.leaves.keys():
            self.leaves[name].detach().copy_(self._free(name, values[name]))

    def _free(self, name: str, value: Tensor) -> Tensor:
        constraint = self.parameters[name].constraint
        free = transform_to(constraint).inv(value).nan_to_num(0.0, EDGE, -EDGE)
        bounded = constraint is constraints.simplex or hasattr(base_constraint(constraint), "upper_bound")
        return free.clamp(-EDGE, EDGE) if bounded else free

    def snapshot(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self.state]

    def restore(self, snapshot: Sequence[Tensor]) -> None:
        for tensor, saved in zip(self.state, snapshot, strict=True):
            tensor.detach().copy_(saved)
