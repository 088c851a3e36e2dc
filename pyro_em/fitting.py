"""`fit`: arguments in, a method chosen, a `Fit` out."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .data import convert, is_pandas
from .em import search
from .errors import FitInterrupted, FitWarning
from .estimate import Estimate
from .method import Options
from .planning import make_plan, require_fittable
from .program import Program, Reading, isolated
from .program.loading import load_program, require_separate_rows
from .result import Fit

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
        inference: "em" for exact EM, "vae" (or "svi") for SVI with an amortized guide, or "variational_em".
        guide: The guide for SVI, built from the model when absent. EM sets it aside.
        model_kwargs: Keyword arguments for the model and the guide.
        starts: How many starts to try. 1 means the model's own initial values; the default searches.
        accelerate: False gives textbook EM iterates.
        max_steps: The most updates of the parameters.
        tol: Stop once the objective still to be gained is estimated below this many nats; 0 runs all steps.
        init: Starting values by name, or an earlier fit.
        fixed: Names of parameters to hold at their starting values.
        weights: A frequency weight for each row.
        roles: Site name to "mode" or "integrate", for a continuous latent.
        batch_size: Rows in a minibatch, under SVI.
        optim: A Pyro optimiser, under SVI.
        loss: A Pyro ELBO, under SVI.
        kl_warmup: Steps over which the prior term's weight rises to 1, under SVI.
        held_out: Data for early stopping, under SVI.
        callback: Called as SVI trains.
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

    with isolated(seed):
        program = load_program(model, args, model_kwargs, reading, roles)
        _check_names(program, fixed=reading.fixed, init=() if isinstance(init, Fit) else values)
        options = replace(options, weights=None if weights is None else _row_weights(weights, program))
        if inference == "em":
            require_fittable(program)
            plan = make_plan(program, options.weights)
            outcome = search(plan, options)
        else:
            from .variational import train

            plan, outcome = None, train(program, inference, options)
        for name, parameter in program.parameters.items():
            if isinstance(parameter.leaf, torch.nn.Parameter):
                parameter.write(outcome.params[name])

    result = Fit(Estimate(program, outcome, inference, options, _labels(program, args, model_kwargs), plan))
    if outcome.interrupted:
        raise FitInterrupted(result)
    for message in outcome.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return result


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


def _row_weights(given: Any, program: Program) -> Tensor:
    weights = torch.as_tensor(convert(given), dtype=torch.float64)
    if weights.shape != (program.rows,):
        raise ValueError(
            f"`weights` has shape {tuple(weights.shape)}, but the model has {program.rows} independent rows"
        )
    if (bad := ~(weights.isfinite() & (weights >= 0))).any():
        row = int(bad.nonzero()[0])
        raise ValueError(f"`weights` holds {weights[row].item()} in row {row}; a weight must be finite and at least 0")
    if not weights.any():
        raise ValueError("`weights` is 0 in every row, so there is nothing to fit")
    require_separate_rows(program, None, "weighting them")
    return weights


def _labels(program: Program, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    given = (*args, *kwargs.values())
    if not any(map(is_pandas, given)):
        return {}
    named = zip(program.named_arguments, given, strict=True)
    return {name: tuple(item.axes) for name, item in named if is_pandas(item) and hasattr(item, "axes")}
