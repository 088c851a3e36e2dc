"""What is settled before a fit takes a step: its guide, its batches, its precision and its tolerance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import IntractableError
from ...method import Options
from ...planning import make_plan
from ...program import Program, rolled
from ...program.modules import Buffers, module_mode
from ...program.separability import require_separate_rows
from ..chains.choice import whole_pair
from ..chains.whole import WholePair
from ..elbo.batches import Batcher
from ..elbo.layout import Layout
from ..elbo.pair import Pair
from ..elbo.splitting import chunk_size, find_batcher
from ..guides.amortized import AmortizedGuide
from ..guides.proposals import propose
from ..loop.trainer import Trainer
from . import checks, reach

# The default `tol`: this many nats, or this many for each row if that is more.
TOL, TOL_PER_ROW = 0.01, 1e-5
DRAWN_TOL_PER_ROW, NETWORK_TOL_PER_ROW = 2e-4, 2e-3


@dataclass(frozen=True)
class Setup:
    """`pair` scores in float64. The trainer has its own, which may be in float32."""

    guide: Callable[..., Any]
    pair: Pair
    buffers: Buffers
    trainer: Trainer
    options: Options
    far: bool  # whether the start is so far from the data that the model's parameters must be brought to them first

    @property
    def total_weight(self) -> float:
        """The number of rows, with their weights."""
        weights = self.options.weights
        return self.pair.layout.rows * (1.0 if weights is None else float(weights.mean()))

    @property
    def tol(self) -> float:
        """The least gain that counts. `tol=0` asks for all the steps of the fit itself, and not of its start."""
        per_row = DRAWN_TOL_PER_ROW if self.pair.sampled else TOL_PER_ROW
        per_row = NETWORK_TOL_PER_ROW if self.pair.layout.network_weights else per_row
        return self.options.tol or max(TOL, per_row * self.total_weight)

    def on(self, program: Program) -> tuple[Pair, Batcher]:
        """The trainer's pair on other data."""
        pair = self.trainer.pair
        if isinstance(pair, WholePair):
            return (whole := pair.on(program)), Batcher(whole.layout, None)
        layout = Layout(program)
        proposal = replace(propose(self.guide, layout), parameters=pair.proposal.parameters)
        style = find_batcher(Pair(layout, proposal, spread=pair.spread), {}).style
        return Pair(layout, proposal, pair.dtype, pair.spread), Batcher(layout, style, pair.dtype)


def set_up(program: Program, options: Options, by_turns: bool) -> Setup:
    """With `by_turns`, each row has a q of its own, as in variational EM."""
    if by_turns:
        options = replace(options, guide=None, loss=None, held_out=None)
    if options.callback is not None and not callable(options.callback):
        raise TypeError(f"callback={options.callback!r} is not callable")
    layout = _layout(program, options)
    guide = AmortizedGuide(program.call.model) if options.guide is None else options.guide
    whole = whole_pair(layout, options, by_turns)
    with module_mode(False, program.call.model, guide):
        if whole is not None:
            options = replace(options, batch_size=None)
            return _with_trainer(guide, whole, options, by_turns=False, far=False)
        far = isinstance(guide, AmortizedGuide) and _build(guide, layout, options, by_turns)
        proposal = propose(guide, layout)
        spread = program.reading.modes.intersection(proposal.names) - program.reading.fixed
        return _with_trainer(guide, Pair(layout, proposal, spread=spread), options, by_turns, far)


def _layout(program: Program, options: Options) -> Layout:
    if (weights := options.weights) is None or len(weights) == program.rows or len(weights) != rolled(program).rows:
        layout = Layout(program)
        if weights is not None and layout.has_shared_latents:
            raise ValueError("a latent ties all the data into one row, so there are no rows for `weights` to weigh")
        return layout
    if options.loss is not None:
        raise ValueError("Pyro's losses take no `weights` for the groups of long data. Drop `loss`.")
    try:  # only a plan proves that the groups are independent, and scores them one by one
        apart = make_plan(program, weights).view.rows == len(weights)
    except IntractableError as error:
        raise ValueError(
            "`weights` for the groups of long data needs a likelihood that can be worked out for each group. "
            "Repeat each group's rows under a new label instead."
        ) from error
    if not apart:
        raise ValueError("the model mixes its groups into one row, so there are no rows for `weights` to weigh")
    return Layout(program, weights)


def _build(guide: AmortizedGuide, layout: Layout, options: Options, by_turns: bool) -> bool:
    """Returns whether the start is far from the data."""
    guide.adopt(layout.program)
    if guide.built:
        return False
    guide.build(layout, amortize=not by_turns)
    weights = _of_rows(layout, options).weights
    return options.optim is None and options.max_steps != 0 and reach.bring_within_reach(layout, guide, weights)


def _with_trainer(guide: Callable[..., Any], pair: Pair, options: Options, by_turns: bool, far: bool) -> Setup:
    layout, of_rows = pair.layout, _of_rows(pair.layout, options)
    batcher = _checked_batcher(pair, of_rows)
    single = not isinstance(pair, WholePair) and _single_precision_serves(layout, options)
    own = Pair(layout, pair.proposal, torch.float32, pair.spread) if single else pair
    buffers = Buffers(pair.modules(pair.initial, batcher.least()), own.dtype)
    trainer = Trainer(own, Batcher(layout, batcher.style, own.dtype), pair.initial, buffers, of_rows, by_turns)
    return Setup(guide, pair, buffers, trainer, options, far)


def _of_rows(layout: Layout, options: Options) -> Options:
    """Without the weights of groups, which the pair applies itself."""
    return (
        options
        if options.weights is None or len(options.weights) == layout.program.rows
        else replace(options, weights=None)
    )


def _checked_batcher(pair: Pair, options: Options) -> Batcher:
    batcher, size = find_batcher(pair, pair.initial), options.batch_size
    if batcher.style is None and size is not None and size < pair.layout.rows:
        require_separate_rows(pair.program, None, "taking minibatches")
        raise ValueError(
            f"batch_size={size}: the model and the guide cannot be run on some of the rows alone. Pass the data as "
            "arguments and size the plate by them, or index them with the plate's subsample; or drop `batch_size`."
        )
    usable = None if options.weights is None or batcher.style is None else options.weights.nonzero()[:, 0]
    if options.weights is None or usable is not None:
        size = chunk_size(pair) if pair.grid.guided else 256  # impossible states may show in few rows
        checks.require_finite_start(pair, pair.initial, next(batcher.chunks(size, usable)))
    checks.require_spread(pair, pair.initial, next(batcher.chunks(256, usable)))
    pair.require_groups_apart(batcher.least())
    return batcher


def _single_precision_serves(layout: Layout, options: Options) -> bool:
    """For networks that the user made in float32, on data whose variation float32 can hold. Scoring is in float64."""
    leaves = [item.leaf for item in layout.program.free.values() if isinstance(item.leaf, torch.nn.Parameter)]
    if not layout.network_weights or options.loss is not None or any(leaf.dtype != torch.float32 for leaf in leaves):
        return False
    for site in (site for site in layout.data if site.value.numel()):
        rows = site.value.double().reshape(len(torch.atleast_1d(site.value)), -1)
        low, high = rows.aminmax(dim=0)
        size, span = torch.maximum(low.abs(), high.abs()), high - low
        if size.max() > 1e4 or ((size > 100 * span) & (span > 0)).any():
            return False
    return True
