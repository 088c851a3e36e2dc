"""The state of an ascent, as tensors and plain data for a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..fitted.approximation import digest_of
from ..guides.amortized import AmortizedGuide, heads_from
from ..loop.ascent import Ascent
from ..loop.trainer import Trainer
from .history import History
from .setup import Setup

_CHECKED_ROWS = 256


def state_of(ascent: Ascent, history: History, setup: Setup, random: torch.Tensor) -> dict[str, Any]:
    """`random` is the generator's state when the fit began, which decides what rows are held out."""
    common, guide = setup.trainer, setup.guide
    counters = {name: value for name, value in vars(ascent).items() if isinstance(value, int | float)}
    state: dict[str, Any] = {
        "counters": counters,
        "weights": ascent.weights.snapshot(),
        "best": ascent._best,
        "random": random,
        "heads": guide.state()["heads"] if isinstance(guide, AmortizedGuide) else [],  # the start may have moved them
    }
    state |= {"data": digest_of(common.pair.program.call), "score": _score(common)}
    return state | {"lines": list(history.lines), "marks": dict(history.marks)}


def restore_start(state: Mapping[str, Any], setup: Setup, history: History) -> None:
    """Raise unless the data is the same, and the weights give the score that they did."""
    common, guide = setup.trainer, setup.guide
    history.lines, history.marks = list(state["lines"]), dict(state["marks"])
    fits = [tensor.shape for tensor in state["weights"]] == [tensor.shape for tensor in common.weights.state]
    if fits := fits and state["data"] == digest_of(common.pair.program.call):
        common.weights.restore(state["weights"])
        if isinstance(guide, AmortizedGuide) and [h.name for h in guide.heads] == [h["name"] for h in state["heads"]]:
            guide.heads = heads_from(state["heads"])
    if not fits or not math.isclose(_score(common), state["score"], rel_tol=1e-6):
        raise ValueError(
            "the checkpoint holds a fit of another model or guide, or of other data, weights or fixed values. "
            "Delete it to start afresh, or give another file's name."
        )


def restore_ascent(state: Mapping[str, Any], ascent: Ascent) -> None:
    """It goes on with a new round, at whose start Adam forgets its moments anyway."""
    vars(ascent).update(state["counters"], _best=state["best"], _round_end=0, stopped=False)


def _score(trainer: Trainer) -> float:
    rows = trainer.all_rows
    return trainer.judge(rows[:: math.ceil(len(rows) / _CHECKED_ROWS)])()
