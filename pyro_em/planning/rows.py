"""How much each row counts: the user's weights, the model's `poutine.scale`, and rows with nothing observed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import IntractableError
from ..program import Node, Plate, Program, Role, Site, Unit


@dataclass(frozen=True)
class Rows:
    """The latents' scale applies outside the sum over their states; any other site's scale is relative to it."""

    latents: list[Site]
    unit: Unit
    scale: Tensor | float
    weights: Tensor | None  # scale and all; None for ones

    def divisor(self, site: Site) -> Tensor | float:
        """The scale, in the site's dimensions."""
        return self.unit.spread(
            site, self.scale.masked_fill(self.scale == 0, 1) if isinstance(self.scale, Tensor) else self.scale
        )


def rows_of(program: Program, weights: Tensor | None) -> dict[Unit, Rows]:
    """The rows of each independent set."""
    sizes = [unit.rows for unit in program.units]
    found = {}
    for unit, own in zip(program.units, [None] * len(sizes) if weights is None else weights.split(sizes), strict=True):
        latents = [site for site in unit.sites if site.role is not Role.OBSERVED]
        scale = _common_scale(program, unit, latents)
        for factor in (scale if isinstance(scale, Tensor) or scale != 1 else None, _informative(program, unit)):
            if factor is not None:
                own = factor * (torch.ones(unit.rows, dtype=torch.float64) if own is None else own)
        found[unit] = Rows(latents, unit, scale, own)
    return found


def _by_row(site: Site, plate: Plate | None, tensor: Tensor) -> Tensor:
    tensor = tensor.expand(site.shape)
    return tensor.reshape(1, -1) if plate is None else tensor.movedim(site.axis(plate), 0).reshape(plate.size, -1)


def _common_scale(program: Program, unit: Unit, latents: list[Site]) -> Tensor | float:
    if all(not isinstance(site.scale, Tensor) and site.scale == latents[0].scale for site in latents):
        return float(latents[0].scale) if latents else 1.0
    scales = [_by_row(site, unit.plate, torch.as_tensor(site.scale).double()) for site in latents]
    for site, scale in zip(latents, scales, strict=True):
        if isinstance(program.value(site.scale), Node) or (scale != scales[0][:, :1]).any():
            raise IntractableError(
                f"the latent {site.name!r} has a `poutine.scale` that is fitted, or that differs from the other "
                'latents of its row. Give all the latents of a row one fixed scale, or use inference="vae".'
            )
    return float(scales[0][0, 0]) if unit.plate is None else scales[0][:, 0].contiguous()


def _informative(program: Program, unit: Unit) -> Tensor | None:
    """Which rows have anything observed, or None if all have. The others would only slow the fit down."""
    found = torch.zeros(unit.rows, dtype=torch.bool)
    for site in unit.sites:
        if site.role is Role.OBSERVED or site.label is not None:
            masks = [mask for mask in (site.mask, site.seen) if isinstance(program.value(mask), Tensor)]
            if not masks:
                return None
            found |= unit.by_row(site, (masks[0] & masks[-1]).double()) > 0  # type: ignore[operator, union-attr]
    return None if found.all() else found
