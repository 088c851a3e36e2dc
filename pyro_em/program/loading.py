"""From a user's arguments to a program, and whether its rows may be taken apart."""

from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ..data import TextError, convert
from ..errors import DataError
from .program import Program
from .recording import record
from .run import Call, Reading
from .schema import conformed
from .scope import isolated
from .sites import MOST_STATES, Plate, Role


def load_program(
    model: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    reading: Reading | None = None,
    roles: Mapping[str, str] | None = None,
    strict: bool = True,
    subsamples: Mapping[str, Tensor] | None = None,
) -> Program:
    """Copy the data into tensors and read the model on them. Unless `strict`, `roles` may name absent sites."""
    faults: list[TextError] = []
    reading = reading or Reading()
    reading = replace(reading, schema=(schema := dict(reading.schema)))

    def tensor(key: Any, item: Any) -> Any:
        if type(item) is dict:
            return {name: column(key, name, entry) for name, entry in item.items()}
        try:
            return convert(conformed(item, str(key), schema))
        except TextError as error:
            faults.append(error)
            return error.stand_in

    def column(key: Any, name: Any, entry: Any) -> Any:
        try:
            return convert(conformed({name: entry}, str(key), schema))[name]
        except TextError as error:
            return error

    args, kwargs = tuple(starmap(tensor, enumerate(args))), {key: tensor(key, item) for key, item in kwargs.items()}
    call = Call(model, args, kwargs, subsamples or {})
    call = _without_unread_text(call, reading, faults)
    if not faults:
        tensors = [item for item in (*call.args, *call.kwargs.values()) if isinstance(item, Tensor)]
        versions = [item._version for item in tensors]
        program = record(call, reading, roles, strict)
        if changed := [item for item, version in zip(tensors, versions, strict=True) if item._version != version]:
            raise ValueError(
                f"the model writes into {program.argument_holding(changed[0])}, so each run would see other data. "
                "Write `x = x - 1` in place of `x -= 1`, or work on `x.clone()`."
            )
        return program
    with suppress(Exception):  # the model is run only to learn which site takes the text
        try:
            record(call, reading, roles, strict)
        except DataError as error:
            faults.insert(0, TextError(f"site {error.site!r}: {faults[0]}"))
    raise ValueError(str(faults[0]))


class _Columns(UserDict):
    """A dict that adds to `faults` each column of text that is read."""

    def __init__(self, columns: dict, faults: list[TextError]) -> None:
        super().__init__(columns)
        self.faults = faults

    def __getitem__(self, name: Any) -> Any:
        if isinstance(entry := self.data[name], TextError):
            self.faults.append(entry)
            return entry.stand_in
        return entry


def _without_unread_text(call: Call, reading: Reading, faults: list[TextError]) -> Call:
    """Text in `dict(frame)`, such as people's names, is a fault only if the model reads it."""

    def with_dicts(change: Callable[[dict], Any]) -> Call:
        def changed(item: Any) -> Any:
            has_text = type(item) is dict and any(isinstance(entry, TextError) for entry in item.values())
            return change(item) if has_text else item

        kwargs = {name: changed(item) for name, item in call.kwargs.items()}
        return replace(call, args=tuple(map(changed, call.args)), kwargs=kwargs)

    probe = with_dicts(lambda item: _Columns(item, faults))
    if any(isinstance(item, _Columns) for item in (*probe.args, *probe.kwargs.values())):
        with suppress(Exception):  # any other fault is raised when the model is recorded
            Program(probe, reading)
    if faults:
        return probe
    return with_dicts(lambda item: {name: entry for name, entry in item.items() if not isinstance(entry, TextError)})


def reread(program: Program, call: Call) -> Program:
    """The same model on other tensors, with the parameters and roles that it has here. It draws no random number."""
    roles = {site.name: "integrate" for site in program.sites if site.role is Role.INTEGRATED}
    with isolated(0):
        return record(call, program.reading, roles, strict=False)


def site_reducing_rows(
    program: Program, values: Mapping[str, Tensor] | None = None, or_order: bool = False
) -> str | None:
    """A site whose density for one row depends on the other rows, as after `x - x.mean()`; None if none is found.

    A few rows are scored among different companions: fewer of them, and copies of themselves. With `or_order` they
    are also moved, which finds a lag or a use of the row's position.
    """
    plate = max((unit.plate for unit in program.units if unit.plate), key=lambda plate: plate.size, default=None)
    if plate is None or plate.size < 2 or program.tape.random:
        return None
    # Initial values such as a slope of 0 would hide a covariate.
    generator = torch.Generator().manual_seed(0)
    nudged = {name: item.nudged((values or {}).get(name, item.value), generator) for name, item in program.free.items()}
    for count in dict.fromkeys([min(plate.size, 512), plate.size]):
        rows, few = torch.arange(count), min(count // 2, 8)
        # The last rows keep their nearest predecessors, so a lag is not taken for a summary.
        trials = [
            (rows % few, rows[:few]),
            (count - 1 - rows.flip(0) % few, rows[count - (few + 1) // 2 :]),
            (rows[: count // 2], rows[:few]),
        ]
        with suppress(RuntimeError, ValueError, IndexError):  # the model holds sizes of its own: keep them
            whole = _densities(program, nudged, rows, plate)
            for companions, shared in trials:
                for name, part in _densities(program, nudged, companions, plate).items():
                    if not torch.allclose(whole[name][shared], part[shared], 1e-9, 1e-9, equal_nan=True):
                        return name[0]
            order = torch.randperm(count, generator=generator)
            for name, part in _densities(program, nudged, order, plate).items() if or_order else ():
                if not torch.allclose(whole[name][order], part, 1e-9, 1e-9, equal_nan=True):
                    return name[0]
            break
    return None


def require_separate_rows(program: Program, values: Mapping[str, Tensor] | None, purpose: str) -> None:
    """Raise if `purpose`, which takes other rows than the model was written for, would change its meaning."""
    if name := site_reducing_rows(program, values):
        raise DataError(
            name,
            f"its density for one row depends on the other rows, as after `x - x.mean()`, so {purpose} would change "
            "the model. Compute such summaries once, outside the model, and pass them in.",
        )


def require_rows_alone(program: Program, purpose: str) -> None:
    """Raise unless each row has one density, whatever its company and its position."""
    if site_reducing_rows(program, None, or_order=True):
        raise dependent_rows(program, purpose)


def dependent_rows(program: Program, purpose: str) -> DataError:
    """The error for a model whose rows turned out not to stand alone."""
    observed = [site.name for site in program.sites if site.role is Role.OBSERVED or site.label is not None]
    return DataError(
        site_reducing_rows(program, None, or_order=True) or observed[-1],
        "its density for one row depends on the other rows, their number or its position, as after `x - x.mean()`, "
        f"`x.roll(1)` or `torch.arange(len(x))`, so {purpose} would change the model. Compute such columns and "
        "summaries once, outside the model, and pass them in.",
    )


def _densities(program: Program, values: Mapping[str, Tensor], rows: Tensor, plate: Plate) -> dict[tuple, Tensor]:
    """The log-densities of the sites in a plate, on these rows of the arguments, with the rows first."""
    last = {site.name: site.spread(site.states[-1:])[0] for site in program.summed if site.num_states <= MOST_STATES}
    with torch.no_grad():
        run = program.run(values, last, program.take(rows, plate.size))
        own = Plate(plate.dim, len(rows))
        sites = [site for site in run.sites if site.role is not Role.MODE and own in site.plates]
        with run.mode:
            return {
                (site.name, site.role): site.log_prob().expand(site.shape).movedim(site.axis(own), 0) for site in sites
            }
