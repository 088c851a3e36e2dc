"""A guide of either kind, made ready to be paired with a program."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import IntractableError
from ...program import Call, Parameter, Reading, Role, Site
from ...program.casting import Casting
from ...program.drawing import Drawn, value_shape
from ...program.modules import module_mode
from ..elbo import picks
from ..elbo.batches import Batch
from ..elbo.layout import Layout
from ..elbo.pair import Proposal
from .amortized import AmortizedGuide, weight_name
from .inputs import Inputs


def propose(guide: Callable[..., Any], layout: Layout, values: Mapping[str, Tensor] | None = None) -> Proposal:
    """The proposal of an automatic guide or of a user's. `values` are those of parameters that it does not declare."""
    if not callable(guide):
        raise TypeError(f"guide={guide!r} is not callable. A guide takes the same arguments as the model.")
    return _automatic(guide, layout) if isinstance(guide, AmortizedGuide) else _users(guide, layout, values or {})


def _automatic(guide: AmortizedGuide, layout: Layout) -> Proposal:
    if not guide.built:
        guide.build(layout)
    whole = guide.read(layout)

    @cache
    def inputs(dtype: torch.dtype) -> Inputs:
        return replace(whole, features=whole.features.to(dtype)) if whole.features.is_floating_point() else whole

    def call(batch: Batch, in_plates: bool) -> Call:
        taken = inputs(torch.get_default_dtype()).take(batch.rows, guide.heads)
        taken = taken if batch.numbers is None else replace(taken, features=batch.numbers)
        return Call(guide.draw if in_plates else guide.propose, (taken,))

    parameters = {}
    for own_name, weight in guide.named_parameters():
        name = weight_name(own_name)
        if weight.requires_grad:
            parameters[name] = Parameter(name, weight.detach().to(torch.float64, copy=True), constraints.real, weight)
    return Proposal(
        call, tuple(name for name, slot in whole.slots.items() if slot.known is None), parameters, None, whole
    )


def _users(guide: Callable[..., Any], layout: Layout, values: Mapping[str, Tensor]) -> Proposal:
    def call(batch: Batch, in_plates: bool) -> Call:
        return replace(batch.call, model=guide)

    program = layout.program
    reading = Reading(program.parameters, values, gappy=frozenset())
    with torch.no_grad(), module_mode(False, guide):
        run = Drawn(replace(program.call, model=guide), reading, Casting(), {}, picks.draw)
    names = tuple(layout.model_name(site.name) for site in run.sites if site.role is not Role.OBSERVED)
    for site in layout.latents:
        if site.role is Role.INTEGRATED and site.name not in names and not program.tape.escaped:
            raise IntractableError(
                f"site {site.name!r} is a continuous latent that the guide does not draw. Draw it in the guide under "
                "that name, or leave `guide` out to have one built."
            )
    for site in (site for site in run.sites if site.role is not Role.OBSERVED):
        known = layout.sites.get((layout.model_name(site.name), False))
        if known is not None and known.role is not Role.OBSERVED:
            _require_same_shape(site, known)
        elif known is not None and not known.split:
            raise ValueError(f"site {site.name!r} is observed in the model, so the guide must not draw it")
    parameters = {name: item for name, item in run.parameters.items() if name not in program.parameters}
    auxiliary = {site.name: site for site in run.sites if (layout.model_name(site.name), False) not in layout.sites}
    return Proposal(call, names, parameters, guide, auxiliary=auxiliary)


def _require_same_shape(guide: Site, site: Site) -> None:
    if (
        value_shape(guide) != value_shape(site)
        or len(guide.shape) - guide.event_rank != len(site.shape) - site.event_rank
    ):
        raise ValueError(
            f"site {site.name!r} has shape {value_shape(site)} in the model and {value_shape(guide)} in the guide, or "
            "other event dimensions. Give it the same plates and the same `.to_event()` in both."
        )
