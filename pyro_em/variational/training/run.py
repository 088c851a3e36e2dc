"""`train`: a program and its options in, an outcome with a learned posterior out."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transform_to

from ...method import Checkpoint, Options, Outcome
from ...program import Program
from ...program.modules import Buffers, module_mode
from ...program.separability import require_separate_rows
from ...progress import Progress
from ..chains.choice import whole_pair
from ..chains.summed import SummedPair
from ..chains.whole import WholePair
from ..elbo.batches import Batcher
from ..elbo.layout import Layout
from ..elbo.pair import Pair, Way
from ..elbo.splitting import chunk_size, find_batcher, modules_of
from ..fitted.approximation import Approximation
from ..guides.amortized import AmortizedGuide
from ..guides.proposals import propose
from ..loop.ascent import Ascent, Schedule
from ..loop.trainer import Trainer
from ..replay.capture import repeated
from . import checks, held_out, reach, resuming, starts
from .history import History, Step
from .shards import Shard, ShardTrainer

MAX_STEPS = 50_000
# The default `tol`: this many nats, or this many for each row if that is more.
TOL, TOL_PER_ROW = 0.01, 1e-5
DRAWN_TOL_PER_ROW, NETWORK_TOL_PER_ROW = 2e-4, 2e-3


def train(
    program: Program, inference: str, options: Options, checkpoint: Checkpoint | None = None, shard: Shard | None = None
) -> Outcome:
    """Fit by SVI with an amortized guide ("vae"), or with a q for each row ("variational_em").

    With a `shard`, `program` has a sample of all the ranks' rows, whose weights make it stand for them.
    """
    if checkpoint is not None and checkpoint.saved is not None:
        torch.set_rng_state(checkpoint.saved["random"])
    random = torch.get_rng_state()
    by_turns = inference == "variational_em"
    if by_turns:
        options = replace(options, guide=None, loss=None, held_out=None)
    if options.callback is not None and not callable(options.callback):
        raise TypeError(f"callback={options.callback!r} is not callable")
    layout = Layout(program)
    if options.weights is not None and layout.has_shared_latents:
        raise ValueError("a latent ties all the data into one row, so there are no rows for `weights` to weigh")
    guide = AmortizedGuide(program.call.model) if options.guide is None else options.guide
    whole = whole_pair(layout, options, by_turns)
    with module_mode(False, program.call.model, guide):
        far = False
        if whole is not None:
            layout, options, by_turns = whole.layout, replace(options, batch_size=None), False
        elif isinstance(guide, AmortizedGuide):
            guide.adopt(program)
            if not guide.built:
                guide.build(layout, amortize=not by_turns)
                if options.optim is None and options.max_steps != 0:
                    far = reach.bring_within_reach(layout, guide, options.weights)
        run = _Training(layout, guide, options, by_turns, whole)
    run.checkpoint, run.random, run.shard = checkpoint, random, shard
    with run.buffers.in_place():
        try:
            run.climb(far)
        except KeyboardInterrupt:
            run.interrupted = True
        run.finish()
    outcome = run.outcome()
    if checkpoint is not None and run.resumable is not None and not run.interrupted:
        checkpoint.offer(lambda: (outcome, run.resumable), last=True)  # type: ignore[arg-type, return-value]
    return outcome


class _Training:
    """One fit, from its start to its outcome. `common` is the trainer on `program`, where a shard has another."""

    checkpoint: Checkpoint | None
    random: Tensor
    shard: Shard | None
    resumable: dict[str, Any] | None = None  # the state at the end of the main ascent

    def __init__(
        self, layout: Layout, guide: Callable[..., Any], options: Options, by_turns: bool, whole: WholePair | None
    ) -> None:
        self.layout, self.program, self.guide, self.options = layout, layout.program, guide, options
        proposal = propose(guide, layout) if whole is None else whole.proposal
        spread = self.program.reading.modes.intersection(proposal.names) - self.program.reading.fixed
        self.pair = whole or Pair(layout, proposal, spread=spread)
        initial = {name: item.value for name, item in self.pair.parameters.items()}
        batcher = self._batcher(initial)
        usable = None if options.weights is None or batcher.style is None else options.weights.nonzero()[:, 0]
        if options.weights is None or usable is not None:
            size = chunk_size(self.pair) if self.pair.grid.guided else 256  # impossible states may show in few rows
            checks.require_finite_start(self.pair, initial, next(batcher.chunks(size, usable)))
        checks.require_spread(self.pair, initial, next(batcher.chunks(256, usable)))
        dtype = torch.float32 if whole is None and _single_precision_serves(layout, options) else torch.float64
        self.buffers = Buffers(modules_of(self.pair, initial, batcher), dtype)
        pair, batcher = whole or Pair(layout, proposal, dtype, spread), Batcher(layout, batcher.style, dtype)
        self.trainer = self.common = Trainer(pair, batcher, initial, self.buffers, options, by_turns)
        self.history = History(self.program, options.weights)
        self.ascent: Ascent | None = None
        self.interrupted = self.called_off = self.validating = False

    def climb(self, far: bool) -> None:
        """If the start is `far` from the data, the model's parameters are brought to them first."""
        options, shard, saved = self.options, self.shard, self.checkpoint and self.checkpoint.saved
        if shard is not None:
            self.trainer = shard.ranks.own(lambda: ShardTrainer(self.common, self.guide, self.buffers, shard))
        trainer = self.trainer
        borrowed = self._may_overfit()
        judge = self._judge(held_out.DEFAULT_SHARE if borrowed else options.held_out)
        if not trainer.weights.leaves:
            return
        most = MAX_STEPS if options.max_steps is None else options.max_steps
        with (
            module_mode(True, *self.pair.owners),
            held_out.input_dropout(self.guide, trainer),
            Progress("SVI", options.progress and not (shard and shard.ranks.rank), options.max_steps) as progress,
        ):
            if saved:
                resuming.restore_weights(saved, self.common, self.guide)
                self.history.lines, self.history.marks = list(saved["lines"]), dict(saved["marks"])
            else:
                self._start(far)
            if shard is not None:
                self._agree()
                torch.default_generator.manual_seed(int(torch.randint(2**62, ())) + shard.ranks.rank)
            idle_rounds = 3 if self.validating else 6
            self._ascend(Schedule(most, judge, self._tol, idle_rounds, options.kl_warmup, self._total_weight), progress)
            assert self.ascent is not None
            self.resumable = self._state() if self.checkpoint else None
            if borrowed and self.ascent.settled:
                # The rows that were kept out still have something to teach, while the rate runs down.
                self.ascent.finish()
                trainer.train_on(trainer.all_rows)
                first, steps = self.ascent, min(most - self.ascent.steps, max(100, self.ascent.best_step // 4))
                self._ascend(Schedule(steps, rate=0.5, taper=1.0), progress)
                self.ascent.settled = first.settled and not self.ascent.diverged

    def _may_overfit(self) -> bool:
        own = held_out.may_overfit(self.trainer, self.options)
        if self.shard is None:
            return own
        agreed = all(self.shard.ranks.share(lambda: own or not self.shard or self.shard.program is None))
        return agreed and self.layout.network_weights > sum(self.shard.rows)

    def _judge(self, kept: Any) -> Callable[[], float] | None:
        self.validating = kept is not None
        if kept is None and self.options.tol == 0:
            return None

        def own() -> Callable[[], float]:
            trainer = self.trainer
            return trainer.judge() if kept is None else held_out.held_out_judge(trainer, self.guide, kept)

        shard = self.shard
        return own() if shard is None else shard.averaged(shard.ranks.own(own if shard.program else self.trainer.judge))

    def _agree(self) -> None:
        """Give every rank the first one's weights, and its modules' buffers."""
        if self.shard is not None:
            self.trainer.weights.restore(self.shard.ranks.first(self.trainer.weights.snapshot, self.shard.first))

    def _state(self) -> dict[str, Any]:
        assert self.ascent is not None
        return resuming.state_of(self.ascent, self.history, self.common, self.random, self.guide)

    def _snapshot(self) -> tuple[Outcome, dict[str, Any]]:
        params, approximation = self._approximation(self.trainer.weights.values(torch.float64))
        status = f"checkpointed after {len(self.history.lines)} steps, before convergence"
        history = History(self.program, self.options.weights)  # with no marks, each of which would cost a pass
        history.lines = self.history.lines
        return Outcome(params, False, status, history, approximation=approximation), self._state()

    def _approximation(self, values: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Approximation | None]:
        params = {name: values[name] for name in self.program.parameters}
        own = {name: values[name] for name in self.pair.proposal.parameters}
        guide: Any = self.guide
        if isinstance(self.pair, WholePair):
            params, guide = self.pair.reported(params), self.pair
        if isinstance(self.pair, SummedPair):
            return params, None
        modules = list(dict.fromkeys(module for module, _ in self.buffers.places))
        return params, Approximation(self.program, guide, params, own, Buffers(modules, torch.float64))

    def finish(self) -> None:
        """Settle on the best point."""
        if self.ascent is not None and not (self.shard and self.interrupted):  # the others may be anywhere
            self.ascent.finish(at_best=self.options.tol != 0 or self.validating or self.interrupted)
            self._agree()

    def outcome(self) -> Outcome:
        values = self.trainer.weights.values(torch.float64)
        medians = functools.partial(_medians, self.pair, values, self.common.batcher.style)
        values |= medians() if self.shard is None or self.interrupted else self.shard.ranks.first(medians)
        for name, item in self.pair.proposal.parameters.items():
            if isinstance(item.leaf, torch.nn.Parameter):
                item.write(values[name])
        self.buffers.write()
        params, approximation = self._approximation(values)
        converged, status = self._status()
        messages = [] if converged or self.called_off or self.options.tol == 0 else [f"not converged: {status}"]
        status += "; q is the exact posterior" * (approximation is None)
        if isinstance(self.pair, WholePair) and (collapsed := self.pair.collapsed(params)):
            status += "; degenerate"
            messages.append(f"the fit is degenerate: the spread vanishes in {collapsed[0]}. Give it a prior.")
        with module_mode(False, *self.pair.owners), self.buffers.in_place():
            self._close_history(params)
            if not self.interrupted and self.history.lines[1:]:
                pair = Pair(self.layout, self.pair.proposal)
                messages += checks.collapse_warnings(pair, values, Batcher(self.layout, self.common.batcher.style))
        return Outcome(params, converged, status, self.history, messages, self.interrupted, approximation)

    def _batcher(self, initial: Mapping[str, Tensor]) -> Batcher:
        batcher, size = find_batcher(self.pair, initial), self.options.batch_size
        if batcher.style is None and size is not None and size < self.layout.rows:
            require_separate_rows(self.program, None, "taking minibatches")
            raise ValueError(
                f"batch_size={size}: the model and the guide cannot be run on some of the rows alone. Pass the data as "
                "arguments and size the plate by them, or index them with the plate's subsample; or drop `batch_size`."
            )
        return batcher

    def _start(self, far: bool) -> None:
        trainer, options = self.common, self.options
        searched = starts.start_from_em(trainer, self.guide)
        if not searched and far and trainer.of_model and isinstance(self.guide, AmortizedGuide):
            trainer.fit_model(10 * self._tol)
            reach.lift_scales(trainer, self.guide)
        elif not searched and options.optim is None and options.max_steps != 0:
            trainer.fit_offsets(10 * self._tol)

        def prepare() -> None:
            # A guide that knows nothing yet would pull all the classes to one place, so an E-step comes first.
            classes = self.pair.grid.guided and not self.layout.network_weights and options.optim is None
            chain = isinstance(self.pair, WholePair) and options.max_steps != 0
            if trainer.of_guide and searched and self.pair.sampled:
                trainer.fit_guide(5000, self._tol, 4)  # the parameters are at their best, so the work is all here
            elif trainer.of_guide and (classes or chain or searched or trainer.by_turns):
                trainer.fit_guide(2000 if searched else 200, 10 * self._tol, 1)

        if not searched and (options.starts or 1) > 1 and options.max_steps != 0:
            starts.keep_best_start(trainer, options.starts or 1, prepare)
        else:
            prepare()

    def _ascend(self, schedule: Schedule, progress: Progress) -> None:
        trainer, options, lines = self.trainer, self.options, self.history.lines
        small = not self.layout.network_weights and self.shard is None
        checkpoint = self.checkpoint if self.ascent is None else None  # the short ascent at the end is not kept

        def set_prior_weight() -> None:
            if trainer.prior_weight is not None:
                trainer.prior_weight.fill_(min(1.0, (len(lines) + 1) / options.kl_warmup))

        def after_step() -> None:
            assert self.ascent is not None
            lines.append(trainer.last)
            set_prior_weight()
            if small and len(lines) & (len(lines) - 1) == 0:  # steps 1, 2, 4, ...
                self.history.marks[len(lines)] = self._params()
            if len(lines) % 16 == 0:
                progress.show(len(lines), sum(trainer.last))
            if options.callback is not None:
                score = self.ascent.score if options.held_out is not None else None
                stop = options.callback(Step(len(lines), sum(trainer.last), score, self._params)) is True
                if stop if self.shard is None else self.shard.ranks.total(lambda: torch.tensor([stop]), 1):
                    self.ascent.stopped = self.called_off = True
            if checkpoint is not None:
                checkpoint.offer(self._snapshot)

        if small and not lines:
            self.history.marks[0] = self._params()
        set_prior_weight()
        self.ascent = trainer.ascent(schedule, after_step)
        if checkpoint is not None and checkpoint.saved is not None:
            resuming.restore_ascent(checkpoint.saved, self.ascent)
        self.ascent.run()

    def _params(self) -> dict[str, Tensor]:
        values = self.trainer.weights.values(torch.float64)
        return {name: values[name] for name in self.program.parameters}

    def _close_history(self, params: dict[str, Tensor]) -> None:
        judge = self.trainer.judge(self.trainer.all_rows).afresh()
        prior = 0.0
        if self.program.priors:
            with torch.no_grad():
                log_prior = self.trainer.pair.evaluate(self.trainer.weights.values(), judge.batches[0]).log_prior()
            prior = 0.0 if log_prior is None else float(log_prior)
        if self.shard is None:
            self.history.marks[len(self.history.lines)] = params
            self.history.lines.append((judge() - prior, prior))
        elif not self.interrupted:
            self.history.lines.append((self.shard.averaged(judge)() - prior, prior))

    def _status(self) -> tuple[bool, str]:
        ascent, steps = self.ascent, len(self.history.lines)
        spoiled = [name for name, count in self.trainer.spoiled.items() if count > steps / 2]
        if self.interrupted:
            return False, f"interrupted after {steps} steps"
        if ascent is None:
            return True, "there is nothing to fit"
        if spoiled:
            return (
                False,
                f"the gradient of {spoiled[0]!r} was not finite in most steps; look for log 0 or 0/0 in the model",
            )
        if ascent.diverged:
            return False, f"the ELBO kept falling or was not finite, so the best of {steps} steps was kept"
        if self.called_off:
            return False, f"stopped by the callback after {steps} steps"
        if not ascent.settled:
            return False, f"reached max_steps={steps}"
        return True, f"converged after {steps} steps: the {'held-out ' * self.validating}ELBO stopped rising"

    @property
    def _total_weight(self) -> float:
        return float(self.layout.rows if self.options.weights is None else self.options.weights.sum())

    @property
    def _tol(self) -> float:
        per_row = DRAWN_TOL_PER_ROW if self.pair.sampled else TOL_PER_ROW
        per_row = NETWORK_TOL_PER_ROW if self.layout.network_weights else per_row
        return max(TOL, per_row * self._total_weight) if self.options.tol is None else self.options.tol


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


def _medians(pair: Pair, values: Mapping[str, Tensor], style: Any) -> dict[str, Tensor]:
    """The guide's median of each parameter to which it gives a distribution."""
    if not pair.spread:
        return {}
    batch = Batcher(pair.layout, style)(None if style is None else torch.arange(2))

    def draw() -> list[Tensor]:
        with torch.no_grad(), module_mode(False, *pair.owners):
            sites = pair.run_guide(values, batch, Way(), {}, {})
        return [sites[name].value for name in names]

    names, found = sorted(pair.spread), {}
    for name, draws in zip(names, zip(*repeated(draw, 4001, pair.owners), strict=True), strict=True):
        item = pair.parameters[name]
        transform = transform_to(item.constraint)  # entry by entry, a median could leave the constraint
        found[name] = transform(transform.inv(torch.stack(draws)).median(0).values).reshape(item.value.shape)
    return found
