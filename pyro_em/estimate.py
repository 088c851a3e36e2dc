"""A model, its data and the values fitted to them: what every analysis starts from."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from .em.fingerprint import Planned, fingerprint
from .errors import IntractableError
from .method import Options, Outcome
from .planning import Plan, make_plan
from .planning.quadrature import MOST_ENTRIES
from .program import MOST_STATES, Call, Program, Role, isolated, record
from .program.loading import load_program
from .program.modules import module_mode
from .program.separability import require_separate_rows, site_reducing_rows

_GRID_AFTER_SVI = 2**22  # where importance sampling is at hand, quadrature is tried only if it is cheap


class Extent(NamedTuple):
    """The size of data that was fitted a part at a time."""

    rows: int
    sample_size: float  # as BIC counts it
    keywords_have_rows: bool


@dataclass
class Estimate:
    """The state behind a `Fit`."""

    program: Program  # on the training data; its parameters hold the initial values
    outcome: Outcome
    inference: str
    options: Options
    labels: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # pandas axes, by the argument's name
    known_plan: Plan | None = None
    extent: Extent | None = None  # if `program` has only a sample of the training data
    _last: Planned | None = None

    @property
    def params(self) -> dict[str, Tensor]:
        return self.outcome.params

    @cached_property
    def plan(self) -> Plan | None:
        """The exact E-step on the training data, or None if the model has none."""
        with isolated(0):
            return self.known_plan or self._plan_or_none(self.program, self.options.weights)

    def modules(self) -> AbstractContextManager:
        """The scope in which the model's modules act as they did at the end of the fit."""
        approximation = self.outcome.approximation
        return module_mode(False, self.program.call.model) if approximation is None else approximation.scope()

    @contextmanager
    def on(self, args: tuple, model_kwargs: Mapping[str, Any] | None = None) -> Iterator[Program]:
        """The model read on other data, or on the training data if none is given, in a scope that leaves no trace."""
        approximation = self.outcome.approximation  # it puts dropout and batch norm in evaluation mode
        with isolated(0), nullcontext() if approximation is None else approximation.scope():
            if not args and model_kwargs is None:
                yield self.program
                return
            kwargs = self.program.call.kwargs if model_kwargs is None else model_kwargs
            reading = replace(self.program.reading, values=self.params)
            # An observation that is now left out is not a parameter, wherever it stands.
            roles = {site.name: "integrate" for site in self.program.sites if site.role is not Role.MODE}
            program = load_program(
                self.program.call.model, args or self.program.call.args, kwargs, reading, roles, strict=False
            )
            program = self._without_predictions(program) if approximation is None else program
            if unknown := sorted(program.parameters.keys() - self.params.keys()):
                raise ValueError(f"on this data the model has a parameter that was not fitted: {unknown[0]!r}")
            if self._reducing_site and not self._is_training_data(program):
                require_separate_rows(self.program, self.params, "scoring other data")
            yield program

    def _without_predictions(self, program: Program) -> Program:
        """Hide each site that had data in training, has none now, and feeds no other: it integrates to 1."""
        observed = {site.name for site in self.program.sites if site.role is Role.OBSERVED}
        open_sites = [site for site in program.sites if site.name in observed and not site.hidden]
        idle = {site.name for site in open_sites if site.role is not Role.OBSERVED and site.num_states > MOST_STATES}
        idle -= {name for site in program.sites if site.name not in idle for name in program.inputs(site)}
        if not idle:
            return program
        call = replace(program.call, model=poutine.block(program.call.model, hide=sorted(idle)))
        return record(call, replace(self.program.reading, values=self.params))

    def plan_for(self, program: Program) -> Plan | None:
        """The exact E-step for a program that came from `on`."""
        return self.plan if program is self.program else self._plan_or_none(program, None)

    def plan_for_guide(
        self, args: tuple, kwargs: dict, subsamples: Mapping[str, Tensor]
    ) -> tuple[Plan, Any, torch.dtype]:
        """What an `ExactGuide` asks for. Pyro's tools call it again and again on the same data, so the last is kept."""
        with isolated(0), torch.no_grad():
            call = Call(self.program.call.model, args, kwargs, subsamples)
            if self._last is None or not self._last.serves(call):
                with self.on(args, kwargs) as program:
                    plan = make_plan(record(replace(program.call, subsamples=subsamples), program.reading))
                    self._last = Planned(plan.accurate_at(self.params), call)
            return self._last.plan, self.params, torch.float64

    def pointwise(self, program: Program) -> Tensor:
        """The log-likelihood of each row: exact where the model allows, otherwise by importance sampling."""
        plan = self.plan_for(program)
        return self.outcome.approximation.pointwise(program) if plan is None else plan.pointwise(self.params)[0]

    def total(self, program: Program, pointwise: Tensor) -> float:
        """The sum over rows, with the training data's weights."""
        weights = self.options.weights if program is self.program else None
        return float(pointwise.sum() if weights is None else torch.where(weights > 0, weights * pointwise, 0).sum())

    def _plan_or_none(self, program: Program, weights: Tensor | None) -> Plan | None:
        try:
            grid = MOST_ENTRIES if self.outcome.approximation is None else _GRID_AFTER_SVI
            return make_plan(program, weights, grid=grid).accurate_at(self.params)
        except IntractableError:
            if self.outcome.approximation is None:
                raise
            return None

    @cached_property
    def _reducing_site(self) -> str | None:
        return site_reducing_rows(self.program, self.params)

    def _is_training_data(self, program: Program) -> bool:
        return fingerprint(program)[0] == fingerprint(Program(self.program.call, program.reading))[0]
