"""`train`: a program and its options in, an outcome with a learned posterior out."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...method import Checkpoint, Options, Outcome
from ...program import Program
from ...program.modules import module_mode
from ...progress import Progress
from ..chains.choice import has_chain
from ..chains.whole import WholePair
from ..guides.amortized import AmortizedGuide
from ..loop.ascent import Ascent, Schedule
from . import outcome, overfitting, resuming
from .history import History, Step
from .setup import Setup, set_up
from .shards import Alone
from .starts import find_start
from .teaching import copy_encoder

MAX_STEPS = 50_000
# Variational EM starts from a VAE if a pass over the rows takes more steps than this.
LONGEST_EPOCH = 16


def train(
    program: Program, inference: str, options: Options, checkpoint: Checkpoint | None = None, shard: Alone | None = None
) -> Outcome:
    """Fit by SVI with an amortized guide ("vae"), or with a q for each row ("variational_em").

    With a `shard`, `program` has a sample of all the ranks' rows, whose weights make it stand for them.
    """
    if checkpoint is not None and checkpoint.saved is not None:
        torch.set_rng_state(checkpoint.saved["random"])
    random = torch.get_rng_state()
    setup = set_up(program, options, by_turns=inference == "variational_em")
    run = _Run(setup, shard or Alone(), checkpoint, random)
    with setup.buffers.in_place():
        try:
            run.climb()
        except KeyboardInterrupt:
            run.interrupted = True
        run.settle()
    found = run.outcome()
    if checkpoint is not None and (state := run.resumable) is not None and not run.interrupted:
        checkpoint.offer(lambda: (found, state), last=True)
    return found


def _start_from_vae(setup: Setup) -> bool:
    """Variational EM moves a row's q only when the row is in the batch. Among many rows, an encoder must set them."""
    trainer, options, guide = setup.trainer, setup.options, setup.guide
    if not isinstance(guide, AmortizedGuide) or guide.table is None or not len(guide.table) or options.max_steps == 0:
        return False
    if trainer.epoch <= LONGEST_EPOCH:
        return False
    program = setup.pair.program
    by_rows = AmortizedGuide(program.call.model) if has_chain(program) else None  # a chain's own q fits no table
    first = train(program, "vae", replace(options, guide=by_rows, tol=options.tol or None, callback=None))
    if first.interrupted:
        raise KeyboardInterrupt
    trainer.weights.set(first.params)
    copy_encoder(trainer, guide, first.approximation.function)
    return True


class _Run:
    """The steps of one fit, and why they stopped. `random` is the generator's state when the fit began."""

    def __init__(self, setup: Setup, shard: Alone, checkpoint: Checkpoint | None, random: Tensor) -> None:
        self.setup, self.shard, self.checkpoint, self.random = setup, shard, checkpoint, random
        self.options, self.trainer = setup.options, setup.trainer
        self.history = History(setup.pair.program, setup.options.weights)
        self.ascent: Ascent | None = None
        self.resumable: dict[str, Any] | None = None  # the state at the end of the main ascent
        self.interrupted = self.called_off = self.validating = False

    def climb(self) -> None:
        """Find a start, or take the checkpoint's, and ascend from there."""
        setup, options, shard = self.setup, self.options, self.shard
        self.trainer = trainer = shard.trainer(setup)
        for_now = shard.may_overfit(trainer)  # rows are then held out only to find when to stop
        held_out = overfitting.DEFAULT_SHARE if for_now else options.held_out
        self.validating, judge = held_out is not None, None
        if self.validating:
            judge = shard.judge(lambda: overfitting.held_out_judge(setup, trainer, held_out))
        elif options.tol != 0:
            judge = shard.judge(trainer.judge)
        if not trainer.weights.leaves:
            return
        most = MAX_STEPS if options.max_steps is None else options.max_steps
        tol, idle_rounds = 0.0 if options.tol == 0 else setup.tol, 3 if self.validating else 6
        with (
            module_mode(True, *setup.pair.owners),
            overfitting.input_dropout(setup.guide, trainer),
            Progress("SVI", options.progress and shard.speaks, options.max_steps) as progress,
        ):
            if self.checkpoint is not None and self.checkpoint.saved is not None:
                resuming.restore_start(self.checkpoint.saved, setup, self.history)
            elif not _start_from_vae(setup):
                find_start(setup)
            shard.set_out(trainer.weights)
            schedule = Schedule(most, judge, tol, idle_rounds, options.kl_warmup, setup.total_weight)
            main = self._ascend(schedule, progress, self.checkpoint)
            self.resumable = self._state() if self.checkpoint else None
            if for_now and main.settled:
                # The rows that were kept out still have something to teach, while the rate runs down.
                main.finish()
                trainer.train_on(trainer.all_rows)
                steps = min(most - main.steps, max(100, main.best_step // 4))
                last = self._ascend(Schedule(steps, rate=0.5, taper=1.0), progress, None)
                last.settled = not last.diverged

    def settle(self) -> None:
        """Go to the best point."""
        if self.ascent is not None and not self._cut_off:
            self.ascent.finish(at_best=self.options.tol != 0 or self.validating or self.interrupted)
            self.shard.agree(self.trainer.weights)

    def outcome(self) -> Outcome:
        setup, values = self.setup, self.trainer.weights.values(torch.float64)
        values |= (Alone() if self._cut_off else self.shard).first(lambda: outcome.medians(setup, values))
        outcome.write_modules(setup, values)
        params, approximation = outcome.fitted(setup, values)
        converged, status = self._status()
        messages = [] if converged or self.called_off or self.options.tol == 0 else [f"not converged: {status}"]
        status += "; q is the exact posterior" * (approximation is None)
        if isinstance(setup.pair, WholePair) and (collapsed := setup.pair.collapsed(params)):
            status += "; degenerate"
            messages.append(f"the fit is degenerate: the spread vanishes in {collapsed[0]}. Give it a prior.")
        with setup.buffers.in_place():
            if not self.interrupted and self.history.lines:
                messages += outcome.collapse_warnings(setup, values)
            if not self._cut_off:
                self._close_history(params)
        return Outcome(params, converged, status, self.history, messages, self.interrupted, approximation)

    @property
    def _cut_off(self) -> bool:
        """After Ctrl-C the other ranks may be anywhere, so nothing can be asked of them."""
        return self.interrupted and not self.shard.has_all_rows

    def _ascend(self, schedule: Schedule, progress: Progress, checkpoint: Checkpoint | None) -> Ascent:
        trainer, options, lines = self.trainer, self.options, self.history.lines
        marked = not trainer.pair.layout.network_weights and self.shard.has_all_rows

        def before_step() -> None:
            if trainer.prior_weight is not None:
                trainer.prior_weight.fill_(min(1.0, (len(lines) + 1) / options.kl_warmup))
            if marked and len(lines) & (len(lines) - 1) == 0:  # steps 0, 1, 2, 4, ...
                self.history.marks[len(lines)] = self._params()

        def after_step() -> None:
            lines.append(trainer.last)
            before_step()
            if len(lines) % 16 == 0:
                progress.show(len(lines), sum(trainer.last))
            if options.callback is not None:
                held_out = ascent.score if options.held_out is not None else None
                if self.shard.any(
                    options.callback(Step(len(lines), sum(trainer.last), held_out, self._params)) is True
                ):
                    ascent.stopped = self.called_off = True
            if checkpoint is not None:
                checkpoint.offer(self._snapshot)

        before_step()
        self.ascent = ascent = trainer.ascent(schedule, after_step)
        if checkpoint is not None and checkpoint.saved is not None:
            resuming.restore_ascent(checkpoint.saved, ascent)
        ascent.run()
        return ascent

    def _params(self) -> dict[str, Tensor]:
        values = self.trainer.weights.values(torch.float64)
        return {name: values[name] for name in self.setup.pair.program.parameters}

    def _state(self) -> dict[str, Any]:
        assert self.ascent is not None
        return resuming.state_of(self.ascent, self.history, self.setup, self.random)

    def _snapshot(self) -> tuple[Outcome, dict[str, Any]]:
        params, approximation = outcome.fitted(self.setup, self.trainer.weights.values(torch.float64))
        status = f"checkpointed after {len(self.history.lines)} steps, before convergence"
        history = History(self.history.program, self.options.weights)  # with no marks, each of which would cost a pass
        history.lines = self.history.lines
        return Outcome(params, False, status, history, approximation=approximation), self._state()

    def _close_history(self, params: dict[str, Tensor]) -> None:
        trainer, log_prior = self.trainer, None
        judge = trainer.judge(trainer.all_rows).afresh()
        if trainer.pair.program.priors:
            with trainer.pair.trial():
                log_prior = trainer.pair.evaluate(trainer.weights.values(), judge.batches[0]).log_prior()
        prior = 0.0 if log_prior is None else float(log_prior)
        if self.shard.has_all_rows:
            self.history.marks[len(self.history.lines)] = params
        self.history.lines.append((self.shard.judge(lambda: judge)() - prior, prior))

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
