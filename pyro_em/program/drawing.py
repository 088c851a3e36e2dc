"""Run a model or a guide with its latents really drawn, alone or for many inputs at once."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine import runtime
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .casting import Casting
from .run import Call, Reading, Run
from .sites import Role, Site, support_of
from .statements import append_dims, peel
from .timeline import Timeline

Pick = Callable[[Site], Tensor]


class Drawn(Run):
    """A run whose latents come from `latents`, or else from `pick`. With `redraw`, its observations do too."""

    def __init__(
        self,
        call: Call,
        reading: Reading,
        mode: Casting,
        latents: Mapping[str, Tensor],
        pick: Pick,
        redraw: bool = False,
    ) -> None:
        self.pick, self.redraw = pick, redraw
        super().__init__(call, reading, mode, latents)

    def _draw(self, site: Site) -> Tensor:
        if site.name in self.reading.modes:
            return super()._draw(site)
        site.role = Role.SUMMED if support_of(site.distribution).is_discrete else Role.INTEGRATED
        if site.name in self.latents:
            site.value = self.latents[site.name].expand(value_shape(site)).contiguous()
        else:
            site.value = self.pick(site)
        return site.value

    def _observe(self, site: Site, obs_mask: Tensor | None) -> Tensor:
        if not self.redraw or isinstance(site.distribution, dist.Unit):
            return super()._observe(site, obs_mask)
        whole = not site.value.is_floating_point() and support_of(site.distribution).is_discrete
        site.value = self.pick(site)
        return site.value.long() if whole else site.value  # the model may go on to index with it


@contextmanager
def whole_variables(timelines: Iterable[Timeline]) -> Iterator[dict[str, list]]:
    """Let posteriors answer for each latent of a loop at all its steps together. Gives their members, by that name."""
    variables = [own for timeline in timelines for own in timeline.variables if not own.starts_early]
    members = {f"{own.lags[0].name} onwards": own.members for own in variables}
    for name, variable in zip(members, variables, strict=True):
        variable.members = [(replace(variable.site, name=name), ...)]  # type: ignore[list-item]
    try:
        yield members
    finally:
        for variable, own in zip(variables, members.values(), strict=True):
            variable.members = own


def under(handler: Messenger, call: Call) -> Call:
    """The call under an effect handler, with the model's signature, which Pyro's own wrapper loses."""

    @wraps(call.model.forward if isinstance(call.model, torch.nn.Module) else call.model)
    def model(*args: Any, **kwargs: Any) -> Any:
        with handler:
            return call.model(*args, **kwargs)

    return replace(call, model=model)


class Unseen(Messenger):
    """Leave out of the likelihood whatever is not in the `past`, which has flags over each site's first dimensions."""

    def __init__(self, past: Mapping[str, Tensor], labels: Collection[str]) -> None:
        super().__init__()
        self.past, self.labels = past, labels

    def _pyro_sample(self, msg: dict) -> None:
        if (past := self.past.get(msg["name"])) is None:
            return
        fn, value = msg["fn"], msg["value"]
        if msg["name"] in self.labels or isinstance(peel(fn, None, 0)[0], dist.hmm.HiddenMarkovModel):
            rank = max(value.dim(), len(fn.batch_shape) + fn.event_dim)
            msg["value"] = value.double().where(append_dims(past, rank - past.dim()), math.nan)
        else:  # a gap would not do where the model goes on to use the value
            past = append_dims(past, max(len(fn.batch_shape), value.dim() - fn.event_dim) - past.dim())
            msg["mask"] = past if msg["mask"] is None else past & msg["mask"]


def value_shape(site: Site) -> tuple[int, ...]:
    """The shape of a site's value."""
    return site.shape if site.hidden else site.shape + tuple(site.distribution.event_shape)


def expanded(site: Site) -> Any:
    """The site's distribution, with an entry for each place in its plates."""
    distribution = _with_duration(with_float_arguments(site.distribution), site.value)
    return distribution if tuple(distribution.batch_shape) == site.shape else distribution.expand(site.shape)


def with_float_arguments(distribution: Any) -> Any:
    """On integer data, `Normal(x.new_zeros(...), x.new_ones(...))` holds integers, which torch cannot draw from."""
    held = vars(distribution)
    whole = [key for key in ("loc", "scale") if isinstance(held.get(key), Tensor) and not held[key].is_floating_point()]
    if whole:
        distribution = copy.copy(distribution)
        vars(distribution).update({key: held[key].to(torch.get_default_dtype()) for key in whole})
    return distribution


def _with_duration(distribution: Any, value: Tensor | None) -> Any:
    """One of Pyro's HMMs that was not told its length takes that of its observation."""
    if not isinstance(distribution, dist.hmm.HiddenMarkovModel) or distribution.duration is not None or value is None:
        return distribution
    timed: Any = copy.copy(distribution)
    timed._duration = value.shape[-timed.event_dim]
    timed._event_shape = torch.Size((timed._duration, *timed.event_shape[1:]))
    return timed


def unclamped(site: Site, log_prob: Tensor) -> Tensor:
    """The site's log-density with -inf where a probability is 0, which torch rounds up to the dtype's epsilon."""
    inner = getattr(site.distribution, "_categorical", site.distribution)
    listed = isinstance(inner, torch.distributions.Categorical | torch.distributions.Bernoulli)
    if not listed or inner._param is not vars(inner).get("probs"):
        return log_prob
    return torch.where(log_prob > math.log(2 * torch.finfo(log_prob.dtype).eps), log_prob, -math.inf)


class SafeLogs(Casting):
    """Casting under which log 0, the mark of an impossible state, passes back no gradient instead of NaN."""

    def apply(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        if name in ("log", "xlogy") and args and isinstance(args[-1], Tensor) and args[-1].is_floating_point():
            args = (*args[:-1], torch.where(args[-1] == 0, 0, args[-1]))
        return func(*args, **kwargs)


def enumerating() -> bool:
    """Whether the Pyro loss that is running the guide sums discrete sites out."""
    return any(isinstance(handler, EnumMessenger) for handler in runtime._PYRO_STACK)
