"""Kernels that give the same result as torch's first choice, in less time."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# From this many multiplications on, a float32 product goes to oneDNN. MKL uses AVX-512 on some makers' chips only.
LARGE_PRODUCT = 4_000_000
_ARITHMETIC = {"add", "sub", "mul", "div"}
# These methods take their operator's own arguments, and on small tensors half its time.
_METHODS = _ARITHMETIC | {"neg", "pow", "exp", "log", "sum", "gather", "scatter_add", "mm", "addmm"}
_METHODS |= {"t", "view", "expand", "squeeze", "unsqueeze", "select", "permute"}


def quicker(op: Any, args: tuple, kwargs: dict) -> tuple[Any, tuple]:
    """A callable for the operator, and its arguments. The choice follows from shapes alone, so a fit is repeatable."""
    if op is aten.index.Tensor and _picks_rows(*args):
        return _rows_of, (args[0], args[1][0])
    if op in (aten.mm.default, aten.addmm.default) and not kwargs and _suits_onednn(*args[::-1]):
        return _product, args[::-1]
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or name not in _METHODS or not isinstance(args[0], Tensor) or "out" in kwargs:
        return op._op, args
    if name in _ARITHMETIC and len(args) == 2 and isinstance(args[1], int | float) and args[0].is_floating_point():
        args = args[0], torch.tensor(args[1], dtype=args[0].dtype)  # else it is made anew at each call
    return getattr(Tensor, name), args


def _picks_rows(table: Tensor, indices: list) -> bool:
    index = indices[0]
    return (
        len(indices) == 1
        and index.dim() == 1
        and index.dtype == torch.long
        and table.dim() > 1
        and table.is_contiguous()
    )


def _rows_of(table: Tensor, index: Tensor) -> Tensor:
    try:
        return table.index_select(0, index)
    except (IndexError, RuntimeError):  # it takes no negative index
        return table[index]


def _suits_onednn(right: Tensor, left: Tensor, bias: Tensor | None = None) -> bool:
    return (
        right.dtype == torch.float32
        and right.is_cpu
        and len(left) * right.numel() >= LARGE_PRODUCT
        and (right.is_contiguous() or right.t().is_contiguous())
        and (bias is None or (bias.shape == right.shape[1:] and bias.is_contiguous()))
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def _product(right: Tensor, left: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")
