"""From a user's arguments to a program."""

from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

from torch import Tensor

from ..data import TextError, convert
from ..errors import DataError
from .program import Program
from .recording import record
from .run import Call, Reading
from .schema import conformed
from .scope import isolated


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
    with isolated(0):
        return record(call, program.reading, program.roles, strict=False)
