"""The data that a model saw: its observed sites, and the arguments beside them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import IntractableError
from ..program import Call, Program, Role, Site, broadcast_shape
from ..program.drawing import value_shape
from ..program.series import hides_states
from ..program.sites import support_of
from ..program.statements import append_dims, peel


def data_sites(program: Program) -> list[Site]:
    """The sites that hold observations, partly known labels among them."""
    given = [site for site in program.sites if site.role is Role.OBSERVED or site.label is not None]
    return [site for site in given if not isinstance(site.distribution, dist.Unit)]


def full_shape(site: Site) -> tuple[int, ...]:
    """The shape of a site's value. Pyro's HMMs leave the length of their event to the data."""
    return tuple(broadcast_shape(value_shape(site), site.value.shape))


def entries(sites: Iterable[Site]) -> int:
    """The size of one draw of these sites."""
    return sum(math.prod(full_shape(site)) for site in sites)


def require_simulable(program: Program) -> None:
    """Raise if running the model forward would not give data of the shape and the density that were fitted."""
    for site in (site for unit in program.units for site in unit.sites if isinstance(site.distribution, dist.Unit)):
        raise IntractableError(
            f"the model cannot be simulated, since the `pyro.factor` {site.name!r} is part of its likelihood and a "
            "simulation would ignore it. Write that term as a distribution with `obs=`."
        )
    for site in data_sites(program):
        if not hides_states(site) and full_shape(site) != value_shape(site):
            raise IntractableError(
                f"site {site.name!r} cannot be simulated, since its distribution does not know how long the data are. "
                "Give it the event shape of the data."
            )
        if isinstance(site.distribution, torch.distributions.Multinomial):
            totals = observed(site).sum(-1)
            if ((totals - site.distribution.total_count).abs() > 0).any():
                raise IntractableError(
                    f"site {site.name!r} cannot be simulated, since a Multinomial draws `total_count="
                    f"{site.distribution.total_count}` in every row, and the data have other totals."
                )


def _given(site: Site) -> Tensor:
    return (site.value if site.label is None else site.label).expand(full_shape(site))


def site_observing(program: Program, argument: Tensor) -> Site | None:
    """The site whose observations are this very argument."""
    for site in data_sites(program):
        if full_shape(site) == argument.shape and torch.all((_given(site) == argument) | observed(site).isnan()):
            return site
    return None


def as_counts(site: Site, value: Tensor) -> Tensor:
    """Discrete values as integers, which is how ArviZ's plots know them."""
    discrete = support_of(site.distribution).is_discrete
    return value.long() if discrete and torch.equal(value, value.long().to(value.dtype)) else value


def _steps_unmasked(site: Site) -> Tensor | None:
    """The mask on the emissions of a `DiscreteHMM`, without its dimension of states."""
    if type(site.distribution) is not dist.DiscreteHMM:
        return None
    emission, mask, rank = peel(site.distribution.observation_dist, None, 0)
    mask = mask.any(-1 - rank) if mask is not None and mask.dim() > rank else mask
    return append_dims(mask, len(emission.event_shape))


def observed(site: Site) -> Tensor:
    """The site's data, with NaN where it is missing or masked."""
    value = _given(site)
    mask = None if site.mask is None else site.mask[(..., *[None] * len(site.distribution.event_shape))]
    for seen in (site.present, mask, _steps_unmasked(site)):
        if seen is not None and not seen.all():
            value = value.double().where(seen, math.nan)
    return as_counts(site, value)


def each_entry(name: str, item: Any, change: Callable[[str, Any], Any]) -> Any:
    """An argument, with `change` applied to it or, in a dict, list or tuple, to each entry under a dotted name."""
    if type(item) is dict:
        return {key: each_entry(f"{name}.{key}", entry, change) for key, entry in item.items()}
    if type(item) in (list, tuple):
        return type(item)(each_entry(f"{name}.{key}", entry, change) for key, entry in enumerate(item))
    return change(name, item)


def with_arguments(program: Program, change: Callable[[str, Any], Any]) -> Call:
    """The program's call, with `change` applied to each argument by its name."""
    call = program.call
    changed = [each_entry(name, item, change) for name, item in program.named_arguments.items()]
    kwargs = dict(zip(call.kwargs, changed[len(call.args) :], strict=True))
    return replace(call, args=tuple(changed[: len(call.args)]), kwargs=kwargs)


def arguments(program: Program) -> dict[str, Tensor]:
    """The model's tensor arguments, those in dicts and lists among them."""
    found: dict[str, Any] = {}
    with_arguments(program, found.setdefault)
    return {name: item for name, item in found.items() if isinstance(item, Tensor)}


def covariates(program: Program) -> dict[str, Tensor]:
    """The arguments that no site observes."""
    return {name: item for name, item in arguments(program).items() if site_observing(program, item) is None}
