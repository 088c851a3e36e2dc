"""`ExactEM`: textbook EM in the shape of Pyro's `SVI`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import IntractableError
from ..kernels import threads
from ..planning import Plan, diagnosis, make_plan, require_fittable
from ..program import Call, Parameter, Program, Reading, default_dtype, record, store
from ..program.loading import load_program
from .fingerprint import Planned
from .guide import ExactGuide
from .subsampling import Subsample, Subsampled, draw_subsamples, may_subsample, tying_latent


class ExactEM:
    """EM on the global param store, to use in the place of `SVI(model, guide, optim, loss)`.

    The model is read at every call, and its plan is reused for as long as its dataflow and data stay the same.
    A latent with the role of a parameter is kept in the store under its site's name. If a plate subsamples, a step
    is one of online EM: the minibatch moves running statistics, on which the M-step is taken.
    The attribute `guide` is the true posterior, as a Pyro guide.

    Args:
        model: An ordinary Pyro model.
        guide: Set aside for the true posterior: it is never called, and its parameters are left alone.
        roles: Site name to "mode" or "integrate", for a continuous latent.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any] | None = None,
        *,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        self.model, self._roles = model, roles
        self.guide = ExactGuide(model, self._plan_for_guide)
        self._last: Planned | None = None
        self._parameters: dict[str, Parameter] = {}
        self._values: dict[str, Tensor] = {}
        self._leaves: list[Tensor] = []  # as we last saw or left them
        self._theta = torch.empty(0)  # in float64, so that a float32 store does not round the iterates
        self._pending: tuple[Plan, Callable[[], Tensor]] | None = None  # and the M-step that is due
        self._may_subsample = False
        self._subsampled: Subsampled | None = None

    def step(self, *args: Any, **kwargs: Any) -> float:
        """One E-step and one M-step. Returns minus the objective before the update."""
        loss = self._expect(args, kwargs)
        self.m_step()
        return loss

    def evaluate_loss(self, *args: Any, **kwargs: Any) -> float:
        """Minus the objective, with no update."""
        with self._planned(args, kwargs) as plan:
            return -float(plan.expect(self._theta).objective)

    def e_step(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Keep the expected statistics for `m_step`, and return each latent's marginal posterior."""
        self._expect(args, kwargs)
        assert self._last is not None
        if self._subsampled is not None:
            with self._planned(args, kwargs) as plan:
                return plan.posterior_at(self._theta).marginals()
        with torch.no_grad(), default_dtype(torch.float64):
            return self._last.plan.posterior_at(self._theta).marginals()

    def m_step(self) -> None:
        """Write the parameters that maximise the bound under the last `e_step`'s posterior."""
        if self._pending is None:
            raise RuntimeError("`m_step` needs the statistics of an `e_step`: call that first")
        (plan, maximise), self._pending = self._pending, None
        with plan.stepping(), default_dtype(torch.float64), threads.borrowed(plan.all_in_kernel):
            theta = maximise()
            self._values = {name: value[0] for name, value in plan.decode(theta, self._values).items()}
            for name, parameter in self._parameters.items():
                parameter.write(self._values[name])
            if self._last is None:
                self._leaves = []
            else:
                self._theta = theta if plan is self._last.plan else self._last.plan.encode(self._values)
                self._leaves = self._copy_leaves()

    def _expect(self, args: tuple, kwargs: dict) -> float:
        call = Call(self.model, args, kwargs)
        if self._subsampled is not None and self._is_as_left():
            with torch.no_grad(), default_dtype(torch.float64), threads.borrowed():
                if self._subsampled.serves(plates := draw_subsamples(converted := call.converted())):
                    return self._expect_minibatch(self._subsampled, converted, plates)
        self._subsampled = None
        with self._planned(args, kwargs) as plan:
            plates = draw_subsamples(call := call.converted()) if self._may_subsample else {}
            if plates and (latent := tying_latent(plan.program, plates)) is None:
                self._subsampled = Subsampled(plan, plates, self._values)
                return self._expect_minibatch(self._subsampled, call, plates)
            if plates and (plan.program.call.subsamples or plates.keys() - plan.program.subsample_sizes.keys()):
                raise IntractableError(
                    f"the latent {latent!r} lies outside a subsampled plate whose sites depend on it, so a minibatch "
                    "misstates its posterior. Give the model all of that plate's data."
                )
            self._may_subsample = False  # until the model does something else
            with plan.stepping():
                log_likelihood, statistics, _ = plan.expect_under(plan.forms(theta := self._theta), {})
                objective = float(plan.with_prior(theta, log_likelihood))
            if not math.isfinite(objective):
                diagnosis.raise_for_start(plan, theta)
            self._pending = plan, lambda: plan.maximise(theta, statistics, thorough=True)[0]
            return -objective

    def _expect_minibatch(self, subsampled: Subsampled, call: Call, plates: Mapping[str, Subsample]) -> float:
        batch = subsampled.batch(call, plates, self._values)
        theta = batch.encode(self._values)
        totals, statistics = batch.sums(theta)
        objective = float(batch.with_prior(theta, totals[:, 0]))
        if math.isnan(objective) or not (math.isfinite(objective) or subsampled.stepwise.steps):
            diagnosis.raise_for_start(batch, theta)
        self._pending = batch, lambda: subsampled.stepwise.update(batch, theta, statistics)
        return -objective

    def _is_as_left(self) -> bool:
        """Whether the store holds the values that we last saw or wrote."""
        leaves = [item.leaf for item in self._parameters.values() if item.leaf is not None]
        stored = bool(self._leaves) and store.still_stored(self._parameters.values())
        return stored and all(map(torch.equal, self._leaves, leaves))

    def _plan_for_guide(
        self, args: tuple, kwargs: dict, subsamples: Mapping[str, Tensor]
    ) -> tuple[Plan, Any, torch.dtype]:
        types = [torch.get_default_dtype()]
        with self._planned(args, kwargs) as plan:
            if subsamples:
                plan = make_plan(record(replace(plan.program.call, subsamples=subsamples), plan.program.reading))
        return (
            plan,
            self._values,
            [*(item.leaf.dtype for item in self._parameters.values() if item.leaf is not None), *types][0],
        )

    @contextmanager
    def _planned(self, args: tuple, kwargs: dict) -> Iterator[Plan]:
        """The plan for this call, with `_theta` at the store's values."""
        own_dtype = torch.get_default_dtype()
        with (
            torch.no_grad(),
            default_dtype(torch.float64),
            threads.borrowed(self._last is None or self._last.plan.all_in_kernel),
        ):
            call = Call(self.model, args, kwargs)
            if self._last is None or not (store.still_stored(self._parameters.values()) and self._last.serves(call)):
                self._last = self._replan(call, own_dtype)
            if not self._is_as_left():
                if self._leaves:  # the running statistics are for other values
                    self._subsampled = None
                self._values = {name: store.current(item) for name, item in self._parameters.items()}
                self._theta, self._leaves = self._last.plan.encode(self._values), self._copy_leaves()
            if (finer := self._last.plan.accurate_at(self._values)) is not self._last.plan:
                self._last.plan, self._theta = finer, finer.encode(self._values)
            yield self._last.plan

    def _copy_leaves(self) -> list[Tensor]:
        return [item.leaf.detach().clone() for item in self._parameters.values() if item.leaf is not None]

    def _replan(self, call: Call, own_dtype: torch.dtype) -> Planned:
        if not self._is_as_left():
            self._subsampled = None
        self._last, self._leaves = None, []
        if own_dtype != torch.float64:
            # New parameters are to have the type that the model gives them, as they would under SVI.
            with default_dtype(own_dtype), suppress(ValueError, RuntimeError):  # the reading below reports bad data
                Program(call.converted(), Reading())
        try:
            program = load_program(self.model, call.args, call.kwargs, None, self._roles)
        except (ValueError, RuntimeError):  # a model that is handed a minibatch cannot be read on its whole plate
            if not (chosen := {name: some.rows for name, some in draw_subsamples(call.converted()).items()}):
                raise
            program = load_program(self.model, call.args, call.kwargs, None, self._roles, subsamples=chosen)
            call = replace(call, subsamples=chosen)
        plan, self._may_subsample = make_plan(program), may_subsample(program)
        require_fittable(program)
        self._parameters = {name: store.stored(item, own_dtype) for name, item in plan.program.parameters.items()}
        return Planned(plan, call)
