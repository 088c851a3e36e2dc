"""The structure of a site with its latents and constants taken out, and one site made of many that share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import operations
from .graph import Node, leaves, map_leaves
from .holdings import holdings, with_holdings
from .program import Program
from .sites import Plate, Site

_MOST_NODES = 200  # behind one site; more means that its graph reaches back through the whole loop
_PARTS = "value", "label", "present", "mask", "scale", "component"
_PLAIN = int, float, str, type, torch.dtype, torch.Size, torch.memory_format, torch.device, type(None)
_USUAL, _NUMPY = frozenset({*_PLAIN, bool}), (np.generic, np.ndarray)
_ALONG_ONE = {"softmax", "log_softmax", "sum", "logsumexp"}


class Irregular(Exception):
    """These sites do not make a chain."""


class _Mark(NamedTuple):
    kind: str
    what: Any


class Template:
    """`key` is the same for sites that differ only in their `holes`, which are constants, and their `latents`."""

    def __init__(self, program: Program, site: Site, latents: Mapping[str, Any], since: int) -> None:
        self.site, self._latents, self._since = site, latents, since  # a node older than `since` is before the loop
        self.holes: list[Any] = []
        self.latents: list[str] = []
        self.steps: list[tuple] = []
        self._marks: dict[Node, _Mark] = {}
        self._depth = 0
        self.outputs = parts = holdings(site.distribution)
        for name in _PARTS:
            parts[" " + name] = getattr(site, name)
        for path, item in parts.items():
            if type(item) not in _USUAL:
                parts[path] = self._mark(program.value(item))
        self.key = site.role, site.hidden, site.shape, site.plates, tuple(self.outputs.values()), tuple(self.steps)

    def _mark(self, item: Any, numbers: bool = False) -> Any:
        """Something hashable for an argument. With `numbers`, Python numbers are holes too."""
        kind = type(item)
        if kind is Node:
            return self._marks.get(item) or self._mark_node(item)
        if kind is tuple or kind is list:
            return _Mark(kind.__name__, tuple([self._mark(part, numbers) for part in item]))
        if isinstance(item, _NUMPY):
            item = torch.tensor(item) if item.ndim else item.item()
            kind = type(item)
        if isinstance(item, Tensor) or (numbers and kind in (int, float)):
            self.holes.append(item)
            form = (item.shape, item.dtype) if isinstance(item, Tensor) else kind
            return _Mark("hole", (len(self.holes) - 1, form))
        if kind is slice:
            return _Mark("slice", (item.start, item.stop, item.step))
        if item is ... or isinstance(item, _PLAIN):
            return item
        return _Mark("other", kind)  # such as a constraint, which is made afresh at each step

    def _mark_node(self, node: Node) -> _Mark:
        if node.op is None and node.name in self._latents:
            self.latents.append(node.name)
            mark = _Mark("latent", len(self.latents) - 1)
        elif node.op is None or node.time < self._since:
            mark = _Mark("shared", node)
        else:
            self._depth += 1
            if self._depth > _MOST_NODES:
                raise Irregular
            args = node.args
            if node.name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor):
                marked = _Mark("tuple", (self._mark(args[0]), _Mark("like", args[1].dtype)))
            else:
                marked = self._mark(args, node.name == "getitem" or node.name in operations.ELEMENTWISE)
            keywords = tuple([(name, self._mark(item)) for name, item in node.kwargs.items()]) if node.kwargs else ()
            self.steps.append((node.name, node.shape, node.op, marked, keywords))
            mark = _Mark("step", len(self.steps) - 1)
        self._marks[node] = mark
        return mark


class _Stack:
    """The graph of several templates with one key. What differs between them gains a first dimension of time."""

    def __init__(self, templates: Sequence[Template], inputs: Sequence[Node]) -> None:
        self.count, self.inputs = len(templates), inputs
        self.varying: dict[int, Any] = {}  # by id
        self.holes = [self._hole(items) for items in zip(*(template.holes for template in templates), strict=True)]
        self.nodes: list[Node] = []
        for name, shape, op, args, keywords in templates[0].steps:
            kwargs = {key: self.resolve(item) for key, item in keywords}
            self.nodes.append(self._node(name, shape, op, self.resolve(args), kwargs))

    def _varies(self, item: Any) -> Any:
        self.varying[id(item)] = item
        return item

    def _hole(self, items: Sequence) -> Any:
        if all(item is items[0] for item in items):
            return items[0]
        stacked = torch.stack(list(items)) if isinstance(items[0], Tensor) else torch.tensor(items)
        return items[0] if torch.equal(stacked, stacked[:1].expand_as(stacked)) else self._varies(stacked)

    def resolve(self, item: Any) -> Any:
        if type(item) is not _Mark:
            return item
        match item.kind:
            case "hole":
                return self.holes[item.what[0]]
            case "step" | "latent":
                return (self.nodes if item.kind == "step" else self.inputs)[item.what]
            case "tuple" | "list":
                return (tuple if item.kind == "tuple" else list)(map(self.resolve, item.what))
            case "slice":
                return slice(*item.what)
            case "other":
                raise Irregular
            case "like":
                return torch.empty(0, dtype=item.what)
        return item.what

    def widened(self, item: Any, rank: int) -> Any:
        """With `rank` dimensions after time, so that time does not broadcast against anything else."""
        if id(item) not in self.varying or len(item.shape) > rank:
            return item
        shape = (self.count, *[1] * (rank + 1 - len(item.shape)), *item.shape[1:])
        wide = Node("reshape", shape, Tensor.reshape, (item, shape)) if isinstance(item, Node) else item.reshape(shape)
        return self._varies(wide)

    def _node(self, name: str, shape: tuple, op: Callable, args: tuple, kwargs: dict) -> Node:
        places = [p for p, item in enumerate(leaves((*args, *kwargs.values()))) if id(item) in self.varying]
        if not places:
            return Node(name, shape, op, args, kwargs)
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if name in operations.ELEMENTWISE:
            args = map_leaves(lambda item: self.widened(item, len(shape)), args)
            kwargs = {key: self.widened(item, len(shape)) for key, item in kwargs.items()}
        elif name in _ALONG_ONE and type(dim) is int and (rank := len(args[0].shape) - 1):
            if len(args) > 1:
                args = (args[0], dim % rank - rank, *args[2:])
            else:
                kwargs = kwargs | {"dim": dim % rank - rank}
        elif name != "output":
            op = _over_time(op, places)
        return self._varies(Node(name, (self.count, *shape), op, args, kwargs))


def _over_time(op: Callable, places: list[int]) -> Callable:
    """`op`, mapped over the first dimension of the operands at these places."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values())
        flat = list(leaves(operands))

        def once(*tensors: Tensor) -> Any:
            own = dict(zip(places, tensors, strict=True))
            items = (own.get(place, item) for place, item in enumerate(flat))
            filled = map_leaves(lambda _: next(items), operands)
            return op(*filled[: len(args)], **dict(zip(kwargs, filled[len(args) :], strict=True)))

        return torch.vmap(once)(*(flat[place] for place in places))

    return mapped


def stacked_site(program: Program, templates: Sequence[Template], inputs: Sequence[Node], name: str) -> Site:
    """One site with a first dimension of time. `inputs` take the places of each template's `latents`."""
    stack, first = _Stack(templates, inputs), templates[0]
    site = first.site
    made: dict[int, Any] = {}

    def rolled(path: str, tensor: Any, rank: int) -> Any:
        """The tensor at a path. If it varies, it has time and then `rank` dimensions."""
        if isinstance(tensor, Tensor) and id(tensor) not in made:
            value = stack.resolve(first.outputs[path])
            if id(value) not in stack.varying:
                made[id(tensor)] = program.tape.bind(tensor.detach(), value) if isinstance(value, Node) else tensor
            else:
                value = stack.widened(value, rank)
                shape = (*value.shape[: len(value.shape) - tensor.dim()], *tensor.shape)
                if isinstance(value, Node):  # only its shape and strides will matter
                    small = tensor[tuple(map(slice, value.shape[len(shape) - tensor.dim() :]))]
                    made[id(tensor)] = program.tape.bind(small.expand(value.shape).contiguous().expand(shape), value)
                else:
                    made[id(tensor)] = value.expand(shape)
        return made.get(id(tensor), tensor)

    batch, event = len(site.shape), len(site.distribution.event_shape)
    lacking = batch + (site.component is not None) - len(site.distribution.batch_shape)

    def held(path: str, tensor: Tensor) -> Tensor:
        # torch keeps a few matrices as they were given, with no batch dimensions added.
        own = 1 if path.endswith("_cov_diag") else 2 if "_unbroadcasted" in path or "_capacitance" in path else None
        return rolled(
            path, tensor, tensor.dim() + lacking if own is None else batch + (site.component is not None) + own
        )

    ranks = [batch + event] * 3 + [batch, batch, batch - site.component_rank]
    parts = {part: rolled(f" {part}", getattr(site, part), rank) for part, rank in zip(_PARTS, ranks, strict=True)}
    time = Plate(site.event_rank - batch - 1, len(templates), "time")
    return replace(
        site,
        name=name,
        distribution=with_holdings(site.distribution, held),
        shape=(time.size, *site.shape),
        plates=(time, *site.plates),
        **parts,
    )
