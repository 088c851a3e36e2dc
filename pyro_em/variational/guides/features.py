"""What the encoder sees of each row: its observations and covariates, as standardised columns."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import DataError
from ...program import Site, ancestors, compact
from ...program.drawing import value_shape
from ...program.sites import base_constraint, support_of
from ..elbo.layout import Layout

# Up to this many columns, a source also gives their squares, which are what a Gaussian's log-density is linear in.
NARROW = 32
# Beyond this many, rows are taken to be like images or documents.
WIDE = 128
# A covariate of whole numbers with at most this many values is taken for a category.
MOST_LEVELS = 64
# Beyond this many indicator columns, a site's categories are counted over its places instead.
MOST_INDICATORS = 20_000
OBSERVATION = -1


@dataclass(frozen=True)
class Source:
    """A tensor with a part for each row: a site's observation, or a constant in the dataflow to its distribution."""

    site: str
    position: int  # among the site's constants, or OBSERVATION
    axis: int  # of the rows
    width: int  # entries in a row
    levels: int = 0  # of a category
    log: bool = False

    def columns(self, layout: Layout, rows: int) -> tuple[Tensor, Tensor]:
        """The coded entries, with NaN for the missing ones, and which are missing."""
        entries = self._entries(layout, rows)
        missing = entries.isnan()
        if not self.levels:
            return (entries.clamp(min=1e-300).log() if self.log else entries), missing
        known = (entries >= 0) & (entries < self.levels)
        codes = torch.where(known, entries, 0).long()
        apart = self.width * self.levels <= MOST_INDICATORS
        codes = codes + torch.arange(self.width) * self.levels if apart else codes
        counts = entries.new_zeros(rows, self.levels * (self.width if apart else 1))
        return counts.scatter_add(1, codes, known.to(counts.dtype)), missing

    def _entries(self, layout: Layout, rows: int) -> Tensor:
        site = layout.sites.get((self.site, False))
        tensor = None if site is None else _tensors(layout, site).get(self.position)
        if tensor is None or tensor.dim() <= self.axis or tensor.shape[self.axis] not in (1, rows):
            return torch.full((rows, self.width), torch.nan, dtype=torch.float64)
        entries = tensor.movedim(self.axis, 0).reshape(tensor.shape[self.axis], -1).double()
        if entries.shape[1] not in (1, self.width):
            raise DataError(
                self.site,
                f"a row has {entries.shape[1]} entries, but the guide's encoder was built for {self.width}. "
                "Pad the rows to the same size, or pass a guide of your own.",
            )
        return entries.expand(rows, self.width)


@dataclass(frozen=True)
class Coding:
    """How rows become features. It is settled on the training data, and then holds for all data."""

    sources: tuple[Source, ...]
    centre: Tensor  # of the sources' columns, then of the flags for their missing entries
    spread: Tensor
    kept: Tensor
    squared: Tensor  # positions among the kept

    @property
    def width(self) -> int:
        return len(self.kept) + len(self.squared)

    def __call__(self, layout: Layout, rows: int, dtype: torch.dtype) -> Tensor:
        columns = _joined([source.columns(layout, rows) for source in self.sources], rows, self.kept)
        features = columns.sub_(self.centre).div_(self.spread).nan_to_num_(0.0, 0.0, 0.0).to(dtype)
        return torch.cat([features, (features[:, self.squared].square() - 1) / 2], 1) if len(self.squared) else features

    @classmethod
    def of(cls, layout: Layout) -> "Coding":
        """Every observed column is kept, in order. A covariate or a flag is kept if it varies and is new."""
        sources = _sources(layout)
        coded = [source.columns(layout, layout.rows) for source in sources]
        widths = [values.shape[1] for values, _ in coded]
        observed = sum(width for width, source in zip(widths, sources, strict=True) if source.position == OBSERVATION)
        total = sum(widths) + sum(source.width for source in sources)
        flagged = torch.cat([torch.ones(sum(widths), dtype=torch.bool), *(missing.any(0) for _, missing in coded)])
        candidates = torch.arange(total)[flagged]
        columns = _joined(coded, layout.rows, candidates).nan_to_num_(torch.nan, torch.nan, torch.nan)
        centre = columns.nanmean(0).nan_to_num()
        deviations = columns.sub_(centre).nan_to_num_()
        keep = _first_of_each(deviations)
        keep[:observed] = True
        low, high = deviations.amin(0), deviations.amax(0)
        # A rare value must not become a huge input.
        spread = torch.maximum(deviations.norm(dim=0) / layout.rows**0.5, (high - low) / 16)
        fractions = (low + centre >= -1e-9) & (high + centre <= 1 + 1e-9)
        two_valued = ((deviations == low) | (deviations == high) | (deviations == 0)).all(0)
        narrow = int(keep.sum()) <= NARROW
        spread = torch.where((spread == 0) | (fractions & (two_valued | (not narrow))), 1.0, spread)
        squared = (~two_valued[keep]).nonzero()[:, 0] if narrow else torch.zeros(0, dtype=torch.long)
        return cls(tuple(sources), centre[keep], spread[keep], candidates[keep], squared)


def _joined(coded: list[tuple[Tensor, Tensor]], rows: int, kept: Tensor) -> Tensor:
    """The kept columns among all the values followed by all the flags."""
    parts, start = [torch.zeros(rows, 0, dtype=torch.float64)], 0
    for block in [values for values, _ in coded] + [missing for _, missing in coded]:
        own = kept[(kept >= start) & (kept < start + block.shape[1])] - start
        parts.append((block if len(own) == block.shape[1] else block[:, own]).double())
        start += block.shape[1]
    return torch.cat(parts, 1)


def _first_of_each(deviations: Tensor) -> Tensor:
    """Which columns vary, and are not a multiple of an earlier one."""
    probe = torch.randn(len(deviations), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    size = deviations.norm(dim=0)
    marks = ((probe @ deviations).abs() / size).round(decimals=9).tolist()
    first = {mark: position for position, mark in reversed(list(enumerate(marks)))}
    new = torch.tensor([first.get(mark) == position for position, mark in enumerate(marks)], dtype=torch.bool)
    return new & (deviations.amax(0) > deviations.amin(0))


def _sources(layout: Layout) -> list[Source]:
    observations, covariates = [], []
    for site in layout.sites.values():
        if site.hidden or layout.plate not in site.plates or layout.plate is None:
            continue
        for position, tensor in _tensors(layout, site).items():
            if position == OBSERVATION:
                coded = isinstance(site.distribution, torch.distributions.Categorical)
                support = base_constraint(support_of(site.distribution))
                positive = support in (constraints.positive, constraints.nonnegative) and not (tensor <= 0).any()
                levels = site.distribution.param_shape[-1] if coded else 0
                width = tensor.numel() // layout.rows
                observations.append(Source(site.name, position, site.axis(layout.plate), width, levels, positive))
            elif layout.rows in tensor.shape and layout.rows > 1:
                whole = tensor.dtype == torch.long and tensor.min() >= 0 and 2 <= tensor.max() < MOST_LEVELS
                levels = int(tensor.max()) + 1 if whole and len(tensor.unique()) < layout.rows else 0
                axis, width = tensor.shape.index(layout.rows), tensor.numel() // layout.rows
                covariates.append(Source(site.name, position, axis, width, levels))
    return observations + covariates


def _tensors(layout: Layout, site: Site) -> dict[int, Tensor]:
    """The site's observation, with NaN where it does not count, and the constants that its density is made from."""
    program = layout.program
    value = program.value(site.value)
    roots = [*program.arguments(site).values(), *([] if isinstance(value, Tensor) else [value])]
    if (hidden := layout.sites.get((site.name, True))) is not None:
        roots += program.arguments(hidden).values()
    constants = [item for node in ancestors(roots) for item in node.operands()] + roots
    found = dict(enumerate(compact(item) for item in constants if isinstance(item, Tensor)))
    if site in layout.data and isinstance(value, Tensor) and value.numel():
        observation, mask = site.value.expand(value_shape(site)).double(), site.mask
        event_dim = len(site.distribution.event_shape)
        for counts in (site.present, mask if mask is None else mask[(..., *[None] * event_dim)]):
            observation = observation if counts is None else torch.where(counts, observation, torch.nan)
        found[OBSERVATION] = observation
    return found
