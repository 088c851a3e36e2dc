"""The `Fit` of data that no one process held. It has a sample of the rows, and never answers from that alone."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from . import result, storage
from .analysis import conversion, printing
from .analysis.uncertainty import Uncertainty
from .data import convert
from .estimate import Estimate
from .program import isolated
from .program.loading import require_rows_alone
from .ranks import Ranks
from .result import Fit, Keywords
from .scale import Source, Stream, Table
from .scale.chunks import Chunk, items_of, mapped, size_of
from .scale.sources import is_too_large
from .scale.survey import CHUNK_BYTES

_NOT_HELD = "this needs all the training data in memory, and the fit was made a part at a time"


class _Withheld:
    """Stands in for the estimate, so that an analysis of the training data refuses and does not take the sample."""

    def __init__(self, estimate: Estimate) -> None:
        self.params, self.outcome, self.inference = estimate.params, estimate.outcome, estimate.inference

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ValueError(
            f"{_NOT_HELD}. `aic`, `bic` and `standard_errors` work as they are; for the rest, fit some of the rows in "
            "memory with `init=` this fit."
        )


class ScaledFit(Fit):
    """With `table` and `stream` it can go back to the data; a fit that was loaded has neither."""

    def __init__(self, estimate: Estimate, table: Table | None = None, stream: Stream | None = None) -> None:
        assert estimate.extent is not None
        self._sampled, self._extent, self._table, self._stream = Fit(estimate), estimate.extent, table, stream
        self._estimate = _Withheld(estimate)  # type: ignore[assignment]

    @functools.cached_property
    def _uncertainty(self) -> Uncertainty:  # type: ignore[override]
        if self._stream is None or self._stream.source.rest is not None:
            raise ValueError(
                f"{_NOT_HELD}; the curvature needs further passes. Fit again by EM, with `init=` this fit and "
                "`starts=1`, on data that can be read again."
            )
        return Uncertainty(replace(self._sampled._estimate, known_plan=self._stream.plan))

    def errors(self, kind: str | None = None, *, clusters: Any = None) -> Any:
        if clusters is not None or kind == "sandwich":
            raise ValueError(f"{_NOT_HELD}, so it has no sandwich errors; use kind='observed'")
        return super().errors(kind)

    @functools.cached_property
    def log_likelihood(self) -> float:
        known = self._estimate.outcome.log_likelihood
        if known is not None:
            return known
        ranks = Ranks() if self._table is None else self._table.ranks
        return math.fsum(ranks.share(self._own_total))

    def _own_total(self) -> float:
        if self._table is not None and not self._table.counts[self._table.ranks.rank].rows:
            return 0.0
        rows, weights = self.score(pointwise=True), self._table and self._table.source.weights
        weights = torch.ones(()) if weights is None else convert(weights)
        return float(torch.where(weights > 0, weights * rows, 0).sum())

    @functools.cached_property
    def num_params(self) -> int:
        return self._sampled.num_params

    @property
    def bic(self) -> float:
        return math.log(self._extent.sample_size) * self.num_params - 2 * self.log_likelihood

    def score(self, *args: Any, pointwise: bool = False, model_kwargs: Keywords = None) -> Any:
        if is_too_large(args):
            rows = torch.cat(self._by_chunks("score", args, model_kwargs, pointwise=True))
            return rows if pointwise else float(rows.sum())
        if args or model_kwargs is not None:
            return self._on("score", args, model_kwargs, pointwise=pointwise)
        if not pointwise:
            return self.log_likelihood
        if self._stream is not None and self._stream.source.rest is None:
            return self._stream.pointwise(self._estimate.params)
        return self._on("score", args, model_kwargs, pointwise=True)

    def posterior(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Any]:
        return self._on("posterior", args, model_kwargs, **options)

    def filtered(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Any]:
        return self._on("filtered", args, model_kwargs, **options)

    def predict(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Tensor]:
        stream = self._stream if not args and model_kwargs is None else None
        if not is_too_large(args) and not (stream and stream.source.rest is None and stream.reference.anchors):
            return self._on("predict", args, model_kwargs, **options)
        found = self._by_chunks("predict", args, model_kwargs, **options)
        return {name: torch.cat([some[name] for some in found]) for name in (found[0] if found else ())}

    def sample(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._on("sample", args, model_kwargs, **options)

    def reconstruct(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Tensor]:
        return self._on("reconstruct", args, model_kwargs, **options)

    def forecast(self, steps: int, *args: Any, model_kwargs: Keywords = None, **options: Any) -> Any:
        return self._on("forecast", args, model_kwargs, steps, **options)

    def impute(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> dict[str, Tensor]:
        return self._on("impute", args, model_kwargs, **options)

    def bound(self, *args: Any, model_kwargs: Keywords = None, **options: Any) -> Any:  # type: ignore[override]
        if not args and not self._extent.keywords_have_rows:  # a shard's bound would pass for that of all the data
            raise ValueError(f"{_NOT_HELD}. Pass the rows to answer for, as in `fit.bound(x[:10_000])`.")
        return self._on("bound", args, model_kwargs, **options)

    def _on(self, method: str, args: tuple, kwargs: Keywords, *first: Any, **options: Any) -> Any:
        """On the data given; with none, on this rank's shard if that is in memory."""
        source = None if self._table is None else self._table.source
        if not args and kwargs is None and source is not None and not (source.streamed or is_too_large(source.args)):
            args, kwargs = source.args, source.kwargs
        elif not args and (kwargs is None or self._has_row_arguments()):
            raise ValueError(f"{_NOT_HELD}. Pass the rows to answer for, as in `fit.predict(x[:10_000])`.")
        elif kwargs is None and self._extent.keywords_have_rows:
            raise ValueError("the fit had rows in `model_kwargs` too, and has not kept them; pass those as well")
        return getattr(self._sampled, method)(*first, *args, model_kwargs=kwargs, **options)

    def _by_chunks(self, method: str, args: tuple, kwargs: Keywords, **options: Any) -> list:
        """A method's tensors for each chunk of a memory map, or with none of the training data."""
        if args:
            program = self._sampled._estimate.program
            with isolated(0):
                require_rows_alone(program, "answering a part at a time")
            kwargs = program.call.kwargs if kwargs is None and not self._extent.keywords_have_rows else kwargs
            source = Source(args, kwargs or {}, None, None, torch.get_default_dtype())
            source.schema = dict(program.reading.schema)
            rows, source.cut, _ = source.propose()
            pairs = ((chunk, chunk) for chunk in source.chunks(max(CHUNK_BYTES * rows // size_of(items_of(args)), 1)))
        else:
            assert self._stream is not None
            source, reference = self._stream.source, self._stream.reference
            pairs = ((chunk, reference.anchor(chunk)) for chunk in source.chunks(reference.chunk_rows()))

        def answer(chunk: Chunk, given: Chunk) -> Any:
            def own(value: Tensor) -> Tensor:
                if value.shape[:1] != (len(given),):
                    raise ValueError(f"{_NOT_HELD}, as its rows are not the first dimension. Pass a slice of the data.")
                return value[: len(chunk)]

            args, kwargs = given.arguments(source.objects)
            return mapped(own, getattr(self._sampled, method)(*args, model_kwargs=kwargs, **options))

        return list(starmap(answer, pairs))

    def _has_row_arguments(self) -> bool:
        return any(isinstance(item, Tensor) for item in items_of(self._sampled._estimate.program.call.args))

    def to_arviz(  # type: ignore[override]
        self,
        draws: int = 1000,
        method: str = "laplace",
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Any] | None = None,
        seed: int | None = 0,
        **options: Any,
    ) -> Any:
        """Laplace draws of the parameters, the estimate and the history. Nothing that has rows is included."""
        if method != "laplace" or options.get("latents") or options.get("clusters") is not None:
            raise ValueError(f"{_NOT_HELD}, so it has only method='laplace', without latents or clusters")
        uncertainty = self._uncertainty
        assert self._table is not None
        seed = self._table.ranks.first(lambda: int(torch.randint(2**62, ())) if seed is None else seed)
        request = conversion.Request(draws, method, False, None, coords or {}, dims or {}, max_entries=0)
        converted, notes = conversion.to_arviz(uncertainty, request, seed)
        for group in ("observed_data", "constant_data"):
            if group in converted:
                delattr(converted, group) if hasattr(converted, "add_groups") else converted.__delitem__(group)
        result.warn(note for note in notes if not note.startswith("left out"))
        return converted

    @property
    def model(self) -> Callable[..., Any]:
        return self._sampled.model

    @functools.cached_property
    def guide(self) -> Callable[..., Any]:
        return self._sampled.guide

    def save(self, path: storage.FileName) -> None:
        """Write the fit and its sample of the rows."""
        self._sampled.save(path)

    def _printed(self, how: Callable[..., str]) -> str:
        known = vars(self).get("log_likelihood", self._estimate.outcome.log_likelihood)
        return how(self._sampled._estimate, known, self.num_params)

    def __repr__(self) -> str:
        return self._printed(printing.as_text)

    def _repr_html_(self) -> str:
        return self._printed(printing.as_html)


@functools.wraps(result.load)
def load(*args: Any, **kwargs: Any) -> Fit:
    fit = result.load(*args, **kwargs)
    return fit if fit._estimate.extent is None else ScaledFit(fit._estimate)
