"""One call of `fit`, once its options are checked: on data in memory, or on a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .analysis.criteria import sample_size
from .checkpoints import CheckpointFile
from .data import checked_weights, convert
from .em import search
from .em.minibatches import Held
from .em.search import settled
from .estimate import Estimate, Extent
from .method import Options, Outcome
from .planning import Plan, make_plan, require_fittable
from .planning.devices import on_device
from .program import Program, rolled
from .program.separability import require_separate_rows
from .result import Fit
from .scale import Stream, Table
from .scale.chunks import Slot, items_of
from .scale.once import fit_once
from .scale.sources import HELD_BYTES
from .scaled import ScaledFit

_UNFITTED = Outcome({}, False, "", dict)


@dataclass(frozen=True)
class Job:
    """What `fit` was asked to do."""

    inference: str
    options: Options
    checkpoint: CheckpointFile | None
    device: torch.device | None

    def in_memory(self, program: Program, weights: Any, labels: Mapping[str, tuple[Any, ...]]) -> Fit:
        """Fit a program that has all the data."""
        options = replace(self.options, weights=None if weights is None else _row_weights(weights, program))
        plan = None

        def describe(outcome: Outcome) -> Estimate:
            return Estimate(program, outcome, self.inference, options, labels, plan)

        self._keep_with(describe)
        if self.inference == "em":
            require_fittable(program)
            plan = on_device(make_plan(program, options.weights), self.device)
            if options.weights is not None and len(options.weights) != plan.view.rows:
                raise ValueError("the model mixes its groups into one row, so there are no rows for `weights` to weigh")
            outcome = search(plan, options, Held(plan, options.weights), self.checkpoint)
            plan, outcome = settled(plan, outcome, options)
            self._keep_if_refined(plan, outcome)
        else:
            from .variational import train

            outcome = train(program, self.inference, options, self.checkpoint)
        return Fit(_written(describe(outcome)))

    def by_parts(self, table: Table) -> Fit:
        """Fit data that no one program has."""
        if self.inference != "em":
            return self._by_parts_under_svi(table)
        stream = Stream(table, _sample_size, self.options.progress, self.device)
        options = self.options

        def describe(outcome: Outcome) -> Estimate:
            plan, own = stream.reference.plan, replace(options, weights=stream.reference.rows.weights)
            extent = _extent(table, stream.rows, stream.measure)
            return Estimate(plan.program, outcome, "em", own, {}, plan, extent=extent)

        self._keep_with(describe)
        if table.source.rest is None:
            outcome = search(stream.plan, options, stream, self.checkpoint)
        elif self.checkpoint is None:
            outcome = fit_once(stream, options)
        else:
            raise ValueError("a stream that can be read only once cannot be resumed, so it takes no `checkpoint`")
        stream, outcome = stream.settled(outcome, options)
        self._keep_if_refined(stream.reference.plan, outcome)
        return ScaledFit(_written(describe(outcome)), table, stream)

    def _by_parts_under_svi(self, table: Table) -> Fit:
        from .variational import train
        from .variational.training.shards import Shard

        ranks, source = table.ranks, table.source
        if any(ranks.share(lambda: source.streamed)):
            raise ValueError(
                f"inference={self.inference!r} takes `batches` only in one process, and only if they can be joined "
                f"into {HELD_BYTES // 2**20} MB of independent rows, and these "
                f"{'cannot be joined' if table.ragged else 'are larger or on several ranks'}. "
                'Pass the data as arrays, with short series padded by NaN, or use inference="em".'
            )
        if table.ragged or self.inference != "vae":
            raise ValueError(
                'distributed=True is for "em" and "vae". Under "vae" the shards must be arrays that differ only in '
                "their first dimension, which runs over the rows of one plate."
            )
        program, sample = table.agreed(table.sample), table.sample
        chunk = ranks.own(lambda: next(source.chunks(table.rows + 1), None))
        own = ranks.own(lambda: table.shard(program, chunk))
        weights = None if chunk is None else chunk.weights
        if weights is not None and not weights.any():
            own = None
        total = 0.0 if chunk is None else len(chunk) if weights is None else float(weights.sum())
        rows, totals = zip(*ranks.share(lambda: (0 if own is None else own.rows, total)), strict=True)
        inflated = torch.ones(len(sample)) if sample.weights is None else sample.weights
        options = replace(self.options, weights=inflated * sum(totals) / inflated.sum())

        def describe(outcome: Outcome) -> Estimate:
            return Estimate(program, outcome, "vae", options, extent=_extent(table, table.rows, sum(totals)))

        self._keep_with(describe)
        outcome = train(program, "vae", options, self.checkpoint, Shard(own, weights, ranks, rows))
        estimate = _written(describe(outcome))
        if estimate.plan is not None and not outcome.interrupted:  # it is cheap, and one rank alone may ask for it
            estimate.outcome = replace(outcome, log_likelihood=ScaledFit(estimate, table).log_likelihood)
        return ScaledFit(estimate, table)

    def _keep_if_refined(self, plan: Plan, outcome: Outcome) -> None:
        if self.checkpoint is not None and plan.approximation and not outcome.interrupted:
            self.checkpoint.amend(outcome)

    def _keep_with(self, describe: Callable[[Outcome], Estimate]) -> None:
        if self.checkpoint is not None:
            self.checkpoint.describe = describe


def _written(estimate: Estimate) -> Estimate:
    """A module is trained in place."""
    for name, parameter in estimate.program.parameters.items():
        if isinstance(parameter.leaf, torch.nn.Parameter):
            parameter.write(estimate.params[name])
    return estimate


def _row_weights(given: Any, program: Program) -> Tensor:
    weights = torch.as_tensor(convert(given), dtype=torch.float64)
    rows = rolled(program).rows
    if weights.shape != (rows,):
        raise ValueError(
            f"`weights` has shape {tuple(weights.shape)}, but the model has {rows} independent rows"
            + ": in long data, give one weight for each group" * (rows != program.rows)
        )
    if not checked_weights(weights).any():
        raise ValueError("`weights` is 0 in every row, so there is nothing to fit")
    require_separate_rows(program, None, "weighting them")
    return weights


def _sample_size(plan: Plan, weights: Tensor | None) -> float:
    return sample_size(Estimate(plan.program, _UNFITTED, "em", Options(weights=weights), known_plan=plan))


def _extent(table: Table, rows: int, size: float) -> Extent:
    return Extent(rows, size, any(item is Slot.COLUMN for item in items_of(table.sample.frame[1])))
