"""Online EM on a stream that can be read only once."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from ..em import search
from ..em.loop import Line
from ..em.stepwise import online
from ..kernels import threads
from ..method import Options, Outcome
from ..planning.diagnosis import describe_collapsed
from ..planning.pooled import Pooled
from ..progress import Progress
from .chunks import Chunk
from .stream import Stream

_COLUMNS = {"objective": "objective", "log_likelihood": "log_likelihood", "elbo": "bound"}


def fit_once(stream: Stream, options: Options) -> Outcome:
    """A search on the head of the stream, then minibatches through all of it. It counts `stream.rows` anew."""
    start = search(stream.plan, replace(options, batch_size=None, max_steps=40, tol=0.1), stream)
    lines, drift = list[Line](), _Drift(stream.table.sample, stream.table.ragged)
    head, stream.rows = stream.rows, 0
    stream.measure = math.nan

    def batches() -> Iterator[Pooled]:
        for chunk in stream.source.chunks(None if stream.table.ragged else options.batch_size, to_the_end=True):
            pieces = [stream.piece(chunk)]
            drift.add(chunk)
            stream.rows += (seen := pieces[0].rows)
            yield Pooled(
                stream.reference.plan, pieces.__iter__, stream.by_row, max(stream.rows, head), stream.ranks, seen
            )

    with torch.no_grad(), threads.borrowed(), Progress("Online EM", options.progress) as progress:
        some = islice(batches(), 0 if start.interrupted else options.max_steps)
        theta, interrupted = online(some, stream.plan.encode(start.params), progress, [lines])
    status = f"stopped after {len(lines)} steps on minibatches, in one pass over a stream that cannot be read again"
    history = {name: [getattr(line, field) for line in lines] for name, field in _COLUMNS.items()}
    params = {name: value[0] for name, value in stream.plan.decode(theta).items()}
    notes = [
        f"the fit is degenerate: the spread is held at its floor in {words}"
        for words in describe_collapsed(stream.plan, theta)[:5]
    ]
    if drift.is_large():
        notes.append(
            "the later rows of the stream differ from its head, so one pass of online EM may be far from the "
            "maximum. Shuffle the rows, or give `batches` as something that can be iterated again."
        )
    return Outcome(params, False, status, lambda: history, notes, interrupted or start.interrupted)


class _Drift:
    """Compares the mean of each column with that in a sample from the head of the stream."""

    def __init__(self, sample: Chunk, ragged: bool) -> None:
        self.head = None if ragged else self._flat(sample)
        self.sums = self.counts = torch.zeros(())

    @staticmethod
    def _flat(chunk: Chunk) -> Tensor:
        return torch.cat([column.reshape(len(chunk), -1).double() for column in chunk.columns], 1)

    def add(self, chunk: Chunk) -> None:
        if self.head is not None:
            values = self._flat(chunk)
            self.sums, self.counts = self.sums + values.nansum(0), self.counts + (~values.isnan()).sum(0)

    def is_large(self) -> bool:
        if (head := self.head) is None:
            return False
        errors = ((head - head.nanmean(0)).square().nanmean(0) / (~head.isnan()).sum(0)).sqrt()
        return bool((((self.sums / self.counts - head.nanmean(0)).abs() > 8 * errors) & (errors > 0)).any())
