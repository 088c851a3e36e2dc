"""Trace a long site's arguments on its distinct rows alone: a million ratings may have only a thousand raters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..program import Node, Value, ancestors, operations
from ..program.casting import map_operands
from ..program.groups import gathers
from .links import distinct, row_keys

_FEWEST_ROWS = 4096
_BY_ROW = (
    operations.ELEMENTWISE | operations.VIEWS | operations.BROADCASTS | {"softmax", "log_softmax", "sum", "logsumexp"}
)


class Distinct(NamedTuple):
    """The same values on fewer rows, and for each true row its place among those."""

    values: list[Value]
    place: Tensor


def on_distinct_rows(values: Sequence[Value], rows: int) -> Distinct | None:
    """None unless the values vary over a dimension of this size by columns of codes alone, which often repeat."""
    nodes = ancestors(values)
    long = [node for node in nodes if rows in node.shape]
    if rows < _FEWEST_ROWS or not long or any(node.name not in _BY_ROW or node.shape.count(rows) > 1 for node in long):
        return None
    # A latent has one state in all its places, so which place a row picks makes no difference.
    idle = {
        id(index)
        for node in long
        for table, _, index in gathers(node)
        if table.name == "expand" and max(table.args[0].shape, default=1) == 1
    }
    operands = [*(item for node in nodes for item in node.operands()), *values]
    columns = {id(item): item for item in operands if isinstance(item, Tensor) and rows in item.shape}
    keys = [
        item.movedim(item.shape.index(rows), 0).reshape(rows, -1) for key, item in columns.items() if key not in idle
    ]
    if any(key.is_floating_point() for key in keys):
        return None
    first, place = distinct(row_keys(torch.cat([torch.zeros(rows, 1, dtype=torch.long), *keys], 1)))
    if 4 * len(first) > rows:
        return None
    made: dict[int, Any] = {key: item.index_select(item.shape.index(rows), first) for key, item in columns.items()}

    def shortened(item: Any, is_shape: bool) -> Any:
        if isinstance(item, torch.Size):
            return tuple(shortened(size, is_shape) for size in item)
        return len(first) if is_shape and type(item) is int and item == rows else made.get(id(item), item)

    for node in long:
        is_shape = node.name in operations.RESHAPES | operations.BROADCASTS
        args, kwargs = map_operands(lambda item, is_shape=is_shape: shortened(item, is_shape), node.args, node.kwargs)  # type: ignore[misc]
        made[id(node)] = Node(node.name, shortened(torch.Size(node.shape), True), node.op, args, kwargs)
    return Distinct([made.get(id(value), value) for value in values], place)
