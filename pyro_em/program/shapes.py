"""Shapes, and tensors without their repeats."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform


def compact(tensor: Tensor) -> Tensor:
    """A view with size 1 along every dimension that only repeats itself."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def without_repeats(tensor: Tensor, dims: int) -> Tensor:
    """A view with size 1 along each of the first `dims` dimensions where the values are all the same."""
    for dim in range(dims):
        if tensor.shape[dim] > 1 and torch.equal(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor)):
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def free_shape(transform: Transform, shape: tuple[int, ...]) -> tuple[int, ...]:
    """As `transform.inverse_shape`, which imports SymPy even for a map of single numbers."""
    return transform.inverse_shape(shape) if transform.codomain.event_dim else shape


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As `torch.broadcast_shapes`, which is slow and imports SymPy. Shapes that clash raise `ValueError`."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] not in (1, result[dim]):
                raise ValueError(f"shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)
