"""Find out, by trial, whether a pair can be run on some of its rows."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...program.drawing import value_shape
from . import picks
from .batches import Batcher, Style
from .grid import added
from .pair import Pair, Way

# Entries that one site may hold, over all listed states, when rows are scored in chunks.
CHUNK_ENTRIES = 2**21
_WHOLE_UP_TO = 2048


def row_entries(pair: Pair) -> int:
    """About how many numbers one row takes at the pair's widest site, over all listed states."""
    widest = max(math.prod(value_shape(site)) for site in pair.program.sites) / pair.layout.rows
    return math.ceil(pair.grid.size * max(widest, 8))


def chunk_size(pair: Pair) -> int:
    """How many rows to score at once."""
    return max(16, min(CHUNK_ENTRIES // row_entries(pair), 8192))


def find_batcher(pair: Pair, values: Mapping[str, Tensor], way: Way | None = None) -> Batcher:
    """A batcher in the first style under which the rows keep their terms; failing that, one that never splits."""
    # A model that ignores its plate's subsample runs on all the rows before it fails, so that style is not tried idly.
    styles: tuple[Style, ...] = ("plate", "arguments") if pair.program.subsample_sizes else ("arguments", "plate")
    return Batcher(pair.layout, next((style for style in styles if splits(pair, values, style, way)), None))


def splits(pair: Pair, values: Mapping[str, Tensor], style: Style, way: Way | None = None) -> bool:
    """Whether some rows, taken out of their order and company, have the terms that they have among the others.

    That fails for a model that holds its own data, reduces over rows (`x - x.mean()`), or has a parameter for each.
    """
    layout = pair.layout
    if layout.plate is None or layout.rows < 4 or any(layout.plate not in site.plates for site in pair.grid.left):
        return False
    generator = torch.Generator().manual_seed(0)
    nudged = {name: values.get(name, item.value) for name, item in pair.parameters.items()}
    for name, item in pair.parameters.items():
        # A slope of 0 would hide a covariate, and per-row weights that start alike would hide that rows have moved.
        if not isinstance(item.leaf, torch.nn.Parameter) or layout.rows in item.value.shape or not nudged[name].any():
            nudged[name] = item.nudged(nudged[name], generator)
    more = None if layout.rows <= _WHOLE_UP_TO else torch.randperm(layout.rows, generator=generator)[:255]
    places = torch.randperm(layout.rows if more is None else len(more), generator=generator)[
        : min(layout.rows // 2, 61)
    ]
    batcher, way = Batcher(layout, style), way or Way(pick=picks.centre)

    def terms(rows: Tensor | None) -> Tensor:
        with pair.trial():
            found = pair.evaluate(nudged, batcher(rows), way)
        local = [f for f in found.of("data", "prior", "divergence") if layout.plate in f.plates]
        summed = (pair.grid.sum_to(f.holding(f.values.nan_to_num(0, 0, 0)), [layout.plate]) for f in local)
        return added(summed).reshape(pair.grid.size, -1)

    try:
        if layout.has_shared_latents:  # a model may count its groups from the rows that it is given
            for first in (0, layout.rows // 2, layout.rows - 2):
                terms(torch.arange(first, first + 2))
        part = terms(places if more is None else more[places])
        return part.shape[1] == len(places) and torch.allclose(part, terms(more)[:, places], 1e-7, 1e-7)
    except (RuntimeError, ValueError, IndexError):
        return False
