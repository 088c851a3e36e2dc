"""SQUAREM (Varadhan and Roland): from two EM steps, a jump toward where they are heading."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..planning import Plan


class Trend(NamedTuple):
    """Three successive values of θ in the plan's chart, as a point and its first and second differences."""

    origin: Tensor
    step: Tensor
    bend: Tensor
    lengths: list[float]  # about 1 / (1 − rate of convergence): how many such steps remain


def trend_of(plan: Plan, first: Tensor, second: Tensor, third: Tensor) -> Trend:
    """The trend of each start."""
    origin, middle, last = plan.chart(torch.cat([first, second, third])).view(3, *first.shape)
    step = middle - origin
    bend = last - middle - step
    sizes = torch.linalg.vector_norm(torch.stack([step, bend]) * plan.metric(), dim=-1)
    return Trend(origin, step, bend, (sizes[0] / sizes[1]).nan_to_num(1.0).clamp(1, 1e8).tolist())


def jump(plan: Plan, trend: Trend, lengths: list[float], fallback: Tensor) -> Tensor:
    """θ + 2 α step + α² bend. A length α of 1 is the third point itself."""
    alpha = torch.tensor(lengths, dtype=fallback.dtype)[:, None]
    target = plan.chart(trend.origin + alpha * (2 * trend.step + alpha * trend.bend), back=True)
    # Constants and exact zeros must not pick up the chart's rounding.
    return torch.where((trend.step == 0) & (trend.bend == 0), fallback, target)
