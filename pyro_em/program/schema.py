"""The columns and categories of the training data, so that new data is coded as that was."""

from typing import Any

import numpy as np

from ..data import is_pandas

# For each column of a pandas argument: its name, and its categories if they are text. Plain data, so it can be saved.
Columns = list[tuple[str, list[str] | None]]


def _columns(table: Any) -> list[Any]:
    return [table] if table.ndim == 1 else [column for _, column in table.items()]


def columns_of(table: Any) -> Columns:
    """The schema of a Series or DataFrame."""

    def categories(column: Any) -> list[str] | None:
        text = column.dtype == "category" and column.dtype.categories.dtype.kind not in "biuf"
        return list(map(str, column.dtype.categories)) if text else None

    return [(str(column.name), categories(column)) for column in _columns(table)]


def conformed(item: Any, key: str, schema: dict[str, Columns]) -> Any:
    """An argument with its columns in the schema's order and its text coded as there. A new key joins the schema."""
    if type(item) is dict:
        return {name: conformed(entry, f"{key}[{name!r}]", schema) for name, entry in item.items()}
    if not is_pandas(item):
        return item
    if key not in schema:
        schema[key] = columns_of(item)
        return item
    import pandas as pd

    columns, wanted = _columns(item), schema[key]
    if len(columns) != len(wanted):
        return item  # the model will say what it makes of that
    by_name = {str(column.name): column for column in columns}
    if len(by_name) == len(wanted) and by_name.keys() == {name for name, _ in wanted}:
        columns = [by_name[name] for name, _ in wanted]
    coded = [_coded(column, categories) for column, (_, categories) in zip(columns, wanted, strict=True)]
    return coded[0] if item.ndim == 1 else pd.concat(coded, axis=1)


def _coded(column: Any, categories: list[str] | None) -> Any:
    import pandas as pd

    column = pd.Series(column).reset_index(drop=True)
    if categories is None or column.dtype.kind in "biuf":
        return column
    codes, gaps = pd.Index(categories).get_indexer(column.astype(object).map(str)), column.isna().to_numpy()
    if (unknown := (codes < 0) & ~gaps).any():
        row = int(unknown.argmax())
        raise ValueError(
            f"column {column.name!r} holds {column[row]!r} in row {row}, which is not among the categories that the "
            f"model was fitted with: {categories[:20]}. Drop the row, or mark it as missing."
        )
    return pd.Series(np.where(gaps, np.nan, codes) if gaps.any() else codes, name=column.name)
