"""Against learning the rows by heart: data kept out of training, and dropout on the encoder's inputs."""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...program.loading import load_program
from ...program.sites import support_of
from ..guides.amortized import AmortizedGuide
from ..guides.features import WIDE
from ..loop.judge import Judge
from ..loop.trainer import Trainer
from .setup import Setup

# What is kept out for a while, by default, from a network with more weights than there are rows.
DEFAULT_SHARE, LEAST_ROWS = 0.1, 20
DROPOUT = 0.2


def may_overfit(trainer: Trainer) -> bool:
    """Whether to stop early although the user asked for no held-out data."""
    options = trainer.options
    steered = options.held_out is not None or options.optim is not None or options.tol == 0
    rows = len(trainer.pool)
    return not steered and trainer.pair.layout.network_weights > rows >= LEAST_ROWS and _can_hold_rows_out(trainer)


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


def _can_hold_rows_out(trainer: Trainer) -> bool:
    """Whether the guide can answer for rows that it was not trained on."""
    style, rows = trainer.batcher.style, trainer.pair.layout.rows
    names = trainer.main
    by_row = style == "plate" and any(rows in trainer.weights.leaves[name].shape[:1] for name in names)
    return style is not None and not by_row


def held_out_judge(setup: Setup, trainer: Trainer, held_out: object) -> Judge:
    """A judge on a share of the rows, which are taken out of training, or on other data."""
    if not isinstance(held_out, numbers.Real):
        trained, args = trainer.pair.program, held_out if isinstance(held_out, tuple) else (held_out,)
        call = trained.call
        other = setup.on(load_program(call.model, args, call.kwargs, trained.reading, trained.roles, strict=False))
        return Judge(trainer.objective([], *other), None)
    count = round(float(held_out) * len(trainer.pool)) if 0 < float(held_out) < 1 else 0
    if not 0 < count < len(trainer.pool):
        raise ValueError(
            f"held_out={held_out!r} of {len(trainer.pool)} rows leaves none on one side. Give a share between 0 and 1, "
            "or the model's arguments for other data."
        )
    if not _can_hold_rows_out(trainer):
        raise ValueError(
            "`held_out` as a share needs a model and a guide that can be run on some of the rows alone. "
            "Pass the model's arguments for other data instead."
        )
    order = trainer.pool[torch.randperm(len(trainer.pool))]
    trainer.train_on(order[count:], kept_out=order[:count])
    return trainer.judge(order[:count])
