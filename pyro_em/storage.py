"""A fit in a file: tensors and plain data, read back with torch's restricted loader and checked against the model."""

import os
import pickle
import uuid
import zipfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .analysis.export.naming import plain_labels
from .analysis.uncertainty.errors import network_weights
from .estimate import Estimate, Extent
from .method import Options, Outcome
from .program import MOST_STATES, Program, Reading, Role, isolated
from .program.loading import load_program

FORMAT = 1
_KIND = "pyro_em.Fit"
_OPTIONS = ("starts", "max_steps", "tol", "weights", "accelerate")
_ROLES = {Role.MODE: "mode", Role.INTEGRATED: "integrate"}
FileName = str | os.PathLike


def target_of(path: FileName) -> Path:
    """The file that `save` would write, if it can."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fspath(path)!r}: the folder {str(target.parent)!r} does not exist")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {os.fspath(path)!r}: it exists and is not a plain file; give a file's name")
    return target


def save(estimate: Estimate, path: FileName, resume: Mapping[str, Any] | None = None) -> None:
    """Write beside the target and then rename, so that a failure leaves any earlier file whole.

    `resume` is what a checkpoint's method needs to go on.
    """
    target = target_of(path)
    with isolated(0):
        contents = _contents(estimate) | {"resume": _plain(resume)}
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _contents(estimate: Estimate) -> dict[str, Any]:
    program, outcome = estimate.program, estimate.outcome
    given: dict[int | str, Any] = dict([*enumerate(program.call.args), *program.call.kwargs.items()])
    namespaces = [key for key, item in given.items() if type(item) in (Namespace, SimpleNamespace)]
    kept = {}
    for key, item in given.items():
        try:
            kept[key] = _plain(vars(item) if key in namespaces else item)
        except TypeError:
            continue
    networks = network_weights(program)
    return _plain(
        {
            "kind": _KIND,
            "format": FORMAT,
            "inference": estimate.inference,
            "params": estimate.params,
            "initial": {name: item.value for name, item in program.parameters.items() if name not in networks},
            "fixed": sorted(program.reading.fixed),
            "roles": {site.name: _ROLES[site.role] for site in program.sites if site.role in _ROLES},
            "arguments": kept,
            "namespaces": [key for key in namespaces if key in kept],
            "omitted": [key for key in given if key not in kept],
            "labels": {name: list(map(_packed, axes)) for name, axes in estimate.labels.items()},
            "schema": dict(program.reading.schema),
            "options": {name: getattr(estimate.options, name) for name in _OPTIONS},
            "converged": outcome.converged,
            "status": outcome.status,
            "history": outcome.history(),
            "log_likelihood": outcome.log_likelihood,
            "extent": estimate.extent and tuple(estimate.extent),
            "approximation": None if outcome.approximation is None else outcome.approximation.state(),
            "structure": _structure(program),
            "densities": _densities(estimate),
        }
    )


def _plain(item: Any) -> Any:
    """The same value in types that the restricted loader takes, or a `TypeError`."""
    if isinstance(item, Tensor):
        return item.detach()
    if isinstance(item, np.generic):
        return _plain(item.item())
    if item is None or type(item) in (bool, int, float, str):
        return item
    if type(item) in (list, tuple, torch.Size):
        return type(item)(map(_plain, item))
    if isinstance(item, dict):
        return {_plain(key): _plain(entry) for key, entry in item.items()}
    raise TypeError(f"a {type(item).__name__} cannot be saved without pickling code")


def _packed(axis: Any) -> tuple[str, Any]:
    labels = plain_labels(axis)
    if labels.dtype.kind == "U":
        return "str", labels.tolist()
    return str(labels.dtype), torch.from_numpy(labels.astype(float if labels.dtype.kind == "f" else np.int64))


def _structure(program: Program) -> list[str]:
    parameters = [f"the parameter {name!r}" for name in program.parameters]
    return parameters + [f"the site {site.name!r} ({site.role.name.lower()})" for site in program.sites]


def _densities(estimate: Estimate) -> list[float]:
    """Numbers that another model, or other data, would change."""
    program = estimate.program
    if estimate.inference == "em":
        assert estimate.plan is not None
        return [estimate.total(program, estimate.pointwise(program)), estimate.plan.log_prior(estimate.params)]
    found = []
    for end in (0, -1):
        states = {s.name: s.spread(s.states)[end] for s in program.summed if s.num_states <= MOST_STATES}
        with torch.no_grad(), estimate.modules():
            run = program.run(estimate.params, states)
            with run.mode:
                found += [float(site.weighted_log_prob().sum()) for site in run.sites]
    return found


def load(
    path: FileName, model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any] | None, guide: Any
) -> Estimate:
    """The estimate in a file. Any arguments given take the place of those saved."""
    if not callable(model):
        raise TypeError(f"`model` is a {type(model).__name__}; give the function that was fitted")
    saved, name = read(path), os.fspath(path)
    args, kwargs = _arguments(saved, args, kwargs or {})
    wrong = f"{name!r} holds a fit of another model" + ", or of other arguments" * bool(saved["omitted"])
    with isolated(0):
        reading = Reading(
            values=saved["params"] | saved["initial"], fixed=frozenset(saved["fixed"]), schema=saved["schema"]
        )
        try:
            program = load_program(model, args, kwargs, reading, saved["roles"], strict=False)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise ValueError(f"{wrong}: this one fails on the saved data and values ({error})") from error
        structure = _structure(program)
        if differing := sorted({*structure} ^ {*saved["structure"]}):
            owner = "this model" if differing[0] in structure else "the saved fit"
            raise ValueError(f"{wrong}: only {owner} has {differing[0]}. Pass the model that was fitted.")
        estimate = _estimate(saved, program, guide)
        if not np.allclose(_densities(estimate), saved["densities"], 1e-7, 1e-7, equal_nan=True):
            raise ValueError(
                f"{wrong}: the names agree, but this one gives the saved data and values another density. "
                "Pass the model that was fitted, with the same constants and closed-over data."
            )
    return estimate


def read(path: FileName) -> dict[str, Any]:
    """The contents of a file that `save` wrote."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            if (member := zipfile.ZipFile(file).testzip()) is not None:  # torch does not read its own checksums
                raise zipfile.BadZipFile(f"bad checksum in {member}")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{name!r} holds more than tensors and plain data, so `Fit.save` did not write it"
            ) from None
        except Exception as error:  # damage can surface as nearly anything
            raise ValueError(f"{name!r} is truncated, damaged or not a saved fit; save the fit again") from error
    if not isinstance(saved, dict) or saved.get("kind") != _KIND:
        raise ValueError(f"{name!r} is not a saved fit: `Fit.save` did not write it")
    if saved.get("format") != FORMAT:
        raise ValueError(
            f"{name!r} has format {saved.get('format')!r}, and this release reads {FORMAT}; upgrade pyro_em"
        )
    return saved


def _arguments(saved: Mapping[str, Any], args: tuple, kwargs: Mapping[str, Any]) -> tuple[tuple, dict[str, Any]]:
    namespaces = {key: Namespace(**saved["arguments"][key]) for key in saved.get("namespaces", ())}
    given = {**saved["arguments"], **namespaces, **dict(enumerate(args)), **kwargs}
    if absent := [key for key in saved["omitted"] if key not in given]:
        how = "in `model_kwargs=`" if isinstance(absent[0], str) else "with those before it: load(path, model, *args)"
        raise ValueError(f"the model's argument {absent[0]!r} is not plain data, so it was not saved. Pass it {how}")
    positions = sorted(key for key in given if isinstance(key, int))
    return tuple(given[key] for key in positions), {key: item for key, item in given.items() if isinstance(key, str)}


def _estimate(saved: Mapping[str, Any], program: Program, guide: Any) -> Estimate:
    history = saved["history"]
    outcome = Outcome(
        saved["params"],
        saved["converged"],
        saved["status"],
        lambda: history,
        log_likelihood=saved.get("log_likelihood"),
    )
    if saved["approximation"] is not None:
        from .variational import Approximation

        outcome = replace(
            outcome, approximation=Approximation.restore(saved["approximation"], program, saved["params"], guide)
        )
    labels = {
        name: tuple(np.asarray(values).astype(dtype) for dtype, values in axes)
        for name, axes in saved["labels"].items()
    }
    extent = Extent(*saved["extent"]) if saved.get("extent") else None
    return Estimate(program, outcome, saved["inference"], Options(**saved["options"]), labels, extent=extent)
