"""A model or guide that runs at given values, whatever the param store and its modules hold."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..data import convert
from ..errors import DataError
from .casting import Casting
from .densities import Gappy, for_any_loss
from .recording import record
from .run import Call, Reading
from .scope import default_dtype, isolated, unhandled
from .sites import support_of


class Bound:
    """A Pyro callable with its parameters set, in float64. It neither reads nor fills the global param store.

    A latent site among `values` takes its value from there, unless a guide or `poutine.condition` supplies another.
    Missing entries of an observation are left out of its log-density.
    """

    def __init__(self, function: Callable[..., Any], values: Mapping[str, Tensor]) -> None:
        self.function, self.values = function, values
        self._maskable: set[str] = set()  # discrete sites with gaps, whose value the model is known not to use

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(convert, args)), {name: convert(item) for name, item in kwargs.items()}
        mode = Casting()
        setter = _Setter(self.values, mode)
        try:
            with pyro.get_param_store().scope(), default_dtype(torch.float64), setter, mode:
                return self.function(*args, **kwargs)
        finally:  # also if the model tripped on a gap
            if setter.gappy - self._maskable:
                self._refuse_labels(Call(self.function, args, kwargs))
                self._maskable |= setter.gappy

    def _refuse_labels(self, call: Call) -> None:
        """A gap that later sites depend on is a latent, and a mask would not sum it out."""
        try:
            with unhandled(), isolated(0):
                sites = record(call, Reading(values=self.values)).sites
        except DataError as error:  # Pyro's traces rebuild an error from its text alone, which a DataError cannot take
            raise ValueError(str(error)) from None
        for site in (site for site in sites if site.label is not None and not site.split):
            raise ValueError(
                f"site {site.name!r}: some values are NaN and later sites depend on them, which Pyro's own tools "
                "cannot sum out. Mark the known values with `obs_mask=` instead."
            )


class _Setter(Messenger):
    def __init__(self, values: Mapping[str, Tensor], mode: Casting) -> None:
        super().__init__()
        self.values, self.mode = values, mode
        self.gappy: set[str] = set()  # discrete sites with gaps, other than those that `obs_mask` makes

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
        msg["fn"] = fn = for_any_loss(msg)
        if isinstance(fn, Gappy) and support_of(fn).is_discrete and not msg["name"].endswith("_observed"):
            self.gappy.add(msg["name"])
