"""Classes of torch operation, by name. An operation that is in none of them is still recorded and replayed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Questions about a tensor whose answer cannot steer the model. `_is_all_true` serves torch's validation, which raises.
METADATA = _names("""
    shape size dim ndim ndimension numel nelement dtype device layout stride len requires_grad requires_grad_ grad_fn
    is_leaf is_floating_point is_complex is_contiguous is_cuda is_sparse is_meta is_nested is_mps is_mkldnn _cdata
    _version data_ptr untyped_storage storage_offset element_size hash repr format names result_type set
    _is_all_true
""")

# A value leaves torch, so what follows may depend on it in ways that no graph shows.
ESCAPES = _names("""
    item bool_ int_ float_ index tolist numpy array contains equal allclose is_nonzero tensor nonzero unique
""")

# The position of the operand that lends only its shape or its dtype.
SHAPE_ONLY = dict.fromkeys(
    _names("""
        zeros_like ones_like full_like empty_like rand_like randn_like new_zeros new_ones new_full new_empty new_tensor
        new
    """),
    0,
) | dict.fromkeys(_names("type_as expand_as view_as reshape_as to"), 1)

COPIES = _names("clone contiguous detach data to type_as float double as_tensor cpu")
ELEMENTWISE = COPIES | _names("""
    add radd sub rsub mul rmul div rdiv true_divide pow rpow neg abs sqrt rsqrt square reciprocal exp expm1 log log1p
    log2 log10 softplus sigmoid special_expit log_sigmoid logit tanh sin cos relu leaky_relu elu gelu silu clamp clip
    clamp_min clamp_max maximum minimum where masked_fill lgamma xlogy logaddexp eq ne lt le gt ge and or xor invert
    logical_and logical_or logical_not long int bool floor round sign remainder floordiv
""")
STEPS = _names("eq ne lt le gt ge long int bool floor ceil round trunc sign argmax argmin bucketize searchsorted")
BROADCASTS = _names("expand expand_as broadcast_to")
RESHAPES = _names("reshape view view_as reshape_as unsqueeze squeeze flatten unflatten")
REARRANGEMENTS = _names("getitem transpose permute movedim swapaxes T mT t select diagonal")
VIEWS = RESHAPES | REARRANGEMENTS
SELECTIONS = _names("""
    narrow index_select gather take take_along_dim repeat repeat_interleave tile flip roll diag diag_embed tril triu
    pad stack cat concat concatenate hstack vstack unbind split chunk output
""")

# Operations on this many trailing dimensions of each operand, the leading ones being a batch.
TRAILING = {
    "one_hot": 0,
    "diag_embed": 1,
    **dict.fromkeys(_names("linalg_cholesky cholesky linalg_inv inverse linalg_solve_triangular tril triu"), 2),
}
# Operations along the dimensions named by an argument, with its position.
ALONG = dict.fromkeys(_names("sum mean prod logsumexp softmax log_softmax cumsum flip"), 1) | {"take_along_dim": 2}

JOINS = _names("stack cat")

PRODUCTS = _names("matmul rmatmul mm mv bmm dot linear einsum tensordot")
# Operations that refuse integers or bools, although any user would read them as numbers.
NEED_FLOATS = PRODUCTS | _names("""
    mean std var quantile nanmean cov cdist norm linalg_norm linalg_vector_norm conv1d conv2d layer_norm batch_norm
    binary_cross_entropy_with_logits binary_cross_entropy softmax log_softmax softplus linalg_solve linalg_lstsq
""")
LOGICAL = _names("invert and or xor")
NEED_FLAGS = LOGICAL | _names("where masked_fill")
# The position of the operand that must be whole numbers.
NEED_INDICES = {
    "getitem": 1,
    "setitem": 1,
    "assign": 1,  # a setitem, as the tape keeps it
    "gather": 2,
    "index_select": 2,
    "take": 1,
    "take_along_dim": 1,
    "one_hot": 0,
    "embedding": 0,
}


@functools.lru_cache(maxsize=4096)
def name_of(function: Callable) -> str:
    """One name for `torch.add`, `Tensor.add` and `Tensor.__add__`. `bool(x)` is "bool_", apart from `x.bool()`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
    if name in ("__bool__", "__int__", "__float__"):
        return name.strip("_") + "_"
    return name.strip("_") if name.startswith("__") else name


def is_in_place(name: str) -> bool:
    """Whether the operation writes into its first argument."""
    return name in ("setitem", "iand", "ior") or (name.endswith("_") and name not in ESCAPES)


def untouched(index: Any, rank: int) -> int:
    """How many first dimensions an index of integers and slices takes whole; 0 for any other index."""
    items = index if type(index) is tuple else (index,)
    if not all(item is ... or type(item) in (int, slice) for item in items):
        return 0
    count = 0
    for item in items:
        if item is not ... and item != slice(None):
            break
        count += rank - len(items) + 1 if item is ... else 1
    return count


def core_ranks(name: str, args: tuple, kwargs: dict, tensors: list[Tensor]) -> dict[int, int] | None:
    """For an operation on a batch, how many trailing dimensions it needs whole, by the `id` of each tensor."""
    count, rank = len(args) + len(kwargs), tensors[0].dim()
    if name in ELEMENTWISE and (name != "where" or count == 3):
        core = 0
    elif name in TRAILING and (name, count > 1) not in (("diag_embed", True), ("one_hot", False)):
        core = TRAILING[name]
    elif name == "pad" and kwargs.get("mode", "constant") == "constant" and len(args) == 2:
        core = len(args[1]) // 2
    elif name in ALONG or name in JOINS:
        position = ALONG.get(name, 1)
        dims = args[position] if len(args) > position else kwargs.get("dim")
        dims = dims if isinstance(dims, tuple | list) else [dims]
        if not dims or not rank or not all(type(dim) is int for dim in dims):
            return None
        core = rank - min(dim % (rank + (name == "stack")) for dim in dims)
    elif name in ("linear", "matmul") and len(args) > 1 and args[0] is not args[1]:
        if args[1].dim() <= 2:
            return {id(tensor): tensor.dim() for tensor in tensors} | {id(args[0]): 1}
        return dict.fromkeys(map(id, tensors), 2) if rank >= 2 else None
    else:
        return None
    return dict.fromkeys(map(id, tensors), core)


def safe_log(value: Tensor) -> Tensor:
    """A logarithm whose -inf, the mark of an impossible state, passes back no gradient instead of NaN."""
    return torch.where(value == 0, 0, value).log()
