"""Which continuous latents have an exact Gaussian posterior."""

import torch

from ..families import family_of
from ..families.gaussian import LogNormal, MultivariateNormal, Normal
from ..program import Program, Role, Site, inputs_of
from .linear import is_linear


def nonlinearity(program: Program, site: Site) -> str | None:
    """Why the site's log-density is not quadratic in the continuous latents; None if it is, or is free of them."""
    names = {latent.name: latent for latent in program.integrals(site)}
    if not names:
        return None
    family, kind = family_of(site.distribution), type(site.distribution).__name__
    if not isinstance(family, Normal | MultivariateNormal) or (
        isinstance(family, LogNormal) and site.role is not Role.OBSERVED
    ):
        return f"site {site.name!r} is a {kind}"
    with torch.no_grad(), program.tape:
        loc, scale = (argument.tensor for argument in family.read(site.distribution).values())
    others = [scale, site.mask, site.scale, *([site.value] if site.role is Role.OBSERVED else [])]
    if not inputs_of(*map(program.value, others)).isdisjoint(names):
        return f"the scale, mask or value of site {site.name!r} depends on a continuous latent"
    if not inputs_of(*map(program.value, (site.value, site.scale, site.mask))).isdisjoint(program.parameters):
        return f"the value or weight of site {site.name!r} depends on a parameter"
    return None if is_linear(program.value(loc), names) else f"the location of site {site.name!r} is not linear in them"
