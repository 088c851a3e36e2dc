"""Parameters in Pyro's global param store."""

from collections.abc import Iterable

import pyro
import torch
from torch import Tensor
from torch.distributions import transform_to

from .sites import Parameter


def stored(parameter: Parameter, dtype: torch.dtype) -> Parameter:
    """A latent that has the role of a parameter, kept in the store under its site's name. A value there wins."""
    if parameter.leaf is not None:
        return parameter
    store = pyro.get_param_store()
    store.setdefault(parameter.name, parameter.value.to(dtype, copy=True), parameter.constraint)
    return Parameter(parameter.name, parameter.value, store._constraints[parameter.name], store._params[parameter.name])


def still_stored(parameters: Iterable[Parameter]) -> bool:
    """Whether the store still holds these very leaves. A module holds its own."""
    leaves = pyro.get_param_store()._params
    return all(isinstance(item.leaf, torch.nn.Parameter) or leaves.get(item.name) is item.leaf for item in parameters)


def current(parameter: Parameter) -> Tensor:
    """The constrained value of the leaf, in float64."""
    assert parameter.leaf is not None
    return transform_to(parameter.constraint)(parameter.leaf.detach().to(torch.float64, copy=True))
