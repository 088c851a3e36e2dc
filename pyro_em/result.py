"""`Fit`: a thin front to the analyses."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .analysis import printing
from .em import ExactGuide
from .estimate import Estimate
from .planning.dimension import count_free, count_nominal
from .program import Bound, isolated

if TYPE_CHECKING:
    import pandas as pd

Keywords = Mapping[str, Any] | None


class Fit:
    """A fitted model, as `fit` returns it.

    Methods that take `*args` use the training data when given none, and otherwise accept any number of new rows.
    Their `model_kwargs` default to those of the fit.
    """

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of the fitted values, by the model's own names, constrained and in float64."""
        return {name: value.clone() for name, value in self._estimate.params.items()}

    @property
    def converged(self) -> bool:
        """Whether the stopping rule was met. Reaching `max_steps` is not convergence."""
        return self._estimate.outcome.converged

    @property
    def status(self) -> str:
        """Why the fit stopped."""
        return self._estimate.outcome.status

    @property
    def history(self) -> "pd.DataFrame":
        """A line for each step, line 0 being the start: `objective`, `log_likelihood` and `elbo`.

        `elbo` is the bound after the update, under the posterior before it. It is NaN after an accelerated jump.
        """
        import pandas as pd

        with isolated(0):
            return pd.DataFrame(self._estimate.outcome.history()).rename_axis("step")

    @cached_property
    def log_likelihood(self) -> float:
        """log p(x | θ) with all its constants: exact wherever the model allows, whatever method fitted it."""
        return float(self.score())

    @cached_property
    def num_params(self) -> int:
        """The free dimensions at a generic interior point. A softmax's spare direction does not count."""
        with isolated(0):
            plan = self._estimate.plan
            return count_nominal(self._estimate.program) if plan is None else count_free(plan)

    def score(self, *args: Any, pointwise: bool = False, model_kwargs: Keywords = None) -> Any:
        """The log-likelihood of the data: a float, or with `pointwise` a tensor with an entry for each row.

        The training data's total counts its `weights`; the entries for its rows do not.
        """
        with self._estimate.on(args, model_kwargs) as program:
            rows = self._estimate.pointwise(program)
            return rows if pointwise else self._estimate.total(program, rows)

    def posterior(self, *args: Any, model_kwargs: Keywords = None) -> dict[str, Any]:
        """Each latent's marginal distribution, by site. A VAE answers from its encoder."""
        estimate = self._estimate
        with estimate.on(args, model_kwargs) as program, torch.no_grad():
            if estimate.outcome.approximation is not None:
                return estimate.outcome.approximation.posterior(program)
            return estimate.exact_posterior(program).marginals()

    def predict(self, *args: Any, model_kwargs: Keywords = None) -> dict[str, Tensor]:
        """Each latent's value in the jointly most probable assignment, by site."""
        estimate = self._estimate
        with estimate.on(args, model_kwargs) as program, torch.no_grad():
            if estimate.outcome.approximation is not None:
                return estimate.outcome.approximation.predict(program)
            return estimate.exact_posterior(program).best()

    @property
    def model(self) -> Callable[..., Any]:
        """The model with the fitted values bound in, for any Pyro tool."""
        return Bound(self._estimate.program.call.model, self._estimate.params)

    @cached_property
    def guide(self) -> Callable[..., Any]:
        """The guide with the fitted values bound in: the true posterior after EM, and the encoder after SVI."""
        approximation = self._estimate.outcome.approximation
        return ExactGuide(self.model, self._estimate.plan_for_guide) if approximation is None else approximation.guide

    def __repr__(self) -> str:
        return printing.as_text(self._estimate, self.log_likelihood, self.num_params)

    def _repr_html_(self) -> str:
        return printing.as_html(self._estimate, self.log_likelihood, self.num_params)
