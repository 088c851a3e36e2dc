"""Turn data as users hold it into float64, int64 or bool tensors of our own."""

import numbers
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


class TextError(ValueError):
    """An array holds something that is not a number. `stand_in` has infinity there, to find the site that takes it."""

    def __init__(self, problem: str, stand_in: Tensor | None = None) -> None:
        super().__init__(problem)
        self.stand_in = stand_in


def convert(value: Any, *, copy: bool = True) -> Any:
    """A tensor for anything array-like, also inside a dict, tuple or list; any other argument passes through.

    It is on the CPU. With `copy=False` tensors there come back as they are, and arrays share their memory if they can.
    """
    if isinstance(value, Tensor):
        if not copy:
            return value.cpu()
        return value.detach().to("cpu", _wide(value), copy=True, memory_format=torch.contiguous_format)
    if type(value) is dict:
        return {key: item if isinstance(item, list) else convert(item, copy=copy) for key, item in value.items()}
    if is_pandas(value):
        return _from_pandas(value)
    if isinstance(value, np.ma.MaskedArray):
        return _from_array(np.ma.filled(value.astype(float), np.nan), copy)
    if isinstance(value, np.ndarray):
        return _from_array(value, copy)
    if isinstance(value, list) and _holds_numbers(value):
        return _from_array(np.array(value), copy=False)
    if type(value) in (tuple, list):
        return type(value)(item if isinstance(item, list) else convert(item, copy=copy) for item in value)
    return value


def device_of(value: Any) -> torch.device | None:
    """The accelerator of the first tensor that is on one, also inside a dict, tuple or list."""
    if isinstance(value, Tensor):
        return None if value.is_cpu else value.device
    if type(value) is list and value and isinstance(value[0], numbers.Real):
        return None
    items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
    return next(filter(None, map(device_of, items)), None)


def checked_weights(weights: Tensor, places: Tensor | None = None) -> Tensor:
    """Weights in float64, or an error that names the first bad one by its place in all the data."""
    if (bad := ~(weights.isfinite() & (weights >= 0))).any():
        row = int(bad.nonzero()[0, 0])
        place = int(places[row]) if places is not None and places.shape == weights.shape else row
        raise ValueError(
            f"`weights` holds {weights[row].tolist()} in row {place}; a weight must be finite and at least 0"
        )
    return weights.double()


def is_pandas(value: Any) -> bool:
    """Whether this is a Series, an Index or a DataFrame, without paying for the import of pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame | pandas.Index)


def _wide(tensor: Tensor) -> torch.dtype:
    if tensor.dtype == torch.bool:
        return torch.bool
    return torch.float64 if tensor.is_floating_point() else torch.int64


def _holds_numbers(items: list) -> bool:
    """Whether a list is a rectangle of numbers, perhaps with gaps."""
    if items and all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
        return _holds_numbers([entry for item in items for entry in item])
    kinds = set(map(type, items))
    return kinds != {type(None)} and all(issubclass(kind, numbers.Real | np.bool_ | None) for kind in kinds)


def _from_array(array: np.ndarray, copy: bool, label: str = "an array") -> Tensor:
    dtype = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}.get(array.dtype.kind)
    if dtype is not None:
        return torch.from_numpy(np.array(array, dtype, order="C", copy=copy or not array.flags.writeable or None))
    import pandas as pd

    entries = array.ravel()
    gaps = pd.isna(entries)
    usable = np.array([isinstance(entry, numbers.Real | np.bool_) for entry in entries], dtype=bool)
    usable &= array.dtype.kind == "O"
    numeric = np.where(gaps, np.nan, np.inf)
    numeric[usable & ~gaps] = entries[usable & ~gaps].tolist()
    tensor = torch.from_numpy(numeric.reshape(array.shape))
    if (bad := ~usable & ~gaps).any():
        first = int(bad.argmax())
        raise TextError(
            f"{label} holds {entries[first : first + 1].tolist()[0]!r} in row {first * len(array) // array.size}, "
            "which is not a number. Parse numbers with pandas.to_numeric, and code text with .astype('category').",
            tensor,
        )
    return tensor


def _from_pandas(table: Any) -> Tensor:
    if table.ndim == 1:
        return _from_column(table)
    columns, fault = [], None
    for _, column in table.items():
        try:
            columns.append(_from_column(column))
        except TextError as error:
            fault = fault or error
            columns.append(torch.as_tensor(error.stand_in))
    tensor = torch.stack(columns, dim=1) if columns else torch.empty(len(table), 0, dtype=torch.float64)
    if {torch.bool, torch.int64} <= {column.dtype for column in columns}:
        tensor = tensor.double()  # as integers, `~flag` would be -1 or -2
    if fault:
        raise TextError(str(fault), tensor)
    return tensor


def _from_column(column: Any) -> Tensor:
    if column.dtype == "category":
        categories, codes = column.dtype.categories, column.array.codes
        values = categories.to_numpy()[codes] if categories.dtype.kind in "biuf" and len(categories) else codes
        array = np.where(codes < 0, np.nan, values) if column.hasnans else values
    elif column.dtype.kind in "biuf" and column.hasnans:
        array = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        array = column.to_numpy()
    return _from_array(array, True, "a column" if column.name is None else f"column {column.name!r}")
