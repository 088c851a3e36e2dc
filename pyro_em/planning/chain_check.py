"""Compare a rolled-up chain with the model's own sites, entry by entry, along one random path."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..families.forms import is_impossible
from ..posteriors import Forms, Term
from ..posteriors.listed import values_of
from ..program import Site, Strand, Timeline
from ..program.hidden import duration, hides_chain, opened
from .plan import Part


def agree(ours: Tensor, theirs: Sequence[Tensor]) -> bool:
    """Whether our log-density is the sum of theirs. torch clamps a probability of 0, so that cannot be compared."""
    total, size = sum(theirs), sum(part.abs() for part in theirs)
    close = (ours - total).abs() <= 1e-8 * size + 1e-6 * len(theirs)
    return bool((close | is_impossible(ours) | (ours.isnan() & torch.as_tensor(total).isnan())).all())


class Path:
    """A state for each latent at each step, in the first `rows` rows or in all."""

    def __init__(self, part: Part, rows: int | None) -> None:
        assert part.unit.timeline is not None
        self.part, self.rows, generator = part, rows, torch.Generator().manual_seed(0)
        self.timeline: Timeline = part.unit.timeline
        self.states: dict[Site, Tensor] = {}  # by stand-in, of shape (steps, *plates)
        self.latents: dict[str, Tensor] = {}
        sizes = [rows if rows and plate == part.plate else plate.size for plate in self.timeline.plates]
        for variable in self.timeline.variables:
            states = torch.randint(int(variable.site.num_states), (self.timeline.steps, *sizes), generator=generator)
            if variable.carried:
                states = states[self.timeline.firsts].repeat_interleave(torch.tensor(self.timeline.lengths), 0)
            self.states |= {stand_in: states.roll(lag, 0) for lag, stand_in in enumerate(variable.lags)}
            if not variable.starts_early:
                self.latents |= values_of(variable.unrolled(states))

    def disagreement(self, forms: Forms, twins: Mapping[Site, Site]) -> str | None:
        """The name of a site whose density differs, given the sites of a run along this path, under its mode."""
        terms, own = iter(self.part.engine.terms), self._opened(twins)
        for strand in self.timeline.strands:
            term, site = next(terms), strand.site
            if site.label is not None:
                next(terms)
            members = [own[site]] if site in own else [twins[member] for member in strand.members]
            theirs = torch.stack([member.weighted_log_prob().expand(member.shape) for member in members])
            theirs = theirs[0] if site in own else theirs
            scale = self.part.scale
            if isinstance(scale, Tensor) and self.part.plate is not None:
                scale = scale[: self.rows].view(-1, *[1] * (len(term.plates) - term.plates.index(self.part.plate) - 1))
            ours = self._along(term, strand, theirs.shape).factor(forms).log_density[0] * scale
            if not agree(ours, [theirs.sum(rest) if (rest := _beside_plates(site)) else theirs]):
                return strand.members[0].name
        return None

    def _opened(self, twins: Mapping[Site, Site]) -> dict[Site, Site]:
        """For each strand that was inside one of Pyro's HMMs, the same part of its twin."""
        strands = [strand for strand in self.timeline.strands if hides_chain(strand.members[0])]
        found = []
        for variable, strand in zip(self.timeline.variables, strands[::3], strict=False):
            sites = [twins[member] for member in strand.members]
            steps = sum(map(duration, sites))
            state, before = (
                self.states[lag][:steps].movedim(0, -1).reshape(*sites[0].shape, -1) for lag in variable.lags
            )
            initial, *others = opened(sites, before, state)
            found += [replace(initial, value=before[..., self.timeline.firsts]), *others]
        return {strand.site: site for strand, site in zip(strands, found, strict=True)}

    def _along(self, term: Term, strand: Strand, shape: Sequence[int]) -> Term:
        """The term on this path, cut to the twin's shape."""
        axes = self.timeline.axes(strand)
        states = []
        for latent in term.scope:
            own = self.states[latent][strand.steps[: shape[strand.axis]]]
            states.append(own[(..., *[None] * (len(term.shape) - len(axes)))].movedim(tuple(range(len(axes))), axes))
        return term.given(states, (*shape, *term.shape[len(shape) :]))


def _beside_plates(site: Site) -> list[int]:
    return sorted(set(range(len(site.shape))) - set(map(site.axis, site.plates)))
