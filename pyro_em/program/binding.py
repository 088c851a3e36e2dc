"""A model or guide that runs at given values, whatever the param store and its modules hold."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..data import convert
from .casting import Casting
from .scope import default_dtype


class Bound:
    """A Pyro callable with its parameters set, in float64. It neither reads nor fills the global param store.

    A latent site among `values` takes its value from there, unless a guide or `poutine.condition` supplies another.
    """

    def __init__(self, function: Callable[..., Any], values: Mapping[str, Tensor]) -> None:
        self.function, self.values = function, values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(convert, args)), {name: convert(item) for name, item in kwargs.items()}
        mode = Casting()
        with pyro.get_param_store().scope(), default_dtype(torch.float64), _Setter(self.values, mode), mode:
            return self.function(*args, **kwargs)


class _Setter(Messenger):
    def __init__(self, values: Mapping[str, Tensor], mode: Casting) -> None:
        super().__init__()
        self.values, self.mode = values, mode

    def _pyro_param(self, msg: dict) -> None:
        if msg["name"] not in self.values:
            return
        value = self.values[msg["name"]].clone()
        value.unconstrained = lambda: value  # type: ignore[attr-defined]  # plates ask for it
        init = msg["args"][1] if len(msg["args"]) > 1 else None
        if isinstance(init, torch.nn.Parameter):
            self.mode.substitutes[id(init)] = value
        msg.update(value=init if isinstance(init, torch.nn.Parameter) else value, done=True, stop=True)

    def _pyro_sample(self, msg: dict) -> None:
        value, fn = msg["value"], msg["fn"]
        if value is None and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]].clone()
        elif msg["is_observed"] and isinstance(value, Tensor) and not value.is_floating_point():
            while hasattr(fn, "base_dist"):
                fn = fn.base_dist
            if isinstance(fn, torch.distributions.Bernoulli):  # its log_prob takes floats only
                msg["value"] = value.double()
