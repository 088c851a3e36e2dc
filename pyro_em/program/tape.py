"""Record the dataflow from parameters and latents as a model runs.

A discrete latent is handed to the model with its true shape, but with one state repeated over its plates at stride 0.
Operations that treat the repeats alike are computed on one of them, so `covs[z]` costs one matrix, not one a row.
The graph is therefore exact for latents that are constant over their plates, which is all that enumeration asks.
"""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import operations
from .casting import Casting, map_operands, refuse_mask_of_numbers
from .graph import Node, Value, inputs_of, operands_of
from .shapes import broadcast_shape, compact, without_repeats


class Tape(Casting):
    """A torch mode that keeps a node for each tensor computed from a watched one.

    A write through an alias is not followed; the check of each plan against the model finds that out.
    The `first` reading of a model refuses an index of unclear meaning; on later data it has the meaning found then.
    """

    def __init__(self, dtype: torch.dtype = torch.float64, first: bool = False) -> None:
        super().__init__(dtype)
        self._first = first
        self.escaped: dict[str, str] = {}  # input name to the operation that took its value into Python
        self.random: str | None = None  # an operation that gave a parameter or latent a random value, such as dropout
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # holding the tensor keeps its id from being reused

    def watch(self, name: str, value: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Make `value` an input of the graph, and return it for the model's use, repeated to `shape`."""
        own = value.detach()
        return self.bind(own if shape is None or shape == value.shape else own.expand(shape), Node(name, value.shape))

    def value(self, tensor: Any) -> Any:
        """The node behind a tensor of the model, or its compact view if it is a constant."""
        if not isinstance(tensor, Tensor):
            return tensor
        entry = self._nodes.get(id(self.substitutes.get(id(tensor), tensor) if self.substitutes else tensor))
        return compact(tensor) if entry is None else entry[1]

    def _index_with(self, table: Tensor, index: Any, columns: list[Tensor]) -> None:
        for column in columns if self._first else ():
            if id(column) not in self._nodes:
                refuse_mask_of_numbers(table, index, column)

    def apply(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        if name in operations.SHAPE_ONLY and len(args) > (position := operations.SHAPE_ONLY[name]):
            lender = args[position]
            if id(lender) in self._nodes:
                args = (*args[:position], lender.new_empty(()).expand(lender.shape), *args[position + 1 :])
        items, watched = operands_of(args, kwargs), False
        for item in items:
            if id(item) in self._nodes:
                watched = True
            elif type(item) is slice:
                self._escape("a slice", (item.start, item.stop, item.step))
        if not watched:
            return func(*args, **kwargs)
        if name in operations.ESCAPES:
            self._escape(name.rstrip("_"), items)
            return func(*args, **kwargs)
        if "dropout" in name and kwargs.get("training", True) and kwargs.get("p", 1):
            self.random = name
        if operations.is_in_place(name):
            return self._write(name, func, args, kwargs)
        if name == "broadcast_tensors":
            return tuple(map(self._broadcast, items, func(*args)))
        if name in operations.BROADCASTS:
            return self._broadcast(args[0], func(*args, **kwargs))
        if name == "squeeze" and not args[0].dim():  # which `vmap` would refuse
            return args[0]
        if name in ("detach", "data"):
            return args[0]  # EM maximises the likelihood itself, whichever way gradients are told to flow
        if name == "log" and not kwargs:
            func = operations.safe_log
        if name == "view" and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape  # our repeats have strides that the model's own tensor would not have
        tensors = [item for item in items if isinstance(item, Tensor)]
        if any(0 in tensor.stride() for tensor in tensors):
            result = self._apply_compactly(name, func, args, kwargs, tensors)
            if result is not None:
                return result
        return self._record(name, func, args, kwargs, func(*args, **kwargs), items)

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        """Let a tensor stand for a node."""
        self._nodes[id(tensor)] = tensor, node
        return tensor

    def _escape(self, how: str, items: Sequence) -> None:
        self.escaped |= dict.fromkeys(inputs_of(*map(self.value, items)), how)

    def _record(self, name: str, func: Callable, args: tuple, kwargs: dict, result: Any, items: Sequence) -> Any:
        """Keep an operation on its operands at full size."""
        if isinstance(result, Tensor) and id(result) in self._nodes:
            return result
        symbols = map_operands(self._full, args, kwargs)
        if isinstance(result, Tensor):
            return self.bind(result, Node(name, result.shape, func, *symbols))
        if isinstance(result, tuple | list) and all(isinstance(part, Tensor) for part in result):
            whole = Node(name, (), func, *symbols)
            for position, part in enumerate(result):
                self.bind(part, Node("output", part.shape, operator.getitem, (whole, position)))
        elif result is not NotImplemented:
            self._escape(name, items)
        return result

    def _full(self, item: Any) -> Any:
        if (entry := self._nodes.get(id(item))) is None:
            return item
        return entry[1] if entry[1].shape == item.shape else self._widened(item, item.shape)

    def _widened(self, tensor: Tensor, shape: Sequence[int]) -> Value:
        value = self.value(tensor)
        if value.shape == tuple(shape):
            return value
        return Node("expand", shape, Tensor.expand, (value, shape)) if isinstance(value, Node) else value.expand(shape)

    def _broadcast(self, source: Tensor, result: Tensor) -> Tensor:
        if id(source) not in self._nodes:
            return result
        node = self.value(source)
        return self.bind(result, _reshaped(node, (1,) * (result.dim() - source.dim()) + node.shape))

    def _write(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Turn a write into a new value, which takes the place of the target."""
        target = args[0]
        if id(target) in self._nodes:
            before = self.bind(target.detach(), self.value(target))
        else:  # a blank that is filled column by column need not differ by row
            lead = operations.untouched(args[1], target.dim()) if name == "setitem" else 0
            before = without_repeats(target, lead).clone().expand(target.shape)
        if name == "setitem":
            pure: Callable | None = _assigned
        elif name in ("copy_", "fill_"):
            name, pure, args = "setitem", _assigned, (target, ..., args[1])
        else:
            name = name.rstrip("_") if name.endswith("_") else name[1:]
            pure = getattr(Tensor, name, None) or getattr(Tensor, f"__{name}__", None)
        if pure is None:
            self._escape(name, args)
            return func(*args, **kwargs)
        rest, kwargs = map_operands(lambda item: before if item is target else item, args[1:], kwargs)
        after = self.dispatch("assign" if name == "setitem" else name, pure, (before, *rest), kwargs)
        target.data = after
        self.bind(target, self.value(after))
        return None if func is Tensor.__setitem__ else target

    def _apply_compactly(
        self, name: str, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor]
    ) -> Tensor | None:
        """Compute an operation once for all the repeats in its operands, if it is known to treat them alike."""
        first = args[0] if args else None
        if name == "getitem" and len(tensors) > 1:
            return self._look_up(func, args[0], args[1] if type(args[1]) is tuple else (args[1],))
        if name in operations.VIEWS and id(first) in self._nodes:
            return self._view(name, func, args, kwargs)
        if name == "assign":
            return self._assign(*args)
        cores = operations.core_ranks(name, args, kwargs, tensors)
        if cores is None:
            return None
        shaping = tensors[:1] if name in operations.COPIES else tensors
        batch = broadcast_shape(*(tensor.shape[: tensor.dim() - cores[id(tensor)]] for tensor in shaping))
        result, node = self._run_small(name, func, args, kwargs, cores)
        return self.bind(result.expand(batch + result.shape[len(batch) :]), node)

    def _run_small(self, name: str, func: Callable, args: tuple, kwargs: dict, cores: dict) -> tuple[Tensor, Node]:
        """Run an operation without the repeats of its operands, except those in their last `cores[id]` dimensions."""
        items = {id(item): item for item in operands_of(args, kwargs) if id(item) in cores}
        leads = {key: self.value(item).shape[: item.dim() - cores[key]] for key, item in items.items()}
        if name in operations.JOINS or name == "assign":  # they do not broadcast
            leads = dict.fromkeys(leads, broadcast_shape(*leads.values()))
        shapes = {key: (*lead, *items[key].shape[len(lead) :]) for key, lead in leads.items()}

        def small(item: Any) -> Any:
            return item.as_strided(shapes[id(item)], item.stride()) if id(item) in shapes else item

        def symbol(item: Any) -> Any:
            return self._widened(item, shapes[id(item)]) if id(item) in shapes else item

        small_args, small_kwargs = map_operands(small, args, kwargs)
        result = func(*small_args, **small_kwargs)
        return result, Node(name, result.shape, func, *map_operands(symbol, args, kwargs))

    def _assign(self, target: Tensor, index: Any, value: Any) -> Tensor | None:
        """`target[index] = value`, once for all the repeats in the first dimensions, which the index takes whole."""
        if not (lead := operations.untouched(index, target.dim())):
            return None
        cores = {id(target): target.dim() - lead}
        if isinstance(value, Tensor):
            if value.dim() > len(shape := target[index].shape):  # torch drops its first dimensions of size 1
                return None
            value = self._broadcast(value, value.expand(shape))
            cores[id(value)] = value.dim() - lead
        result, node = self._run_small("assign", _assigned, (target, index, value), {}, cores)
        return self.bind(result.expand(target.shape), node)

    def _look_up(self, func: Callable, table: Tensor, index: tuple) -> Tensor | None:
        """`table[index]`, where some of the index are tensors of integers."""
        picks = [position for position, item in enumerate(index) if isinstance(item, Tensor)]
        plain = all(isinstance(item, Tensor | slice | None) or item is ... for item in index)
        if any(type(item) is int for item in index):
            # An integer is a basic index to torch: it is applied first, and does not part the tensors around it.
            basic = tuple(slice(None) if isinstance(item, Tensor) else item for item in index)
            if any(index[position].dtype == torch.bool for position in picks):
                return None
            rest = tuple(slice(None) if type(i) is slice or i is None else i for i in index if type(i) is not int)
            return self.apply("getitem", func, (self.apply("getitem", func, (table, basic), {}), rest), {})
        if not picks or not plain or any(index[position].dtype != torch.long for position in picks):
            return None
        if any(index[position] is table or not index[position].dim() for position in picks) and len(picks) > 1:
            return None
        cores = {id(index[position]): 0 for position in picks} | {id(table): table.dim()}
        result, node = self._run_small("getitem", func, (table, index), {}, cores)
        batch = broadcast_shape(*(index[position].shape for position in picks))
        start = 0
        if picks[-1] - picks[0] == len(picks) - 1:
            after = index[picks[-1] + 1 :]
            trailing = any(item is ... for item in index[: picks[0]])
            start = result.dim() - len(after) - len(batch) if trailing else picks[0]
        return self.bind(result.expand(result.shape[:start] + batch + result.shape[start + len(batch) :]), node)

    def _view(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Tensor:
        source, result = args[0], func(*args, **kwargs)
        node, shape = self.value(source), compact(result).shape
        if name in operations.RESHAPES:
            if math.prod(shape) == math.prod(node.shape) and result.data_ptr() == source.data_ptr():
                return self.bind(result, _reshaped(node, shape))
        else:
            with suppress(IndexError):  # it picks a repeat other than the first
                small, small_node = self._run_small(name, func, args, kwargs, {id(source): 0})
                if small.shape == shape:
                    return self.bind(result, small_node)
        return self._record(name, func, args, kwargs, result, args)


def _reshaped(node: Node, shape: Sequence[int]) -> Node:
    return node if node.shape == tuple(shape) else Node("reshape", shape, Tensor.reshape, (node, tuple(shape)))


def _assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    """`target[index] = value` as a new tensor, in a form that `vmap` takes."""
    places = torch.arange(target.numel()).reshape(target.shape)[index]
    value = torch.as_tensor(value).to(target.dtype)
    value = value.expand((1,) * (value.dim() - places.dim()) + places.shape)
    return target.flatten().index_put((places.flatten(),), value.flatten()).reshape(target.shape)
