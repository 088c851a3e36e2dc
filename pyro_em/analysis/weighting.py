"""What the rows' weights mean, and which rows belong together."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..estimate import Estimate
from ..planning import Plan
from ..program import Program, record
from ..program.groups import grouped
from .observations import data_sites


def row_view(estimate: Estimate) -> Program:
    """The program with the rows that the likelihood has: in long data, those are the groups."""
    program, plan = estimate.program, estimate.plan
    if plan is None or not any(unit.row_of for unit in plan.view.units):
        return program
    view = copy.copy(program)
    view.units = [grouped(program, unit) for unit in program.units]
    return view


def row_weights(estimate: Estimate) -> Tensor:
    """The user's weights, or ones."""
    if (weights := estimate.options.weights) is not None:
        return weights
    return torch.ones((estimate.plan.view if estimate.plan else estimate.program).rows, dtype=torch.float64)


def are_frequencies(weights: Tensor) -> bool:
    """Whole numbers count repeated rows. Any others are sampling weights, which say nothing of the sample's size."""
    return bool((weights == weights.round()).all())


def repeated_rows(estimate: Estimate) -> Tensor | None:
    """Each row's position, as often as its frequency says; None if the weights are absent or are not frequencies."""
    weights = estimate.options.weights
    return torch.repeat_interleave(weights.long()) if weights is not None and are_frequencies(weights) else None


def written_out(program: Program, rows: Tensor) -> Program | None:
    """The model read on these rows; None if it holds sizes or data of its own."""
    if len(rows) == program.rows and written_out(program, torch.cat([rows, rows[:1]])) is None:
        return None  # data of the model's own would go unnoticed at their own length
    try:
        longer = record(program.take(rows), program.reading)
    except (RuntimeError, ValueError, IndexError):
        return None
    return longer if longer.rows == len(rows) and longer.row_plate is not None else None


def is_lone_series(plan: Plan | None) -> bool:
    """Whether the data is one chain, but for single observations beside it, such as those that start its lags."""
    if plan is None or any(part.unit.rows > 1 for part in plan.parts):
        return False
    return [part.unit.timeline is not None for part in plan.parts if part.latents] == [True]


def step_terms(plan: Plan, params: Mapping[str, Tensor]) -> Tensor:
    """What stands in for the rows of a lone series: its one-step-ahead terms, of shape (draws, steps)."""
    (part,) = (part for part in plan.parts if part.latents)
    program = copy.copy(plan.program)
    program.units = [part.unit]
    terms = replace(plan, program=program, parts=[part]).one_step_ahead(params)
    assert terms is not None
    return terms


def scaled_site(program: Program) -> str | None:
    """An observed site under `poutine.scale`. Nothing tells whether that counts rows, weighs them or tempers them."""
    return next((site.name for site in data_sites(program) if torch.as_tensor(site.scale != 1).any()), None)


def cluster_codes(clusters: Any, rows: int) -> Tensor:
    """Labels of any kind, one for each row, as 0, 1, 2, ..."""
    import pandas as pd

    labels = np.asarray(clusters)
    if labels.shape != (rows,):
        raise ValueError(f"`clusters` has shape {labels.shape}; give one label for each of the {rows} rows")
    codes, distinct = pd.factorize(labels)
    if (codes < 0).any():
        raise ValueError(f"`clusters` has no label in row {int(codes.argmin())}; give that row a cluster of its own")
    if len(distinct) < 2:
        raise ValueError("`clusters` holds a single label, and the spread between clusters needs at least two")
    return torch.from_numpy(codes)
