"""`fit`: arguments in, a method chosen, a `Fit` out."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .checkpoints import CheckpointFile
from .data import convert, device_of, is_pandas
from .errors import FitInterrupted, FitWarning
from .method import Options
from .program import Program, Reading, isolated
from .program.loading import load_program
from .ranks import Ranks
from .result import Fit
from .running import Job
from .scale import Source, Table
from .scale.sources import is_too_large
from .storage import FileName

METHODS = {"em": "em", "vae": "vae", "svi": "vae", "variational_em": "variational_em"}


def fit(
    model: Callable[..., Any],
    *args: Any,
    inference: str = "em",
    guide: Callable[..., Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    starts: int | None = None,
    accelerate: bool = True,
    max_steps: int | None = None,
    tol: float | None = None,
    init: Mapping[str, Any] | Fit | None = None,
    fixed: Iterable[str] = (),
    weights: Any = None,
    roles: Mapping[str, str] | None = None,
    batch_size: int | None = None,
    batches: Iterable[Any] | None = None,
    distributed: bool = False,
    checkpoint: FileName | None = None,
    optim: Any = None,
    loss: Any = None,
    kl_warmup: int = 0,
    held_out: Any = None,
    callback: Callable[..., Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Fit:
    """Fit a Pyro model to data.

    Args:
        model: An ordinary Pyro model.
        *args: Its arguments. Arrays, lists of numbers, Series and DataFrames become tensors; others pass through.
            Under EM a large NumPy memory map is read a part at a time.
        inference: "em" for exact EM, "vae" (or "svi") for SVI with an amortized guide, or "variational_em".
        guide: The guide for SVI, built from the model when absent. EM sets it aside.
        model_kwargs: Keyword arguments for the model and the guide.
        starts: How many starts to try. 1 means the model's own initial values; the default searches.
        accelerate: False gives textbook EM iterates.
        max_steps: The most updates of the parameters.
        tol: Stop once the objective still to be gained is estimated below this many nats, under SVI as far as its
            noise allows; 0 runs all steps.
        init: Starting values by name, or an earlier fit.
        fixed: Names of parameters to hold at their starting values.
        weights: A frequency weight for each row.
        roles: Site name to "mode" or "integrate", for a continuous latent.
        batch_size: Rows in a minibatch. EM takes stepwise updates on minibatches first, and ends with full passes.
        batches: The data as tuples of the model's arguments, in place of `args`. It is iterated once for each pass.
        distributed: Each rank of `torch.distributed` makes this call, with its own shard of the rows.
        checkpoint: A file in which the fit is kept as it runs. If it exists, the fit goes on from there.
        optim: A Pyro optimiser, under SVI.
        loss: A Pyro ELBO, under SVI.
        kl_warmup: Steps over which the prior term's weight rises to 1, under SVI.
        held_out: Data for early stopping, or the share of the rows to set aside for it, under SVI.
        callback: Called with a record of the progress as SVI trains. If it returns True, the fit stops.
        seed: The same seed gives the same fit. By default the draws continue from torch's generator.
        progress: Show a progress bar on work longer than a second.

    Raises:
        IntractableError: The method cannot fit this model.
        ValueError: The data or an option is bad.
        FitInterrupted: On Ctrl-C; it is a `KeyboardInterrupt`, and holds the best fit so far.
    """
    if inference not in METHODS:
        raise ValueError(f"inference={inference!r} is not one of {', '.join(map(repr, METHODS))}")
    _check_numbers(starts=starts, max_steps=max_steps, batch_size=batch_size, kl_warmup=kl_warmup, tol=tol)
    inference, model_kwargs = METHODS[inference], model_kwargs or {}
    options = Options(
        starts,
        max_steps,
        tol,
        None,
        progress,
        accelerate,
        guide,
        batch_size,
        optim,
        loss,
        kl_warmup,
        held_out,
        callback,
    )
    given = init.params if isinstance(init, Fit) else init or {}
    values = {name: torch.as_tensor(convert(value), dtype=torch.float64) for name, value in given.items()}
    reading = Reading(values=values, fixed=frozenset([fixed] if isinstance(fixed, str) else fixed))

    dtype, ranks, device = torch.get_default_dtype(), Ranks(distributed), device_of((args, dict(model_kwargs)))
    if device is not None and inference != "em":
        raise ValueError(f"inference={inference!r} runs on the CPU only; move the data and the networks with `.cpu()`")
    _check_agreement(ranks, inference, options, reading, checkpoint is None)

    with isolated(seed):
        job = Job(
            inference, options, None if checkpoint is None else CheckpointFile(checkpoint, inference, ranks), device
        )
        table = None
        if batches is not None or ranks.size > 1 or (inference == "em" and is_too_large((args, dict(model_kwargs)))):
            source = ranks.own(lambda: _source(args, model_kwargs, batches, weights, dtype, job, ranks))
            table = Table(model, source, reading, roles, ranks)
        program = load_program(model, args, model_kwargs, reading, roles) if table is None else table.program
        _check_names(program, fixed=reading.fixed, init=() if isinstance(init, Fit) else values)
        if table is None:
            result = job.in_memory(program, weights, _labels(program, args, model_kwargs))
        else:
            result = job.in_memory(table.whole(), None, {}) if table.fits_in_memory else job.by_parts(table)

    outcome = result._estimate.outcome
    if outcome.interrupted:
        raise FitInterrupted(result)
    for message in outcome.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return result


def _source(
    args: tuple, kwargs: Mapping[str, Any], batches: Any, weights: Any, dtype: torch.dtype, job: Job, ranks: Ranks
) -> Source:
    source = Source(args, kwargs, batches, weights, dtype)
    if source.one_shot:
        if job.options.batch_size is None or ranks.size > 1:
            raise ValueError(
                f"`batches` is a {type(batches).__name__}, which can be read only once, and the fit needs many passes. "
                "Give a list, a DataLoader or an object whose `__iter__` starts afresh"
                + "; or give `batch_size`, for one pass of online EM"
                * (ranks.size == 1)
            )
        source.keep_head()
    return source


def _check_agreement(ranks: Ranks, inference: str, options: Options, reading: Reading, unkept: bool) -> None:
    """Ranks that were told different things would take different steps, and wait for each other in vain."""
    names = "starts", "max_steps", "tol", "accelerate", "batch_size", "kl_warmup"
    told = {name: getattr(options, name) for name in names}
    told |= {
        "inference": inference,
        "fixed": sorted(reading.fixed),
        "init": sorted(reading.values),
        "checkpoint": unkept,
    }
    told |= {name: getattr(options, name) is None for name in ("guide", "optim", "loss", "held_out", "callback")}
    for rank, theirs in enumerate(found := ranks.share(lambda: told)):
        if differing := [name for name in told if theirs[name] != found[0][name]]:
            raise ValueError(f"rank 0 and rank {rank} were given different `{differing[0]}`; give all the same options")


def _check_numbers(**options: Any) -> None:
    for name, value in options.items():
        kind, least = (numbers.Real, 0) if name == "tol" else (numbers.Integral, int(name in ("starts", "batch_size")))
        if value is not None and not (isinstance(value, kind) and value >= least):  # type: ignore[operator]
            raise ValueError(f"{name}={value!r}: give a {'whole ' * (name != 'tol')}number, at least {least}")


def _check_names(program: Program, **options: Iterable[str]) -> None:
    for option, names in options.items():
        if unknown := sorted(set(names) - program.parameters.keys()):
            raise ValueError(
                f"`{option}` names {unknown[0]!r}, but the model's parameters are {list(program.parameters)}"
            )


def _labels(program: Program, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    given = (*args, *kwargs.values())
    if not any(map(is_pandas, given)):
        return {}
    named = zip(program.named_arguments, given, strict=True)
    return {name: tuple(item.axes) for name, item in named if is_pandas(item) and hasattr(item, "axes")}
