"""Prove, from the operations alone, which entry of which parameter stands in each place of an argument.

Every entry of every parameter gets a number, and so does each constant. Operations that only select are replayed on
the numbers; a monotone map gives its input fresh numbers that remember the map. Anything else is `Unsuitable`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..families import maps
from ..families.maps import Chain, Map
from ..program import Node, Parameter, Site, Value, operations
from ..program.graph import call, leaves

# The positions of the operands whose entries a selector moves.
_SELECTORS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(operations.VIEWS | operations.BROADCASTS, (0,)),
    **dict.fromkeys(operations.COPIES | operations.SELECTIONS, (0,)),
    "embedding": (1,),
    "masked_fill": (0, 2),
    "assign": (0, 2),
}
_MAPS: dict[str, Chain] = {
    **{name: (Map(name),) for name in ("exp", "log", "softplus", "sigmoid", "logit", "tanh", "abs")},
    **{
        name: (Map("power", power),)
        for name, power in {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "reciprocal": -1}.items()
    },
    "special_expit": (Map("sigmoid"),),
    "log_sigmoid": (Map("sigmoid"), maps.LOG),
    "log1p": (Map("plus", 1), maps.LOG),
    "expm1": (maps.EXP, Map("plus", -1)),
    "neg": (Map("times", -1),),
}
# By the constant, for the parameter as the first operand and as the second.
_ARITHMETIC: dict[str, tuple[Callable[[float], Chain], Callable[[float], Chain]]] = {
    "add": (lambda c: (Map("plus", c),),) * 2,
    "mul": (lambda c: (Map("times", c),),) * 2,
    "sub": (lambda c: (Map("plus", -c),), lambda c: (Map("times", -1), Map("plus", c))),
    "div": (lambda c: (Map("times", 1 / c),), lambda c: (Map("power", -1), Map("times", c))),
    "pow": (lambda c: (Map("power", c),), lambda c: (Map("times", math.log(c)), maps.EXP)),
}


class Unsuitable(Exception):
    """No closed form applies. `parameter` is the one at fault, where the site alone does not say."""

    def __init__(self, reason: str, parameter: str | None = None) -> None:
        super().__init__(reason)
        self.parameter = parameter


@dataclass(frozen=True, eq=False)
class Source:
    """A run of numbers: for a parameter behind a chain of maps, or for constants."""

    start: int
    size: int
    parameter: str | None = None
    chain: Chain = ()
    constants: Tensor | None = None

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.start) & (ids < self.start + self.size)


class Pool:
    """Hands out the numbers. Number 0 is the constant 0, which is what padding and masking leave."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.parameters = parameters
        self.sources = [Source(0, 1, constants=torch.zeros(1, dtype=torch.float64))]
        self._known: dict[tuple[str, Chain], Source] = {}

    def _add(self, size: int, **fields: Any) -> Source:
        self.sources.append(Source(self.sources[-1].start + self.sources[-1].size, size, **fields))
        return self.sources[-1]

    def source(self, parameter: str, chain: Chain = ()) -> Source:
        """The numbers of a parameter behind a chain."""
        if (parameter, chain) not in self._known:
            size = self.parameters[parameter].value.numel()
            self._known[parameter, chain] = self._add(size, parameter=parameter, chain=chain)
        return self._known[parameter, chain]

    def constants(self, values: Tensor) -> Tensor:
        """Numbers for constants; equal values share one."""
        distinct, inverse = values.double().unique(return_inverse=True)
        return (inverse + self._add(len(distinct), constants=distinct).start).masked_fill(values == 0, 0).double()

    def used(self, ids: Tensor) -> list[Source]:
        """The sources that these numbers come from."""
        low, high = (float(end) for end in ids.aminmax())
        near = [source for source in self.sources if source.start <= high and source.start + source.size > low]
        if len(near) < 3:
            return near
        starts = torch.tensor([source.start for source in near], dtype=ids.dtype)
        return [
            near[position - 1] for position in torch.bucketize(ids.contiguous(), starts, right=True).unique().tolist()
        ]

    def mapped(self, ids: Tensor, chain: Chain) -> Tensor:
        """The numbers of the same entries after further maps."""
        result = ids
        for source in self.used(ids) if chain else ():
            if source.parameter is not None:
                new = self.source(source.parameter, maps.extend(source.chain, chain))
            else:
                assert source.constants is not None
                new = self._add(source.size, constants=maps.forward(chain, source.constants))
            result = torch.where(source.holds(ids), ids + (new.start - source.start), result)
        return result

    def values(self, ids: Tensor, params: Mapping[str, Tensor]) -> Tensor:
        """What the numbers stand for, at parameters that have a first dimension of starts."""
        result = torch.zeros(max(map(len, params.values()), default=1), *ids.shape, dtype=torch.float64)
        for source in self.used(ids):
            held = source.holds(ids)
            own = source.constants if source.parameter is None else params[source.parameter]
            assert own is not None
            result[:, held] = maps.forward(source.chain, own.reshape(-1, source.size)[:, ids[held] - source.start])
        return result

    def bare(self, ids: Tensor) -> Tensor:
        """The numbers of the parameters' entries whatever their maps, with 0 for every constant."""
        result = torch.zeros_like(ids)
        for source in self.used(ids):
            if source.parameter is not None:
                result = torch.where(
                    source.holds(ids), ids + (self.source(source.parameter).start - source.start), result
                )
        return result


@dataclass(frozen=True)
class Entries:
    """Numbers in float64, of shape (joint states or 1, *the value's shape)."""

    ids: Any
    normalised: tuple[Tensor, ...] = ()  # rows of bare numbers that some operation rescaled together
    slack: str = ""  # what that left out of the numbers: a "factor" or an "offset" for each row


class Tracer:
    """Finds the entries behind values, under every joint state of some latents."""

    def __init__(self, pool: Pool, scope: Sequence[Site]) -> None:
        self.pool, self.sizes = pool, [int(latent.num_states) for latent in scope]
        grid = torch.ones(self.sizes).nonzero().T  # each latent's state, in every joint state
        self._latents = {site.name: site.spread(site.states)[states] for site, states in zip(scope, grid, strict=True)}
        self._found: dict[Node, Any] = {}

    def trace(self, value: Value, chain: Chain) -> Entries:
        """The entries of a value after a chain of maps, with a dimension for each latent in place of the first."""
        entries = self._mapped(self._entries(value), chain)
        lead = self.sizes if len(entries.ids) > 1 else [1] * len(self.sizes)
        return replace(entries, ids=entries.ids.long().reshape((*lead, *entries.ids.shape[1:])))

    def _is_fitted(self, item: Any) -> bool:
        return isinstance(item, Node) and not item.inputs.isdisjoint(self.pool.parameters)

    def _values(self, item: Any) -> Any:
        """What is free of parameters, under every state."""
        if not isinstance(item, Node):
            return torch.as_tensor(item, dtype=None if isinstance(item, Tensor) else torch.float64)[None]
        if self._is_fitted(item):
            raise Unsuitable("one chooses among the values")
        if item not in self._found:
            self._found[item] = self._latents[item.name] if item.op is None else self._lifted(item, {})
        return self._found[item]

    def _entries(self, item: Any) -> Entries:
        if not self._is_fitted(item):
            return Entries(self.pool.constants(self._values(item)))
        if item not in self._found:
            self._found[item] = self._step(item)
        return self._found[item]

    def _lifted(self, node: Node, given: dict[int, Tensor]) -> Any:
        """Apply the node's operation under every state, with stand-ins for some operands by their `id`."""
        others = [item for item in node.operands() if isinstance(item, Node) and id(item) not in given]
        operands = {id(item): self._values(item) for item in others} | given
        if node.name == "output":
            return operands[id(node.args[0])][node.args[1]]
        batched = [key for key, tensor in operands.items() if len(tensor) > 1]

        def once(*tensors: Tensor) -> Any:
            own = dict(zip(batched, tensors, strict=True))
            return call(node, lambda item: own.get(id(item), operands[id(item)][0]) if id(item) in operands else item)

        if batched:
            return torch.vmap(once)(*(operands[key] for key in batched))
        result = once()
        return result[None] if isinstance(result, Tensor) else tuple(part[None] for part in result)

    def _step(self, node: Node) -> Entries:
        if node.op is None:
            source = self.pool.source(node.name)
            return Entries(
                torch.arange(source.start, source.start + source.size, dtype=torch.float64).view(1, *node.shape)
            )
        if node.name == "where":
            return self._select(node, (0, 2) if node.op is Tensor.where else (1, 2))
        if node.name in _SELECTORS and not (node.name == "pad" and node.argument(3, "value")):
            return self._select(node, _SELECTORS[node.name])
        for rule in (self._normalise, self._combine, self._map):
            if (found := rule(node)) is not None:
                return found
        raise Unsuitable(f"one passes through `{node.name}`")

    def _select(self, node: Node, positions: tuple[int, ...]) -> Entries:
        moved = list(leaves(node.args[position] for position in positions if position < len(node.args)))
        if any(not isinstance(item, Node | Tensor) for item in moved):  # a Python number's id is not its own
            args = [
                torch.tensor(float(a)) if p in positions and isinstance(a, int | float) else a
                for p, a in enumerate(node.args)
            ]
            return self._select(Node(node.name, node.shape, node.op, tuple(args), node.kwargs), positions)
        parts = {id(item): self._entries(item) for item in moved}
        ids = self._lifted(node, {key: part.ids for key, part in parts.items()})
        if isinstance(ids, Tensor) and ids.dtype != torch.float64:
            raise Unsuitable("one is cast to another type")
        return _merged(ids, list(parts.values()))

    def _normalise(self, node: Node) -> Entries | None:
        """softmax, log_softmax, x / x.sum() and x − x.logsumexp(): the entries, and the rows that were rescaled."""
        value, total = node.args[0], node
        if node.name in ("div", "sub") and len(node.args) == 2:
            total = node.args[1]
            reducer = {"div": "sum", "sub": "logsumexp"}[node.name]
            if not (isinstance(total, Node) and total.name == reducer and total.args[0] is value):
                return None
        elif node.name not in ("softmax", "log_softmax"):
            return None
        dim = total.argument(1, "dim", -1 if len(value.shape) == 1 else None)
        dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
        if not isinstance(dim, int) or (
            total is not node and len(value.shape) > 1 and not total.argument(2, "keepdim")
        ):
            return None
        entries = self._entries(value)
        if entries.slack not in ("", "factor" if node.name == "div" else "offset"):
            return None
        rows = self.pool.bare(entries.ids).movedim(dim % len(value.shape) + 1, -1).flatten(0, -2)
        result = Entries(entries.ids, (*entries.normalised, rows.long()), "factor" if node.name == "div" else "offset")
        return self._mapped(result, (maps.EXP,)) if node.name == "softmax" else result

    def _combine(self, node: Node) -> Entries | None:
        """Sums and products in which each result takes at most one entry, once: `z @ locs`, `z * a + (1 − z) * b`."""
        operands = node.operands()
        fitted = [item for item in operands if self._is_fitted(item)]
        if node.name in ("add", "radd") and len(operands) == 2 and not node.kwargs:
            added = operands
        elif node.name in operations.PRODUCTS | {"mul", "rmul", "sum"} and len(fitted) == 1 and len(operands) <= 2:
            added = fitted
            others = [
                self._values(item)
                for item in leaves(node.args)
                if item is not fitted[0] and node.name != "sum" and not isinstance(item, str)
            ]
            if not all(((other == 0) | (other == 1)).all() for other in others):
                return None
        else:
            return None
        parts = {id(item): self._entries(item) for item in added}
        if self._lifted(node, {key: (part.ids > 0).double() for key, part in parts.items()}).max() > 1:
            return None
        return _merged(self._lifted(node, {key: part.ids for key, part in parts.items()}), list(parts.values()))

    def _map(self, node: Node) -> Entries | None:
        name, args = node.name, node.args
        if name in _MAPS and len(args) == 1 and not node.kwargs:
            return self._mapped(self._entries(args[0]), _MAPS[name])
        if name in ("clamp", "clip", "clamp_min"):
            ends = {"at_least": node.argument(1, "min"), "at_most": node.argument(2, "max")}
            if not all(isinstance(end, int | float | None) for end in ends.values()):
                return None
            return self._mapped(
                self._entries(args[0]), tuple(Map(k, end) for k, end in ends.items() if end is not None)
            )
        if name not in _ARITHMETIC and name[1:] in _ARITHMETIC and name[0] == "r":
            name, args = name[1:], args[::-1]
        if name not in _ARITHMETIC or len(args) != 2 or node.kwargs or all(map(self._is_fitted, args)):
            return None
        side = int(self._is_fitted(args[1]))
        other = self._values(args[1 - side])
        number = float(other.flatten()[0])
        if (
            (other != number).any()
            or not math.isfinite(number)
            or (number == 0 and name not in ("add", "sub"))
            or (name == "pow" and side and (number < 0 or number == 1))
        ):
            return None
        entries = self._mapped(self._entries(args[side]), _ARITHMETIC[name][side](number))
        ids = entries.ids.reshape(
            len(entries.ids), *[1] * (len(node.shape) + 1 - entries.ids.dim()), *entries.ids.shape[1:]
        )
        return replace(entries, ids=ids.expand(-1, *node.shape))

    def _mapped(self, entries: Entries, chain: Chain) -> Entries:
        slack = entries.slack
        for step in chain if slack else ():
            slack = {("factor", "log"): "offset", ("offset", "exp"): "factor"}.get((slack, step.kind), "")
            if not slack:
                raise Unsuitable(f"one passes through `{step.kind}` after it is normalised")
        return Entries(self.pool.mapped(entries.ids, chain), entries.normalised, slack)


def _merged(ids: Any, parts: list[Entries]) -> Entries:
    slacks = {part.slack for part in parts} - {""}
    if len(slacks) > 1:
        raise Unsuitable("probabilities are mixed with their logarithms")
    return Entries(ids, tuple(rows for part in parts for rows in part.normalised), next(iter(slacks), ""))
