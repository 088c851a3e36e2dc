"""The `Fit` of data that no one process held. It has a sample of the rows, and never answers from that alone."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import result
from .analysis.export.request import Request
from .analysis.uncertainty.errors import Errors, Uncertainty
from .data import convert
from .estimate import Estimate
from .program import isolated
from .program.separability import require_rows_alone
from .ranks import Ranks
from .result import Fit, Keywords
from .scale import Source, Stream, Table
from .scale.chunks import Chunk, items_of, mapped, size_of
from .scale.reference import CHUNK_BYTES
from .scale.sources import is_too_large

_IN_MEMORY = "Fit some of the rows in memory, with `init=` this fit, and ask that."


def _not_held(asker: str, way_out: str) -> ValueError:
    return ValueError(f"`{asker}` needs the training data, which this fit saw a part at a time and lacks. {way_out}")


class ScaledFit(Fit):
    """With `table` and `stream` it can go back to the data; a fit that was loaded has neither."""

    def __init__(self, estimate: Estimate, table: Table | None = None, stream: Stream | None = None) -> None:
        super().__init__(estimate)
        assert estimate.extent is not None
        self._extent, self._table = estimate.extent, table
        self._stream = stream if stream is not None and stream.source.rest is None else None  # or it is used up

    def _whole(self, asker: str) -> Estimate:
        raise _not_held(asker, _IN_MEMORY)

    def _data(self, asker: str, args: tuple, model_kwargs: Keywords) -> tuple[tuple, Keywords]:
        """With no data given, this rank's shard if that is in memory; but its bound would pass for that of all."""
        source = None if self._table is None or asker == "bound" else self._table.source
        if not args and model_kwargs is None and source and not (source.streamed or is_too_large(source.args)):
            return source.args, source.kwargs
        sampled = any(isinstance(item, Tensor) for item in items_of(self._estimate.program.call.args))
        if not args and (model_kwargs is None or sampled):
            raise _not_held(asker, f"Pass the rows to answer for, such as `x[:10_000]`, to `{asker}`.")
        if model_kwargs is None and self._extent.keywords_have_rows:
            raise ValueError("the fit had rows in `model_kwargs` too, and has not kept them; pass those as well")
        return args, model_kwargs

    @functools.cached_property
    def _uncertainty(self) -> Uncertainty:
        if self._stream is None:
            way_out = "Fit again by EM, with `init=` this fit and `starts=1`, on data that can be read again."
            raise _not_held("standard_errors", way_out)
        return Uncertainty(replace(self._estimate, known_plan=self._stream.plan))

    def errors(self, kind: str | None = None, *, clusters: Any = None) -> Errors:
        if clusters is not None or kind == "sandwich":
            raise _not_held("kind='sandwich'", "Use kind='observed', without `clusters`.")
        return super().errors(kind)

    def _converted(self, request: Request, seed: int | None) -> tuple[Any, list[str]]:
        """Laplace draws of the parameters, the estimate and the history. Nothing that has rows is included."""
        if request.method != "laplace" or request.latents or request.clusters is not None:
            raise _not_held("to_arviz", "Use method='laplace', without `latents` or `clusters`.")
        seed = self._ranks.first(lambda: result.fresh(seed))
        return super()._converted(replace(request, latents=False, max_entries=0), seed)

    @property
    def _ranks(self) -> Ranks:
        return Ranks() if self._table is None else self._table.ranks

    @functools.cached_property
    def log_likelihood(self) -> float:
        if (known := self._estimate.outcome.log_likelihood) is not None:
            return known
        if self._table is None or self._table.source.rest is not None:
            raise _not_held("log_likelihood", "Add up `fit.score(*batch)` over the batches.")
        return math.fsum(self._ranks.share(self._own_total))

    def _own_total(self) -> float:
        assert self._table is not None
        if not self._table.counts[self._ranks.rank].rows:
            return 0.0
        rows, weights = self.score(pointwise=True), self._table.source.weights
        weights = torch.ones(()) if weights is None else convert(weights)
        return float(torch.where(weights > 0, weights * rows, 0).sum())

    @property
    def _printed_likelihood(self) -> float | None:
        return vars(self).get("log_likelihood", self._estimate.outcome.log_likelihood)

    @property
    def bic(self) -> float:
        return math.log(self._extent.sample_size) * self.num_params - 2 * self.log_likelihood

    def score(self, *args: Any, pointwise: bool = False, model_kwargs: Keywords = None) -> Any:
        if self._can_cut(args):
            by_row = functools.partial(super().score, pointwise=True)
            rows = torch.cat(list(self._by_chunks(by_row, *self._chunks_of(args, model_kwargs))))
            return rows if pointwise else float(rows.sum())
        if not args and model_kwargs is None:
            if not pointwise:
                return self.log_likelihood
            if self._stream is not None:
                return self._stream.pointwise(self._estimate.params)
        return super().score(*args, pointwise=pointwise, model_kwargs=model_kwargs)

    def predict(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Tensor]:
        stream, answer = self._stream, functools.partial(super().predict, stacked=stacked)
        if self._can_cut(args):
            found = list(self._by_chunks(answer, *self._chunks_of(args, model_kwargs)))
        elif not args and model_kwargs is None and stream is not None and stream.reference.anchors:
            found = list(self._by_chunks(answer, stream.source, stream.chunks(), stream.reference.anchor))
        else:
            return answer(*args, model_kwargs=model_kwargs)
        return {name: torch.cat([some[name] for some in found]) for name in (found[0] if found else ())}

    def _can_cut(self, args: tuple) -> bool:
        """Whether these are a large memory map, of rows and not of one series."""
        return is_too_large(args) and self._estimate.program.row_plate is not None

    def _chunks_of(self, args: tuple, kwargs: Keywords) -> tuple[Source, Iterator[Chunk]]:
        program = self._estimate.program
        with isolated(0):
            require_rows_alone(program, "answering a part at a time")
        kwargs = program.call.kwargs if kwargs is None and not self._extent.keywords_have_rows else kwargs
        source = Source(args, kwargs or {}, None, None, torch.get_default_dtype())
        source.schema = dict(program.reading.schema)
        rows, source.cut, _ = source.propose()
        return source, source.chunks(max(CHUNK_BYTES * rows // size_of(items_of(args)), 1))

    @staticmethod
    def _by_chunks(
        answer: Callable[..., Any],
        source: Source,
        chunks: Iterator[Chunk],
        anchor: Callable[[Chunk], Chunk] = lambda chunk: chunk,
    ) -> Iterator:
        """A method's tensors for each chunk's own rows."""

        def own(size: int, given: int, value: Tensor) -> Tensor:
            if value.shape[:1] != (given,):
                raise ValueError(
                    f"an answer for {given} rows has shape {tuple(value.shape)}, so the answers for the parts of the "
                    "data cannot be joined. Pass a slice of the data that fits in memory."
                )
            return value[:size]

        for chunk in chunks:
            args, kwargs = (given := anchor(chunk)).arguments(source.objects)
            yield mapped(functools.partial(own, len(chunk), len(given)), answer(*args, model_kwargs=kwargs))


@functools.wraps(result.load)
def load(*args: Any, **kwargs: Any) -> Fit:
    fit = result.load(*args, **kwargs)
    return fit if fit._estimate.extent is None else ScaledFit(fit._estimate)
