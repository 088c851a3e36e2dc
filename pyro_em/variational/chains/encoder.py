"""A chain's encoder: one small network, applied to the observations of each step and of its two neighbours."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import linear, one_hot, silu

from ...program import Parameter
from ...program.statements import append_dims
from .path import Path, Thread

HIDDEN = 32
_LAYERS = "chain.hidden", "chain.bias", "chain.output"


def kinds_of(threads: Sequence[Thread], counts: Sequence[int]) -> list[str]:
    """A name for each thread that other data give it too, however its sites are called and however many they are."""
    names: dict[tuple, str] = {}
    seen = Counter[str]()
    kinds = []
    for thread, count in zip(threads, counts, strict=True):
        site = thread.members[-1]
        kind = f"{site.role.name} {type(site.distribution).__name__} {count} {thread.columns.shape[-1]}"
        if (kind, site.statement) not in names:
            seen[kind] += 1
            names[kind, site.statement] = f"{kind} {seen[kind]}"
        kinds.append(names[kind, site.statement])
    return kinds


@dataclass(frozen=True)
class StepEncoder:
    """Settled on the training data, and then holds for series of any length and number. Its weights are kept apart."""

    outputs: dict[str, int]  # how many numbers each kind of thread takes at a step
    sources: dict[str, Tensor]  # for each observed kind: the floor under a logarithm, by entry
    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, path: Path, threads: Mapping[Thread, str], outputs: dict[str, int]) -> "StepEncoder":
        entries: dict[str, list[Tensor]] = {}
        for thread, kind in threads.items():
            if not thread.is_latent and thread.site.value.numel():
                entries.setdefault(kind, []).append(_observations(thread).flatten(0, 1))
        floors = {kind: 0.01 * torch.cat(some).square().nanmean(0) for kind, some in entries.items()}
        sources = {kind: floor.nan_to_num().clamp(1e-100, 0.25) for kind, floor in floors.items()}
        columns = _columns(path, threads, sources)
        centre = columns.nanmean(0).nan_to_num()
        spread = (columns - centre).square().nanmean(0).sqrt().nan_to_num()
        return cls(outputs, sources, centre, torch.where(spread > 1e-9 * centre.abs(), spread, math.inf))

    def parameters(self) -> dict[str, Parameter]:
        """Initial weights, under which every number is near 0."""
        width, size = 3 * len(self.centre), sum(self.outputs.values())
        hidden = torch.randn(HIDDEN, width) / math.sqrt(max(width, 1))
        output = 0.01 * torch.randn(size, HIDDEN + width + 1) / math.sqrt(HIDDEN + width)
        layers = zip(_LAYERS, (hidden, torch.randn(HIDDEN), output), strict=True)
        return {name: Parameter(name, value, constraints.real) for name, value in layers}

    def features(self, path: Path, threads: Mapping[Thread, str]) -> Tensor:
        """A line for each step of each series."""
        own = ((_columns(path, threads, self.sources) - self.centre) / self.spread).nan_to_num(0.0, 0.0, 0.0)
        padded = torch.cat([own, own.new_zeros(1, own.shape[1])])
        return torch.cat([own, padded[path.neighbours].flatten(1)], 1)

    def __call__(self, values: Mapping[str, Tensor], features: Tensor) -> dict[str, Tensor]:
        hidden, bias, output = (values[name] for name in _LAYERS)
        inputs = torch.cat([silu(linear(features, hidden, bias)), features, features.new_ones(len(features), 1)], 1)
        return dict(zip(self.outputs, linear(inputs, output).split(list(self.outputs.values()), 1), strict=True))


def _observations(thread: Thread) -> Tensor:
    """Shape (members, places, entries), with NaN where an entry does not count."""
    site = thread.site
    event = site.distribution.event_shape
    value = site.value.expand(*site.shape, *event)
    counts = torch.ones(value.shape, dtype=torch.bool)
    for mask in (site.present, append_dims(site.mask, len(event))):
        counts = counts if mask is None else counts & mask
    if isinstance(site.distribution, torch.distributions.Categorical):
        value, counts = one_hot(value.long() * counts, site.distribution.param_shape[-1]), counts[..., None]
    return thread.arranged(torch.where(counts, value.double(), math.nan))


def _columns(path: Path, threads: Mapping[Thread, str], sources: Mapping[str, Tensor]) -> Tensor:
    """Each entry, the logarithm of its size (a rate or a scale is read from that), and whether it is missing."""
    tables = {kind: torch.full((len(path.neighbours), len(floor)), math.nan) for kind, floor in sources.items()}
    for thread, kind in threads.items():
        if kind in tables:
            tables[kind][thread.slots] = _observations(thread)
    parts = [part for k, own in tables.items() for part in (own, (own.square() + sources[k]).log(), own.isnan())]
    return torch.cat([torch.zeros(len(path.neighbours), 0), *parts], 1)
