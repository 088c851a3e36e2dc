"""The data of all the ranks as one table, and a sample of it on which the model is read."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from ..errors import DataError, IntractableError
from ..planning.floors import sample_step
from ..planning.independence import agree, require_same_priors
from ..program import Call, Parameter, Program, Reading, Role, Site
from ..program.loading import load_program, reread
from ..program.separability import dependent_rows, require_rows_alone, require_separate_rows
from ..program.sites import base_constraint
from ..ranks import Ranks
from . import sources
from .chunks import Batch, Chunk, joined, same, size_of
from .sources import CHANGED, Source

PURPOSE = "fitting it a part at a time"
# Small data is its own sample, so that it gets the very starts that it would in one process.
WHOLE_ROWS, SAMPLE_ROWS, SAMPLE_BYTES = 32_767, 2048, 2**23


class Count(NamedTuple):
    """What one rank has."""

    rows: int
    size: int  # in bytes
    kind: tuple | None  # of all its batches, or None if they differ
    largest: int  # the size of its largest batch
    batches: int


class Table:
    """Every rank makes one, and all get the same `sample` and `program`.

    If the batches cannot be joined, as series of different lengths cannot, the table is `ragged`. Each batch is then an
    independent set of rows that is never cut, and the sample comes from the largest.
    """

    def __init__(
        self, model: Callable[..., Any], source: Source, reading: Reading, roles: Mapping[str, str] | None, ranks: Ranks
    ) -> None:
        self.model, self.source, self.roles, self.ranks = model, source, roles, ranks
        _, source.cut, source.schema = max(ranks.share(source.propose), key=lambda proposal: proposal[0])
        self.reading = replace(reading, schema=source.schema)
        counts = ranks.share(self._count)
        self.counts, self.rows, self.size = counts, sum(c.rows for c in counts), sum(c.size for c in counts)
        source.start = sum(count.rows for count in counts[: ranks.rank])
        if not self.rows:
            raise ValueError("the data has no rows, so there is nothing to fit")
        self._random = ranks.first(torch.get_rng_state)
        kinds = [count.kind for count in counts if count.rows]
        self.joinable = all(kind and kind[1] and same(kind, kinds[0]) for kind in kinds)
        self.ragged = not (self.joinable and self._sample_rows())
        if self.ragged:
            self._sample_batch(max(range(ranks.size), key=lambda rank: counts[rank].largest))

    @property
    def fits_in_memory(self) -> bool:
        """Whether one process has all the data, and may as well join it."""
        return self.ranks.size == 1 and not self.ragged and self.source.rest is None and self.size <= sources.HELD_BYTES

    @property
    def can_keep(self) -> bool:
        """Whether this rank's rows are few, or in memory as it is."""
        return (
            not (self.source.streamed or self.source.mapped) or self.counts[self.ranks.rank].size <= sources.HELD_BYTES
        )

    def whole(self) -> Program:
        """The model read on all this process's rows."""
        (chunk,) = self.source.chunks(self.rows + 1) if self.rows > len(self.sample) else (self.sample,)
        if len(chunk) != self.rows:
            raise ValueError(CHANGED)
        return self.read(chunk)

    def agreed(self, chunk: Chunk) -> Program:
        """As `read`, on every rank at once. A module, or NumPy's generator, may start each at other values."""
        program = self.ranks.own(lambda: self.read(chunk))
        values = self.ranks.first(lambda: {name: item.value for name, item in program.parameters.items()})
        return self.ranks.own(lambda: self.read(chunk, values)) if self.ranks.size > 1 else program

    def read(self, chunk: Chunk, values: Mapping[str, Tensor] | None = None) -> Program:
        """The model on some rows, with initial values from those, drawn as they would be by a fit in memory."""
        torch.set_rng_state(self._random)
        reading = self.reading if values is None else replace(self.reading, values=values)
        with pyro.get_param_store().scope(), renumbered(chunk):
            return load_program(self.model, *chunk.arguments(self.source.objects), reading, self.roles)

    def reread(self, program: Program, chunk: Chunk) -> Program:
        """The model on some rows, with the parameters that it has in `program`."""
        with renumbered(chunk):
            return reread(program, Call(self.model, *chunk.arguments(self.source.objects)))

    def shard(self, program: Program, chunk: Chunk | None) -> Program | None:
        """As `reread`, with the checks that need no plan."""
        if chunk is None:
            return None
        own = self.reread(program, chunk)
        if not _has_rows(own, chunk):
            raise dependent_rows(program, PURPOSE)
        self.require_same_constants(program, self.sample, own, chunk)
        return own

    def require_same_constants(self, program: Program, rows: Chunk, other: Program, other_rows: Chunk) -> None:
        """Raise if a prior, a bound or the value of a fixed parameter depends on which rows the model is given."""
        require_same_priors(program, other, PURPOSE)
        held = program.reading.fixed & program.parameters.keys() - self.reading.values.keys()
        bounded = [name for name, item in program.free.items() if _bounds(item)]
        if held or bounded:
            with torch.random.fork_rng(devices=[]):
                ours, theirs = (self.read(some).parameters for some in (rows, other_rows))
            if changed := sorted(name for name in held if not agree(ours[name].value, theirs[name].value)):
                raise ValueError(
                    f"{changed[0]!r} is fixed at a value that is computed from the data, so {PURPOSE} would change it. "
                    "Give its value in `init=`."
                )
            if changed := [name for name in bounded if not same(_bounds(ours[name]), _bounds(theirs[name]))]:
                raise ValueError(
                    f"the constraint of {changed[0]!r} is computed from the data, so {PURPOSE} would change it. "
                    "Compute its bounds once, outside the model, and pass them in."
                )

    def take(self, places: Tensor) -> Chunk:
        """The rows at these rising positions, on every rank."""
        found = self.ranks.share(lambda: [joined(some)] if (some := self.source.take(places)) else [])
        if sum(len(chunk) for some in found for chunk in some) != len(places):
            raise ValueError(CHANGED)
        return joined([chunk for some in found for chunk in some])

    def _count(self) -> Count:
        rows = size = largest = batches = 0
        kind = None
        for batch in self.source.batches():
            kind = batch.kind if not rows or same(kind, batch.kind) else None
            rows, size = rows + len(batch), size + (size_of(batch.columns) or batch.size)
            largest, batches = max(largest, batch.size), batches + 1
        return Count(rows, size, kind, largest, batches)

    def _sample_rows(self) -> bool:
        """Take rows from all over the table, and say whether the model's rows are those."""
        source = self.source
        lengths = self.ranks.share(lambda: None if source.weights is None else tuple(source.weights.shape))
        if any(shape not in (None, (count.rows,)) for shape, count in zip(lengths, self.counts, strict=True)):
            if self.ranks.size == 1:
                raise ValueError(f"`weights` has shape {lengths[0]}, but the data has {self.rows} rows")
            return False
        self.sample = self.take(_thinned(self.rows, self.size))
        alone = self.ranks.size == 1 and not source.streamed
        try:
            self.program = self.read(self.sample)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            if not alone:
                return False
            error.add_note(
                f"The memory map is too large to hold, so the model was given {len(self.sample)} of its rows. Size the "
                "plate by the data, as `len(x)`; or pass `numpy.array(x)` to fit it in memory."
            )
            raise
        if _has_rows(self.program, self.sample):
            require_rows_alone(self.program, PURPOSE)
            return True
        if alone:
            raise IntractableError(
                f"the memory map is too large to hold, and site {last_observed(self.program.sites)!r} does not take "
                f"its first dimension as independent rows in one plate: given {len(self.sample)}, the model has "
                f"{self.program.rows}. Put rows or series first, or pass `numpy.array(x)` to fit it in memory, as one "
                "long series must be."
            )
        return False

    def _sample_batch(self, rank: int) -> None:
        def choose() -> Chunk:
            batch: Batch | None = max(self.source.batches(), key=lambda batch: batch.size, default=None)
            if batch is None:
                raise ValueError(CHANGED)
            if batch.columns and len(rows := _thinned(len(batch), batch.size)) < len(batch):
                with suppress(ValueError, RuntimeError, IndexError):
                    if _has_rows(self.read(some := batch.read(rows)), some):
                        return some
            return batch.read()

        self.sample = self.ranks.first(choose, rank)
        try:
            self.program = program = self.read(self.sample)
        except (ValueError, RuntimeError, TypeError) as error:
            error.add_note(
                f"This was in the batch or shard from row {int(self.sample.places[0])}, with arrays of shapes "
                f"{self.sample.shapes()}. Each is a tuple of the model's arguments; a dict is one argument."
            )
            raise
        require_separate_rows(program, None, PURPOSE)
        for unit in program.units:
            tied = [site for site in unit.sites if unit.plate is None or unit.plate.size != len(self.sample)]
            tied = [site for site in tied if site.plates and site.plates[0].size == len(self.sample) > 1]
            if tied := [site for site in tied if site.plates[0].name and site.plates[0] != unit.plate]:
                latents = [site.name for site in unit.sites if site.role is not Role.OBSERVED]
                raise IntractableError(
                    f"the rows of site {tied[0].name!r} are tied together by a latent (among {latents[:8]}), so "
                    f"{PURPOSE} would change the model. Reshape the data to one row for each value of the latent."
                )


def last_observed(sites: Sequence[Site]) -> str:
    """The site to name in an error about the data."""
    return [sites[-1], *(site for site in sites if site.role is Role.OBSERVED)][-1].name


def _has_rows(program: Program, chunk: Chunk) -> bool:
    return program.row_plate is not None and program.rows == len(chunk)


def _bounds(parameter: Parameter) -> list[Tensor]:
    """Those that the model itself gave to the parameter's constraint."""
    base = base_constraint(parameter.constraint)
    if any(base is usual for usual in (constraints.positive, constraints.nonnegative, constraints.unit_interval)):
        return []
    return [torch.as_tensor(getattr(base, end)) for end in ("lower_bound", "upper_bound") if hasattr(base, end)]


def _thinned(rows: int, size: int) -> Tensor:
    if rows <= WHOLE_ROWS and size <= SAMPLE_BYTES:
        return torch.arange(rows)
    return torch.arange(0, rows, sample_step(rows, max(min(SAMPLE_ROWS, SAMPLE_BYTES * rows // size), 8)))


@contextmanager
def renumbered(chunk: Chunk) -> Iterator[None]:
    """Make an error name a row by its position in all the data."""

    def place(match: re.Match) -> str:
        return f"row {int(chunk.places[row])}" if (row := int(match[1])) < len(chunk) > 1 else match[0]

    try:
        yield
    except ValueError as error:
        if isinstance(error, DataError) or len(error.args) == 1:
            error.args = (*error.args[:-1], re.sub(r"\brow (\d+)", place, str(error.args[-1])))
        raise
