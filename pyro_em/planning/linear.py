"""Prove that a location has degree one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..program import Node, Replay, Value, ancestors, operations
from .drafts import Draft
from .entries import Pool, Unsuitable

MOST_COVARIATES = 256
_KEEPS_DEGREE = (
    operations.VIEWS
    | operations.BROADCASTS
    | operations.COPIES
    | operations.SELECTIONS
    | {"add", "radd", "sub", "rsub", "neg", "sum", "mean", "cumsum", "where", "masked_fill", "assign", "embedding"}
)


def is_linear(value: Value, parameters: Mapping[str, object]) -> bool:
    """Whether the operations prove that the value has degree one in the parameters."""

    def fitted(item: object) -> bool:
        return isinstance(item, Node) and not item.inputs.isdisjoint(parameters)

    for node in filter(fitted, ancestors([value])):
        factors = node.operands()[:2] if node.name == "linear" else node.operands()
        if node.name in operations.PRODUCTS | {"mul", "rmul"}:
            linear = sum(map(fitted, factors)) <= 1
        elif node.name == "div":
            linear = len(node.args) == 2 and not fitted(node.args[1]) and not node.kwargs
        else:  # a comparison is not in the list, so no parameter can steer a selection
            linear = node.op is None or (node.name in _KEEPS_DEGREE and torch.long not in node.args)
        if not linear:
            return False
    return True


def linear_location(draft: Draft, pool: Pool) -> tuple[Replay, dict[str, Tensor]]:
    """The replay of a Gaussian site's location, and zeros for each of its parameters; or `Unsuitable`."""
    if not is_linear(value := draft.slots["loc"].value, pool.parameters):
        raise Unsuitable("its location is not linear in the parameters")
    replay = Replay([value])
    names = sorted(replay.inputs & pool.parameters.keys())
    return replay, {name: torch.zeros_like(pool.parameters[name].value) for name in names}


def require_few(covariates: int) -> None:
    """Raise `Unsuitable` if least squares would take too long."""
    if covariates > MOST_COVARIATES:
        raise Unsuitable(f"its location has more than {MOST_COVARIATES} covariates")
