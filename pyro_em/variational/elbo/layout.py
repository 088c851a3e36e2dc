"""Where a model's rows are, and which of its discrete latents a bound can sum over."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import IntractableError
from ...planning.tractable import require_whole_values
from ...program import MOST_STATES, Call, Plate, Program, Role, Site
from ...program.modules import module_mode
from ...program.sites import JOINT_NORMALS
from .groups import GroupWeights

# Joint states of a guide's discrete latents that are still summed out; each costs a pass through the model.
MOST_LISTED = 1024
MOST_LISTED_WITH_NETWORKS, MOST_LISTED_IN_CHAINS = 128, 64
# A model with this many weights in modules counts as having networks.
NETWORK_WEIGHTS = 1000
# What Pyro appends to the name of the latent part of a site with `obs_mask`.
UNOBSERVED = "_unobserved"

Key = tuple[str, bool]


def key_of(site: Site) -> Key:
    """A name for a site that tells a mixture's hidden class from its observation."""
    return site.name, site.hidden


def _same_gaps(one: Site, other: Site) -> bool:
    pairs = (one.present, other.present), (one.mask, other.mask)
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


class Layout:
    """The plates of a program as axes of one tensor, and its sites as independent units.

    `group_weights` has an entry for each group of long data.
    """

    def __init__(self, program: Program, group_weights: Tensor | None = None) -> None:
        self.program = program
        self.groups = None if group_weights is None else GroupWeights(program, group_weights)
        self.sites = {key_of(site): site for site in program.sites}
        self.unit_of = {key_of(site): index for index, unit in enumerate(program.units) for site in unit.sites}
        self.plates = sorted({plate for site in program.sites for plate in site.plates})
        self.latents = [site for site in program.sites if site.role in (Role.SUMMED, Role.INTEGRATED)]
        self.data = [site for site in program.sites if site.role is Role.OBSERVED and key_of(site) in self.unit_of]
        for site in (site for site in self.data if not isinstance(site.distribution, JOINT_NORMALS)):
            require_whole_values(program, site)

    @cached_property
    def plate(self) -> Plate | None:
        """The plate to amortize over. Rows that are independent only given some shared latent count too."""
        if len(self.program.units) != 1 or self.program.row_plate is not None:
            return self.program.row_plate
        scored = [set(site.plates) for site in self.data if not isinstance(site.distribution, dist.Unit)]
        common = set.intersection(*scored) if scored else set()
        return max((plate for plate in common if plate.dim < 0), key=lambda plate: plate.size, default=None)

    @property
    def rows(self) -> int:
        return self.program.rows if self.plate is None else self.plate.size

    @property
    def row_axis(self) -> int:
        """The rows' dimension, from the end, in a tensor that `arrange` has made."""
        assert self.plate is not None
        return self.plates.index(self.plate) - len(self.plates) - 1

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Such tensors for successive chunks of the rows, as one."""
        return parts[0] if len(parts) == 1 else torch.cat(list(parts), self.row_axis)

    @property
    def has_shared_latents(self) -> bool:
        """Whether the rows are tied together by a latent that they share."""
        return self.plate != self.program.row_plate

    @cached_property
    def network_weights(self) -> int:
        """The number of weights in the model's modules, or 0 if they are too few to be a network."""
        parameters = self.program.free.values()
        count = sum(item.value.numel() for item in parameters if isinstance(item.leaf, torch.nn.Parameter))
        return count if count >= NETWORK_WEIGHTS else 0

    @cached_property
    def common_scale(self) -> Tensor | None:
        """What each row is scaled by, if all the sites have the same scale: it then applies outside every integral."""
        scales = []
        for site in (self.sites[key] for key in self.unit_of):
            scale, axes = torch.as_tensor(site.scale, dtype=torch.float64), self.axes_of(site)
            if scale.numel() > 1:
                if self.program.row_plate not in axes or scale.numel() != self.rows:
                    return None
                scale = self.arrange(scale[(None,) * (len(site.shape) - scale.dim())], axes)
            scales.append(scale.flatten().expand(self.program.rows))
        return scales[0] if scales and all(torch.equal(scale, scales[0]) for scale in scales) else None

    @cached_property
    def call(self) -> Call:
        """The model's call, with 0 for NaN in covariates. Those are under a mask, but would still spoil gradients."""
        call = self.program.call
        for position, item in enumerate(call.args):
            if isinstance(item, Tensor) and item.is_floating_point() and item.isnan().any():
                filled = item.nan_to_num(0.0, torch.inf, -torch.inf)
                trial = replace(call, args=(*call.args[:position], filled, *call.args[position + 1 :]))
                with torch.no_grad(), module_mode(False, call.model):
                    sites = self.program.run({}, {}, trial).sites
                if all(map(_same_gaps, sites, self.program.sites)):
                    call = trial
        return call

    def listed(self, drawn: Collection[str]) -> tuple[list[Site], list[Site]]:
        """The discrete latents to sum over: among those that a guide draws, and among the rest. Outer ones first."""
        chosen: list[Site] = []
        for site in self.program.summed:
            if site.hidden or site.name not in drawn:
                if not self._fits(site, chosen, MOST_STATES):
                    raise IntractableError(
                        f"site {site.name!r} is not in the guide, and its states cannot be summed out row by row. "
                        "Draw it in the guide."
                    )
                chosen.append(site)
        left = list(chosen)
        for site in sorted(self.program.summed, key=lambda site: site.label is None):
            most = self._most_listed[self.unit_of[key_of(site)]] if site.label is None else self._most_states
            outside = all(set(site.plates) <= set(other.plates) for other in self.beside(site, left))
            if site not in left and outside and self._fits(site, chosen, most):
                chosen.append(site)
        ordered = sorted((site for site in self.program.summed if site in chosen), key=lambda site: len(site.plates))
        return [site for site in ordered if site not in left], [site for site in ordered if site in left]

    @property
    def _most_states(self) -> int:
        return MOST_LISTED_WITH_NETWORKS if self.network_weights else MOST_LISTED

    @cached_property
    def _most_listed(self) -> list[int]:
        """For each unit. A loop is listed whole or not at all: its first steps cost much and spare little noise."""
        limits = []
        for unit in self.program.units:
            latents = [site for site in unit.sites if site.role is not Role.OBSERVED and not site.hidden]
            lines = {site.name: site.statement for site in latents}
            chain = any(lines.get(name) == s.statement for s in latents for name in self.program.inputs(s) - {s.name})
            most = MOST_LISTED_IN_CHAINS if chain else self._most_states
            summed = [site for site in latents if site.role is Role.SUMMED]
            looped = len({site.statement for site in summed}) < len(summed)
            limits.append(
                0 if looped and sum(math.log2(site.num_states) for site in summed) > math.log2(most) else most
            )
        return limits

    def beside(self, site: Site, others: list[Site]) -> list[Site]:
        """Those of `others` that are in the same unit."""
        return [other for other in others if self.unit_of[key_of(other)] == self.unit_of[key_of(site)]]

    def _fits(self, site: Site, chosen: list[Site], most: int) -> bool:
        """Whether giving every place of the latent the same state, in turn, shows all that each site can be."""
        near, own = self.beside(site, chosen), set(site.plates)
        if site.name in self.program.tape.escaped or math.prod(s.num_states for s in (site, *near)) > most:
            return False
        for user in self.program.units[self.unit_of[key_of(site)]].sites:
            inputs = self.program.inputs(user)
            nested = (own <= set(s.plates) or own >= set(s.plates) for s in near if s.name in inputs)
            if site.name in inputs and not (own <= set(user.plates) and all(nested)):
                return False
        return True

    def model_name(self, name: str) -> str:
        """The model's name for a guide's site."""
        known = self.sites.get((name.removesuffix(UNOBSERVED), False))
        return known.name if known is not None and known.split else name

    def axes_of(self, site: Site) -> dict[Plate, int]:
        """The plates of a site of some run, each with its dimension in the site's shape."""
        if (known := self.sites.get(key_of(site))) is not None:
            return {plate: known.axis(plate) for plate in known.plates}
        along = self.plate and self.plate.dim
        found = {self.plate if self.plate and p.dim == along else p: site.axis(p) for p in site.plates}
        return {plate: axis for plate, axis in found.items() if plate in self.plates}

    def arrange(self, tensor: Tensor, axes: dict[Plate, int]) -> Tensor:
        """A site's tensor with one dimension for each plate of the model, and a last one for all else."""
        sizes = [tensor.shape[axes[plate]] if plate in axes else 1 for plate in self.plates]
        return tensor.movedim(tuple(axes.values()), tuple(range(len(axes)))).reshape(*sizes, -1)
