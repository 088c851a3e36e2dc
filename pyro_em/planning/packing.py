"""Parameters as one unconstrained vector."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import transform_to

from ..program import Parameter

_EDGE = 800.0  # stands for an infinite logarithm: its exponential is exactly 0 too


class Packing:
    """Pyro's own transforms, for a batch of values. Some coordinates are spare, as the softmax's common shift is."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.transforms = {name: transform_to(item.constraint) for name, item in parameters.items()}
        # `inverse_shape` would import SymPy, which takes longer than a small fit.
        self.shapes = {name: self.transforms[name].inv(item.value).shape for name, item in parameters.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size = sum(self.sizes)

    def pack(self, params: Mapping[str, Tensor], starts: int) -> Tensor:
        """From constrained values with a first dimension of starts to (starts, size)."""
        parts = [transform.inv(params[name]).reshape(starts, -1) for name, transform in self.transforms.items()]
        return torch.cat([torch.empty(starts, 0, dtype=torch.float64), *parts], 1).nan_to_num(math.nan, _EDGE, -_EDGE)

    def unpack(self, free: Tensor) -> dict[str, Tensor]:
        """The inverse of `pack`."""
        parts = zip(self.shapes.items(), free.split(self.sizes, 1), strict=True)
        return {name: self.transforms[name](part.reshape(len(free), *shape)) for (name, shape), part in parts}
