"""Start the automatic guide at a q that is known: an exact Gaussian posterior, or another guide's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from ...program.modules import module_mode
from ..guides.amortized import AmortizedGuide, weight_name
from ..guides.heads import Head
from ..loop.trainer import Trainer

MOST_ROWS = 8192
# On the hidden layer's weights, for each row. What is linear in the features is then left to the shortcut.
RIDGE = 1e-3


@torch.no_grad()
def teach(trainer: Trainer, guide: AmortizedGuide, marginals: Mapping[str, Any]) -> None:
    """Set the weights behind each real latent that depends on no discrete one, unless that lowers the bound.

    An encoder's last layer is fitted by least squares.
    """
    inputs, weights, judge = trainer.pair.proposal.inputs, trainer.weights, trainer.judge()
    score, before = judge(), weights.snapshot()
    leaves = {name: weights.leaves[weight_name(name)] for name, _ in guide.named_parameters()}
    rows = trainer.all_rows[torch.randperm(len(trainer.all_rows))[:MOST_ROWS]]
    ends = {True: 0, False: 0}
    for head in guide.heads:
        shared = head.row_axis is None
        own = slice(ends[shared], ends[shared] + head.size)
        ends[shared] = own.stop
        if head.contexts > 1 or inputs.slots[head.name].support is not constraints.real or head.name not in marginals:
            continue
        numbers = _numbers(head, marginals[head.name])
        if shared:
            leaves["shared"][own] = numbers.flatten()
        else:
            numbers = numbers.movedim(head.row_axis or 0, 0).flatten(1)[rows]
            if guide.table is not None:
                leaves["table"][rows, own] = numbers
            elif numbers.isfinite().all():
                _regress(guide, leaves, inputs.features[rows], numbers, own)
    if not judge() > score:
        weights.restore(before)


@torch.no_grad()
def copy_encoder(trainer: Trainer, guide: AmortizedGuide, amortized: AmortizedGuide) -> None:
    """Give each row of a guide that has a table the q that another guide's encoder gives it."""
    leaves, guide.heads = trainer.weights.leaves, amortized.heads
    leaves[weight_name("shared")].copy_(amortized.shared)
    features = amortized.read(trainer.pair.layout).features
    with module_mode(False, amortized):
        for lines, own in zip(leaves[weight_name("table")].split(MOST_ROWS), features.split(MOST_ROWS), strict=True):
            lines.copy_(amortized.encode(own))


def _regress(
    guide: AmortizedGuide, leaves: Mapping[str, Tensor], features: Tensor, numbers: Tensor, own: slice
) -> None:
    assert guide.encoder is not None
    with module_mode(False, guide):
        hidden = guide.encoder(features)
    design = torch.cat([hidden, features[:, : 0 if guide.shortcut is None else None], torch.ones(len(hidden), 1)], 1)
    ridge = torch.full((design.shape[1],), 1e-10).index_fill(0, torch.arange(hidden.shape[1]), RIDGE)
    found = torch.linalg.solve(design.T @ design / len(design) + ridge.diag(), design.T @ numbers / len(design)).T
    leaves["output.weight"][own], leaves["output.bias"][own] = found[:, : hidden.shape[1]], found[:, -1]
    if guide.shortcut is not None:
        leaves["shortcut.weight"][own] = found[:, hidden.shape[1] : -1]


def _numbers(head: Head, posterior: Any) -> Tensor:
    """The inverse of `Head.distribution`, of shape (*places, width)."""
    assert head.centre is not None and head.spread is not None
    block, blocks = head.block, (*head.places, math.prod(head.event) // head.block, head.block)
    unit = torch.eye(block) if head.correlation is None else head.correlation
    unit = head.spread.view(-1, block, 1) * unit
    distance = posterior.mean.reshape(blocks) - head.centre.view(-1, block)
    shift = torch.linalg.solve_triangular(unit, distance[..., None], upper=False)
    tril = torch.linalg.solve_triangular(unit, _factors(posterior, blocks), upper=False)
    scale = tril.diagonal(0, -2, -1)
    stretch = (scale - 1e-6).clamp(min=1e-8)
    below = (tril / scale[..., None])[(..., *torch.tril_indices(block, block, -1))]
    parts = shift, stretch + (-stretch).expm1().neg().log(), below
    return torch.cat([part.flatten(len(head.places)) for part in parts], -1)


def _factors(posterior: Any, blocks: tuple[int, ...]) -> Tensor:
    """A Cholesky factor for each block, with as much of the correlation as the posterior's own blocks hold."""
    inner, block = posterior, blocks[-1]
    while isinstance(inner, td.Independent | td.TransformedDistribution):
        inner = inner.base_dist
    if not isinstance(inner, td.MultivariateNormal) or block % (size := inner.event_shape[0]):
        return posterior.variance.sqrt().reshape(blocks).diag_embed()
    parts = inner.scale_tril.reshape(*blocks[:-1], block // size, size, size)
    return torch.einsum("...aij,ab->...aibj", parts, torch.eye(block // size)).reshape(*blocks, block)
