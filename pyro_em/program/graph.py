"""The dataflow of one run of a model, and its replay at other inputs."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_clock = itertools.count()
_NESTS = frozenset({tuple, list})


class Node:
    """One operation on parameters or latents; an input when `op` is None.

    Whatever depends on neither was computed as the model ran, and stands among `args` as a plain tensor.
    `shape` is compact: it has size 1 wherever the model's tensor only repeats itself.
    """

    __slots__ = ("args", "inputs", "kwargs", "name", "op", "shape", "time")

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        op: Callable[..., Any] | None = None,
        args: tuple = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.name, self.shape, self.op, self.args, self.kwargs = name, tuple(shape), op, args, kwargs or {}
        self.time = next(_clock)
        self.inputs: frozenset[str] = frozenset((name,)) if op is None else inputs_of(*operands_of(args, self.kwargs))

    def operands(self) -> list["Value"]:
        """The nodes and constant tensors among the arguments."""
        return [item for item in operands_of(self.args, self.kwargs) if isinstance(item, _VALUES)]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        """An argument that may have been given by position or by keyword."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


Value = Node | Tensor
_VALUES = Node, Tensor


def leaves(items: Iterable) -> list:
    """The items of nested tuples and lists."""
    found = []
    for item in items:
        if type(item) in _NESTS:
            found += leaves(item)
        else:
            found.append(item)
    return found


def operands_of(args: tuple, kwargs: Mapping[str, Any]) -> list:
    """The leaves of a call's arguments."""
    return leaves((*args, *kwargs.values()) if kwargs else args)


def map_leaves(function: Callable[[Any], Any], items: Any) -> Any:
    """Nested tuples and lists, with `function` applied to their items."""
    return type(items)([map_leaves(function, i) if type(i) in _NESTS else function(i) for i in items])


def call(node: Node, resolve: Callable[[Any], Any]) -> Any:
    """Apply a node's operation to its arguments, each passed through `resolve`."""
    assert node.op is not None
    kwargs = node.kwargs and dict(zip(node.kwargs, map_leaves(resolve, tuple(node.kwargs.values())), strict=True))
    return node.op(*map_leaves(resolve, node.args), **kwargs)


def inputs_of(*values: Any) -> frozenset[str]:
    """The names of the parameters and latents that the values depend on."""
    some = [value.inputs for value in values if type(value) is Node]
    return some[0] if len(some) == 1 else frozenset().union(*some)


def ancestors(values: Iterable[Any]) -> list[Node]:
    """The nodes that the values need, in the order in which they ran."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop()
        if type(node) is Node and node not in found:
            found.add(node)
            pending += operands_of(node.args, node.kwargs)
    return sorted(found, key=lambda node: node.time)


class Replay:
    """Recompute some values from the inputs, without the model or its handlers."""

    def __init__(self, outputs: Sequence[Value]) -> None:
        self.outputs = outputs
        self.nodes = ancestors(outputs)
        self.inputs = inputs_of(*outputs)

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        known: dict[Node, Any] = {}

        def resolve(item: Any) -> Any:
            return known[item] if type(item) is Node else item

        for node in self.nodes:
            known[node] = inputs[node.name] if node.op is None else call(node, resolve)
        return [resolve(output) for output in self.outputs]

    def over(self, axes: Sequence[Mapping[str, Tensor]]) -> list[Tensor]:
        """Replay on a grid. Each axis lists values of some inputs, and adds one leading dimension to every output.

        An output has size 1 along each axis that it does not depend on.
        """

        def nest(depth: int, bound: dict[str, Tensor]) -> list[Tensor]:
            if depth == len(axes):
                return self(bound)
            names = [name for name in axes[depth] if name in self.inputs]
            values = [axes[depth][name] for name in names]

            def inner(*chosen: Tensor) -> list[Tensor]:
                return nest(depth + 1, bound | dict(zip(names, chosen, strict=True)))

            if not names or len(values[0]) == 1:
                return [result.unsqueeze(0) for result in inner(*(value[0] for value in values))]
            results = torch.vmap(inner)(*values)
            varies = [not inputs_of(output).isdisjoint(names) for output in self.outputs]
            return [result if keep else result[:1] for result, keep in zip(results, varies, strict=True)]

        return nest(0, {})


def connected(links: Mapping[Any, Sequence]) -> list[list]:
    """Group the keys that share a link, directly or through others, keeping their order."""
    parent: dict[Any, Any] = {}

    def root(item: Any) -> Any:
        while parent.setdefault(item, item) != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for key, shared in links.items():
        for link in shared:
            parent[root(("link", link))] = root(("key", key))
    groups: dict[Any, list] = {}
    for key in links:
        groups.setdefault(root(("key", key)), []).append(key)
    return list(groups.values())
