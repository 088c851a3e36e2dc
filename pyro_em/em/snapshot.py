"""Everything that a model can reach from Python, as plain values. While that stays the same, so does its run."""

import functools
import sys
import types
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import threads
from ..kernels.checksum import checksum
from ..program import Call

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"torch", "pyro", "numpy", "pandas", "scipy"}
_ATOMS = int, float, complex, str, bytes, range, slice, type(None), np.generic, torch.dtype, torch.device
_COLLECTIONS = tuple, list, set, frozenset
_MOST_OBJECTS = 100_000


class _Opaque(Exception):
    """An object whose state cannot be seen."""


def snapshot(call: Call, fitted: Collection[Tensor]) -> list | None:
    """None if the model reaches something that cannot be looked into. The values of `fitted` do not count."""
    found: list = [torch.get_default_dtype()]
    seen = {id(leaf): (-1 - place, leaf) for place, leaf in enumerate(fitted)}  # held, so that no id is reused
    pending: list = [call.model, call.args, dict(call.kwargs), dict(call.subsamples)]
    try:
        while pending:
            item = pending.pop()
            if isinstance(item, _ATOMS):
                found.append((type(item), item))
            elif id(item) in seen:
                found.append(seen[id(item)][0])
            elif len(seen) > _MOST_OBJECTS:
                return None
            else:
                seen[id(item)] = len(seen), item
                own, parts = _opened(item)
                found.append((type(item), own, len(parts)))
                pending += parts
    except (_Opaque, ValueError):  # the latter for a variable that is not yet assigned
        return None
    return found


@functools.cache
def _is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES


def _opened(item: Any) -> tuple[Any, list]:
    """What an object is itself, and the objects that it refers to."""
    if isinstance(item, Tensor):
        return (item.shape, item.dtype, checksum(item.numpy(force=True), threads.available())), []
    if isinstance(item, np.ndarray) and item.dtype != object:
        return (item.shape, item.dtype, checksum(item, 1)), []
    if isinstance(item, _COLLECTIONS):
        return None, list(item)
    if isinstance(item, dict):
        return None, [*item, *item.values()]
    if isinstance(item, types.MethodType):
        return None, [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return None, [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        names = frozenset() if _is_library(item.__globals__.get("__name__")) else _names(item.__code__)
        used = [item.__globals__[name] for name in sorted(names & item.__globals__.keys())]
        used += [cell.cell_contents for cell in item.__closure__ or ()]
        modules = [each for each in used if isinstance(each, types.ModuleType) and not _is_library(each.__name__)]
        used += [vars(module)[name] for module in modules for name in sorted(names & vars(module).keys())]
        return item.__code__, [*used, item.__defaults__, item.__kwdefaults__, vars(item)]
    if isinstance(item, type):
        own = {} if _is_library(item.__module__) else vars(item)
        parts = [part for name, part in own.items() if not name.startswith("__") or callable(part)]
        return item, [*parts, *item.__bases__[: len(own)]]
    if isinstance(item, types.ModuleType | types.BuiltinFunctionType):
        return item, []
    if isinstance(item, property | staticmethod | classmethod):
        return None, [item.fget if isinstance(item, property) else item.__func__]
    if not hasattr(item, "__dict__") or getattr(item, "__slots__", None):
        raise _Opaque
    return None, [type(item), vars(item)]


@functools.lru_cache(maxsize=256)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)
