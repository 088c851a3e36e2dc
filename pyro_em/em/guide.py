"""The true posterior as a Pyro guide."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ..planning import Plan
from ..posteriors.listed import batch_shape, distribution, state_of, values_of
from ..program import Program, Role, Site, broadcast_shape
from ..program.scope import unhandled
from ..program.statements import for_batch

Planner = Callable[[tuple, dict, Mapping[str, Tensor]], tuple[Plan, Mapping[str, Tensor], torch.dtype]]


class ExactGuide:
    """Draws each discrete latent given those drawn before, and each parameter with a prior at its value.

    It returns the draws by name. The path inside a `DiscreteHMM` is among them, but is no site of its trace.

    `planner(args, kwargs, subsamples)` gives the plan, the parameters and the model's floating-point type.
    """

    def __init__(self, model: Callable[..., Any], planner: Planner) -> None:
        self.model, self.planner = model, planner

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        with unhandled():
            plan, params, dtype = self.planner(args, kwargs, {})
        if sizes := plan.program.subsample_sizes:  # the model replays the rows that the guide chooses
            subsamples = {name: pyro.plate(name, *both).indices for name, both in sizes.items()}
            with unhandled():
                plan, params, dtype = self.planner(args, kwargs, subsamples)
        with unhandled():
            posterior = plan.posterior(params)
        program, values = plan.program, {}
        for site in program.sites:
            if site.role is Role.MODE:
                event_dim = site.event_rank + len(site.distribution.event_shape)
                values[site.name] = _sample(
                    program, site, dist.Delta(params[site.name].to(dtype, copy=True), event_dim=event_dim)
                )
        rank = max((len(_batch(site)) for site in program.latents), default=0)

        def choose(site: Site, logits: Any) -> Tensor:
            if not isinstance(logits, Tensor):  # a continuous latent comes with its distribution
                getattr(logits, "base_dist", logits).dtype = dtype
                values[site.name] = _sample(program, site, logits)
                return values[site.name]
            fn = distribution(site, logits.to(dtype))
            own = len(_batch(site))
            if (lead := len(fn.batch_shape) - own) and own < rank:  # dimensions from outside lie left of every plate
                fn = distribution(
                    site, logits.to(dtype).reshape(*logits.shape[:lead], *[1] * (rank - own), *logits.shape[lead:])
                )
            if site.hidden or (site.label is not None and not site.split):
                value = fn.sample()
            else:
                value = values[_latent_name(site)] = _sample(program, site, fn)
            states = state_of(site.states, value)
            states = states.expand(broadcast_shape(states.shape, _batch(site)))  # an enumerated value has no plates
            return states.reshape(
                (*states.shape[: max(states.dim() - rank, 0)], *(plate.size for plate in site.plates))
            )

        inside = {
            site: own for site, own in posterior.walk(choose).items() if site.hidden and site not in program.position
        }
        paths = {site.name: own for site, own in inside.items() if site.role is Role.INTEGRATED}
        paths |= values_of({site: own for site, own in inside.items() if site.role is Role.SUMMED})
        if gaps := [_latent_name(site) for site in program.sites if site.split and site.label is None]:
            # Given the latents, the posterior of a missing observation is the model's own distribution.
            poutine.block(poutine.condition(self.model, data=values), expose=gaps)(*args, **kwargs)
        return values | paths


def _batch(site: Site) -> tuple[int, ...]:
    return batch_shape(site, [plate.size for plate in site.plates])


def _latent_name(site: Site) -> str:
    return site.name + "_unobserved" * site.split


def _sample(program: Program, site: Site, fn: Any) -> Tensor:
    """A sample statement in the plates of the model's, with its scale and mask, so that their densities cancel."""
    mask = site.mask if isinstance(program.value(site.mask), Tensor) else None
    masks = [] if mask is None else [for_batch(mask, site.event_rank)]
    masks += (
        [~for_batch(site.present, site.event_rank + len(site.distribution.event_shape))]
        if site.present is not None
        else []
    )
    with ExitStack() as stack:
        with poutine.block():  # the model chooses its own indices
            plates = [pyro.plate(plate.name, plate.size, dim=plate.dim) for plate in site.plates if plate.name]
        for handler in (*plates, *(poutine.mask(mask=mask) for mask in masks)):
            stack.enter_context(handler)
        stack.enter_context(poutine.scale(scale=for_batch(site.scale, site.event_rank)))
        return pyro.sample(_latent_name(site), fn)
