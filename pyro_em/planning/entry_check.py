"""Compare terms with the model's own sites, entry by entry, at one random value of the latents."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..families.forms import is_impossible
from ..posteriors import Forms, Term
from ..posteriors.blocks import integral_of, place_of
from ..posteriors.conditional import shapes_of
from ..posteriors.gathered import Gathered
from ..posteriors.listed import values_of
from ..program import Role, Site, Timeline
from ..program.hidden import duration, hides_chain, opened
from .plan import Part


def agree(ours: Tensor, theirs: Sequence[Tensor]) -> bool:
    """Whether our log-density is the sum of theirs. torch clamps a probability of 0, so that cannot be compared."""
    total, size = sum(theirs), sum(part.abs() for part in theirs)
    close = (ours - total).abs() <= 1e-8 * size + 1e-6 * len(theirs)
    return bool((close | is_impossible(ours) | (ours.isnan() & torch.as_tensor(total).isnan())).all())


def _random(latent: Site, lead: Sequence[int], size: int, generator: torch.Generator) -> Tensor:
    """States, or vectors of this size."""
    if latent.role is Role.SUMMED:
        return torch.randint(int(latent.num_states), tuple(lead), generator=generator)
    return torch.randn(*lead, size, dtype=torch.float32, generator=generator).double()  # far quicker than in float64


def _density(site: Site) -> Tensor:
    unmasked = site if site.role is Role.OBSERVED or site.mask is None else replace(site, mask=None)
    entries = unmasked.weighted_log_prob()
    return entries if entries.shape == site.shape else entries.expand(site.shape)


class Trial:
    """A value for each latent of a part. `latents` has them by name, in the first `rows` rows or in all."""

    def __init__(self, part: Part, rows: int | None) -> None:
        self.part, self.rows, self.generator = part, rows, torch.Generator().manual_seed(0)
        self.values: dict[Site, Tensor] = {}
        self.latents: dict[str, Tensor] = {}
        self._draw()

    def _draw(self) -> None:
        for latent in self.part.latents:
            own, plate = integral_of(latent, self.part.unit), self.part.plate
            self.values[latent] = values = _random(latent, [own.places], own.size, self.generator)
            batch, event = shapes_of(latent)
            values = latent.states[values.view(batch)] if latent.role is Role.SUMMED else values.view((*batch, *event))
            self.latents[latent.name] = (
                values.narrow(latent.axis(plate), 0, self.rows) if self.rows and plate else values
            )

    def _densities(self, twins: Mapping[Site, Site]) -> Iterator[tuple[str, Tensor]]:
        return ((site.name, _density(twins[site])) for site in self.part.unit.sites)

    def _aligned(self, position: int, latent: Site, shape: Sequence[int]) -> Tensor:
        """The latent's value at each entry of a site, which has been cut to `shape`."""
        return self.values[latent][
            place_of(self.part.unit, self.part.unit.sites[position], latent)[tuple(map(slice, shape))]
        ]

    def disagreement(self, forms: Forms, twins: Mapping[Site, Site]) -> str | None:
        """The name of a site whose density differs, given the sites of a run at these latents, under its mode."""
        terms, unit = iter(self.part.engine.terms), self.part.unit
        for position, (name, theirs) in enumerate(self._densities(twins)):
            term, site, shape = next(terms), unit.sites[position], tuple(theirs.shape)
            if site.label is not None:
                next(terms)
            with torch._C.DisableTorchFunction():
                own: Term = term.inner if isinstance(term, Gathered) else term
                split = own.shape[len(shape) :]  # the coordinates of a diagonal MultivariateNormal
                values = {latent: self._aligned(position, latent, shape) for latent in (*own.scope, *own.integrals)}
                values = {latent: value.unsqueeze(len(shape)) if split else value for latent, value in values.items()}
                ours = own.given(values, (*shape, *split)).entries(forms)[0].expand((*shape, *split))
                scale = unit.spread(site, self.part.scale)
                scale = scale[tuple(map(slice, shape))] if isinstance(scale, Tensor) else scale
                if not agree((ours.sum(-1) if split else ours) * scale, [theirs]):
                    return name
        return None


class Path(Trial):
    """The same along a chain. `values` is by stand-in, of shape (steps, *plates, ...)."""

    @property
    def timeline(self) -> Timeline:
        assert self.part.unit.timeline is not None
        return self.part.unit.timeline

    def _draw(self) -> None:
        timeline = self.timeline
        sizes = [self.rows if self.rows and plate == self.part.plate else plate.size for plate in timeline.plates]
        for variable in timeline.variables:
            size = integral_of(variable.lags[0]).size
            values = _random(variable.site, (timeline.steps, *sizes), size, self.generator)
            if variable.carried:
                values = values[timeline.firsts].repeat_interleave(torch.tensor(timeline.lengths), 0)
            self.values |= {stand_in: values.roll(lag, 0) for lag, stand_in in enumerate(variable.lags)}
            own = {} if variable.starts_early else variable.unrolled(values)
            if variable.site.role is Role.SUMMED:
                self.latents |= values_of(own)
                continue
            for site, value in own.items():
                (batch, event), cut = shapes_of(site), dict(zip(map(site.axis, site.plates), sizes, strict=True))
                self.latents[site.name] = value.reshape((*(cut.get(axis, 1) for axis in range(len(batch))), *event))

    def _densities(self, twins: Mapping[Site, Site]) -> Iterator[tuple[str, Tensor]]:
        strands = self.timeline.strands
        hidden = [strand for strand in strands if hides_chain(strand.members[0])]
        for variable, strand in zip(self.timeline.variables, hidden[::3], strict=False):
            sites, plates = [twins[member] for member in strand.members], len(self.timeline.plates)
            steps, event = sum(map(duration, sites)), variable.site.distribution.event_shape
            state, before = (
                self.values[lag][:steps].movedim(0, plates).reshape(*sites[0].shape, -1, *event)
                for lag in variable.lags
            )
            initial, *others = opened(sites, before, state)
            initial = replace(initial, value=before.index_select(len(sites[0].shape), self.timeline.firsts))
            yield from ((sites[0].name, _density(site)) for site in (initial, *others))
        for strand in strands[len(hidden) :]:
            yield strand.members[0].name, torch.stack([_density(twins[member]) for member in strand.members])

    def _aligned(self, position: int, latent: Site, shape: Sequence[int]) -> Tensor:
        strand = self.timeline.strands[position]
        axes, values = self.timeline.axes(strand), self.values[latent][strand.steps[: shape[strand.axis]]]
        tail = values.shape[len(axes) :]
        values = values.reshape(*values.shape[: len(axes)], *[1] * (len(shape) - len(axes)), math.prod(tail))
        values = values.movedim(tuple(range(len(axes))), axes)
        return values if tail else values[..., 0]
