"""Monotone maps of one number, which stand between a parameter and the argument that it sets."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .forms import safe_log


class Map(NamedTuple):
    """A map by name, with its constant if it has one."""

    kind: str
    number: float = 0.0


Chain = tuple[Map, ...]
EXP, LOG, LOGIT = Map("exp"), Map("log"), Map("logit")


def _unsoftplus(y: Tensor) -> Tensor:
    return torch.where(y > 20, y, y.expm1().log())  # torch's softplus is the identity from there


_Function = Callable[[Tensor, float], Tensor]
_MAPS: dict[str, tuple[_Function, _Function]] = {
    "exp": (lambda x, _: x.exp(), lambda y, _: y.log()),
    "log": (lambda x, _: safe_log(x), lambda y, _: y.exp()),
    "softplus": (lambda x, _: F.softplus(x), lambda y, _: _unsoftplus(y)),
    "sigmoid": (lambda x, _: x.sigmoid(), lambda y, _: y.logit()),
    "logit": (lambda x, _: safe_log(x) - safe_log(1 - x), lambda y, _: y.sigmoid()),
    "tanh": (lambda x, _: x.tanh(), lambda y, _: y.atanh()),
    "abs": (lambda x, _: x.abs(), lambda y, _: y),
    "at_least": (lambda x, c: x.clamp(min=c), lambda y, _: y),
    "at_most": (lambda x, c: x.clamp(max=c), lambda y, _: y),
    "power": (lambda x, c: x**c, lambda y, c: y ** (1 / c)),
    "times": (lambda x, c: x * c, lambda y, c: y / c),
    "plus": (lambda x, c: x + c, lambda y, c: y - c),
}
_UNDOES = {("exp", "log"), ("log", "exp"), ("sigmoid", "logit"), ("logit", "sigmoid")}


def extend(chain: Chain, more: Chain) -> Chain:
    """One chain after another, simplified, so that two wordings of one map compare equal."""
    for step in more:
        last = chain[-1] if chain else Map("")
        if (last.kind, step.kind) in _UNDOES:
            chain = chain[:-1]
            continue
        if last.kind == step.kind == "power" and last.number % 2:  # an even power forgets the sign
            chain, step = chain[:-1], Map("power", last.number * step.number)
        if step not in (Map("power", 1), Map("times", 1), Map("plus", 0)):
            chain = (*chain, step)
    return chain


def forward(chain: Chain, x: Tensor) -> Tensor:
    """Apply the chain."""
    for kind, number in chain:
        x = _MAPS[kind][0](x, number)
    return x


def inverse(chain: Chain, y: Tensor) -> Tensor:
    """A value that the chain sends to `y`."""
    for kind, number in reversed(chain):
        y = _MAPS[kind][1](y, number)
    return y


def reach(chain: Chain, low: float, high: float) -> tuple[float, float] | None:
    """The interval onto which the chain sends [low, high], or None if `inverse` would miss part of its range."""
    for step in chain:
        if low < 0 and step.kind in ("log", "logit", "abs", "power"):
            folds = step.kind == "abs" or (step.kind == "power" and step.number % 2 == 0)
            if high <= 0 or (folds and high < -low) or (step.kind == "power" and step.number % 2 == 1):
                return None
            low = 0.0
        high = min(high, 1.0) if step.kind == "logit" else high
        ends = forward((step,), torch.tensor([low, high], dtype=torch.float64)).tolist()
        low, high = sorted(math.copysign(math.inf, end) if abs(end) > 1e150 else end for end in ends)
    return low, high
