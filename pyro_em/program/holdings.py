"""The tensors that a distribution is made of."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from pyro.ops.gaussian import AffineNormal, Gaussian
from torch import Tensor

_HOLDERS = torch.distributions.Distribution, torch.distributions.Transform, Gaussian, AffineNormal
_LEAVES = {Tensor, torch.Size, bool, int}


def parts_of(item: Any) -> dict[Any, Any] | None:
    """What a distribution, a transform or a container is made of; None for anything else."""
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size):
        return dict(enumerate(item))
    if isinstance(item, torch.nn.Module):
        return dict(item.named_parameters())
    if not isinstance(item, _HOLDERS):
        return None
    inverse = isinstance(item, torch.distributions.transforms._InverseTransform)
    return {key: part for key, part in vars(item).items() if key != "_cached_x_y" and (inverse or key != "_inv")}


def holdings(item: Any, path: str = "") -> dict[str, Any]:
    """The tensors, plain values and types that make up a distribution, through its parts and transforms."""
    found = {f"{path}.type": type(item)}
    for key, part in (parts_of(item) or {}).items():
        own = f"{path}.{key}" if path else str(key)
        found |= {own: part} if type(part) in _LEAVES or parts_of(part) is None else holdings(part, own)
    return found


def with_holdings(item: Any, change: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """A copy of a distribution, with each tensor that `holdings` lists replaced."""
    parts = parts_of(item)
    if parts is None or isinstance(item, torch.nn.Module):
        return change(path, item) if isinstance(item, Tensor) else item
    parts = {key: with_holdings(part, change, f"{path}.{key}" if path else str(key)) for key, part in parts.items()}
    if isinstance(item, list | tuple):
        return type(item)(parts.values())
    result = copy.copy(item)
    vars(result).update(parts)
    return result
