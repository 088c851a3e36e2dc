"""Data kept out of training, to tell when more of it stops helping."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...method import Options
from ...program import Role
from ...program.loading import load_program
from ...program.sites import support_of
from ..chains.whole import WholePair
from ..elbo.batches import Batcher
from ..elbo.layout import Layout
from ..elbo.pair import Pair
from ..elbo.splitting import find_batcher
from ..guides.amortized import AmortizedGuide
from ..guides.features import WIDE
from ..guides.proposals import propose
from ..loop.objective import Judge
from ..loop.trainer import Trainer

# What is kept out for a while, by default, from a network with more weights than there are rows.
DEFAULT_SHARE, LEAST_ROWS = 0.1, 200
DROPOUT = 0.2


def may_overfit(trainer: Trainer, options: Options) -> bool:
    """Whether to stop early although the user asked for no held-out data."""
    steered = options.held_out is not None or options.optim is not None or options.tol == 0
    rows = len(trainer.pool)
    return not steered and trainer.pair.layout.network_weights > rows >= LEAST_ROWS and can_hold_rows_out(trainer)


@contextmanager
def input_dropout(guide: object, trainer: Trainer) -> Iterator[None]:
    """Hide some features from an automatic encoder that could learn its rows by heart.

    That is done for wide rows of discrete values only, where no single entry says much.
    """
    layout = trainer.pair.layout
    coarse = all(support_of(site.distribution).is_discrete for site in layout.data)
    if not isinstance(guide, AmortizedGuide) or guide.custom or guide.coding is None:
        yield
        return
    guide.dropout.p = DROPOUT * (coarse and guide.coding.width > WIDE and layout.network_weights > 10 * layout.rows)
    try:
        yield
    finally:
        guide.dropout.p = 0.0


def can_hold_rows_out(trainer: Trainer) -> bool:
    """Whether the guide can answer for rows that it was not trained on."""
    style, rows = trainer.batcher.style, trainer.pair.layout.rows
    by_row = style == "plate" and any(rows in leaf.shape[:1] for leaf in trainer.weights.leaves.values())
    return style is not None and not trainer.by_turns and not by_row


def held_out_judge(trainer: Trainer, guide: object, held_out: object) -> Judge:
    """A judge on a share of the rows, which are taken out of training, or on other data."""
    if not isinstance(held_out, numbers.Real):
        return _on_other_data(trainer, guide, held_out if isinstance(held_out, tuple) else (held_out,))
    count = round(float(held_out) * len(trainer.pool)) if 0 < float(held_out) < 1 else 0
    if not 0 < count < len(trainer.pool):
        raise ValueError(
            f"held_out={held_out!r} of {len(trainer.pool)} rows leaves none on one side. Give a share between 0 and 1, "
            "or the model's arguments for other data."
        )
    if not can_hold_rows_out(trainer):
        raise ValueError(
            "`held_out` as a share needs a model and a guide that can be run on some of the rows alone. "
            "Pass the model's arguments for other data instead."
        )
    order = trainer.pool[torch.randperm(len(trainer.pool))]
    trainer.train_on(order[count:])
    return trainer.judge(order[:count])


def _on_other_data(trainer: Trainer, guide: object, args: tuple) -> Judge:
    trained = trainer.pair.program
    roles = {site.name: "integrate" for site in trained.sites if site.role is Role.INTEGRATED}
    layout = Layout(load_program(trained.call.model, args, trained.call.kwargs, trained.reading, roles, strict=False))
    if isinstance(trainer.pair, WholePair):
        whole, batcher = trainer.pair.on(layout.program), Batcher(layout, None)
        return Judge(trainer.objective([], whole, batcher), whole, batcher, None)
    proposal = replace(propose(guide, layout), parameters=trainer.pair.proposal.parameters)  # type: ignore[arg-type]
    style = find_batcher(Pair(layout, proposal, spread=trainer.pair.spread), {}).style
    pair, batcher = (
        Pair(layout, proposal, trainer.pair.dtype, trainer.pair.spread),
        Batcher(layout, style, trainer.pair.dtype),
    )
    return Judge(trainer.objective([], pair, batcher), pair, batcher, None)
