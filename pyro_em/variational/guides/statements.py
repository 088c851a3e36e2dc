"""What a guide must state for Pyro's own tools, beyond its latents: plates, point masses and missing observations."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from ...program import Program, Role, Site
from ..elbo.layout import UNOBSERVED, Layout

# The suffix of the parameter that holds a global latent's value.
MODE = "_mode"


@contextmanager
def drawing_gaps(program: Program, run_model: Callable[[], Any]) -> Iterator[None]:
    """After the latents drawn inside, draw the gaps from the model given those, so that their densities cancel."""
    gaps = [site.name + UNOBSERVED for site in program.sites if site.split and site.role is Role.OBSERVED]
    if not gaps:
        yield
        return
    with poutine.trace() as latents:
        yield
    poutine.block(poutine.replay(run_model, latents.trace), expose=gaps)()


def point_masses(program: Program, skipped: Collection[str] = ()) -> dict[str, Tensor]:
    """Guide statements for the latents that have the role of a parameter."""
    values = {}
    for site in (site for site in program.sites if site.role is Role.MODE and site.name not in skipped):
        item = program.parameters[site.name]
        value = pyro.param(site.name + MODE, item.value.to(torch.get_default_dtype(), copy=True), item.constraint)
        with within(site, {}):
            event_dim = site.event_rank + len(site.distribution.event_shape)
            values[site.name] = pyro.sample(site.name, dist.Delta(value, event_dim=event_dim))
    return values


def subsampled_plates(program: Program) -> dict[str, Any]:
    """The plates that the model subsamples. The guide draws their indices, and Pyro replays them to the model."""
    dims = {plate.name: plate.dim for site in program.sites for plate in site.plates}
    rows = Layout(program).plate if program.subsample_sizes else None
    return {
        name: pyro.plate(name, size, subsample_size if rows and name == rows.name else None, dim=dims.get(name))
        for name, (size, subsample_size) in program.subsample_sizes.items()
    }


@contextmanager
def within(site: Site, plates: Mapping[str, Any]) -> Iterator[None]:
    """The site's plates: those given, and otherwise new ones."""
    with ExitStack() as stack:
        for plate in site.plates:
            if plate.name:  # with no size, a plate leaves the model's own indices alone
                stack.enter_context(plates.get(plate.name) or pyro.plate(plate.name, dim=plate.dim))
        yield
