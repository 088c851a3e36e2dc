"""Guide statements for the missing observations that `obs_mask` turns into latents."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine

from ...program import Program, Role
from ..elbo.layout import UNOBSERVED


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
