"""`Fit`: a thin front to the analyses."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import storage
from .analysis import criteria, latents, printing
from .analysis.export.conversion import to_arviz
from .analysis.export.request import MAX_ENTRIES, Request
from .analysis.simulation.sampling import sample
from .analysis.stacking import stack_tracks
from .analysis.tracks import tracks_of
from .analysis.uncertainty.errors import Errors, Uncertainty
from .em import ExactGuide
from .errors import FitWarning
from .estimate import Estimate
from .planning.dimension import count_free, count_nominal
from .program import Bound, Program, isolated

if TYPE_CHECKING:
    import pandas as pd

    from .analysis.averages.bound import Decomposition
    from .analysis.simulation.forecasting import Forecast

Keywords = Mapping[str, Any] | None


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, FitWarning, stacklevel=3)


def fresh(seed: int | None) -> int:
    """With no seed, one from torch's generator, so that each call gives other draws."""
    return int(torch.randint(2**62, ())) if seed is None else seed


class Fit:
    """A fitted model, as `fit` returns it.

    Methods that take `*args` use the training data when given none, and otherwise accept any number of new rows.
    Their `model_kwargs` default to those of the fit.
    """

    def __init__(self, estimate: Estimate) -> None:
        self._estimate = estimate

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self._estimate)

    def _whole(self, asker: str) -> Estimate:
        """The estimate, for an analysis that needs all the training data in it."""
        return self._estimate

    def _data(self, asker: str, args: tuple, model_kwargs: Keywords) -> tuple[tuple, Keywords]:
        """What a method that was given these is to answer for."""
        return args, model_kwargs

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of the fitted values, by the model's own names, constrained and in float64."""
        return {name: value.clone() for name, value in self._estimate.params.items()}

    @property
    def standard_errors(self) -> dict[str, Tensor]:
        """The default kind of `errors`, in the shapes of `params`: NaN on a boundary, or where not identified."""
        found = self._uncertainty.errors()
        consequence = "without a standard error"
        warn(self._uncertainty.cautions(consequence, consequence, found.standard_errors))
        return found.standard_errors

    def errors(self, kind: str | None = None, *, clusters: Any = None) -> Errors:
        """A record of `standard_errors`, with the flags `boundary` and `unidentified` that explain each NaN.

        Args:
            kind: "observed" inverts the observed information of the marginal likelihood. "sandwich" holds under a
                wrong model too, and is the default with `clusters` or with weights that are not whole numbers.
            clusters: A label for each row. Rows with the same label may depend on each other.
        """
        found = self._uncertainty.errors(kind, clusters)
        warn(self._uncertainty.cautions(spreads=found.standard_errors))
        return found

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
        with self._estimate.on(()), torch.no_grad():
            if (plan := self._estimate.plan) is not None and plan.all_in_kernel:  # its sum needs no room for the rows
                return float(plan.expect(plan.encode(self._estimate.params)).log_likelihood)
        return float(self.score())

    @cached_property
    def num_params(self) -> int:
        """The free dimensions at a generic interior point. A softmax's spare direction or a forbidden move is none."""
        with isolated(0):
            plan, params = self._estimate.plan, self._estimate.params
            return count_nominal(self._estimate.program, params) if plan is None else count_free(plan, params)

    @property
    def aic(self) -> float:
        """2 · `num_params` − 2 · `log_likelihood`. For this and the other criteria, lower is better."""
        return 2 * self.num_params - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """log n · `num_params` − 2 · `log_likelihood`. n counts weighted rows or groups, or a series' observations."""
        return math.log(criteria.sample_size(self._estimate)) * self.num_params - 2 * self.log_likelihood

    @property
    def icl(self) -> float:
        """`bic` − 2 log p(ẑ | x) at the likeliest discrete states ẑ, which favours classes that do not overlap."""
        return -2 * criteria.log_certainty(self._whole("icl")) + self.bic

    def score(self, *args: Any, pointwise: bool = False, model_kwargs: Keywords = None) -> Any:
        """The log-likelihood of the data: a float, or with `pointwise` a tensor with an entry for each row.

        The training data's total counts its `weights`; the entries for its rows do not.
        """
        with self._estimate.on(*self._data("score", args, model_kwargs)) as program:
            rows = self._estimate.pointwise(program)
            return rows if pointwise else self._estimate.total(program, rows)

    def _by_site(
        self, answer: Callable[[Estimate, Program], dict[str, Any]], data: tuple[tuple, Keywords], stacked: bool
    ) -> dict[str, Any]:
        estimate = self._estimate
        with estimate.on(*data) as program:
            found = answer(estimate, program)
            plan = estimate.plan if program is estimate.program else None
            return stack_tracks(tracks_of(program, plan), found) if stacked else found

    def posterior(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Any]:
        """Each latent's marginal distribution, by site. A VAE answers from its encoder.

        With `stacked`, here and below, the sites "state_0", "state_1", ... of a loop are one entry "state", with the
        dimensions (series, time, ...).
        """
        return self._by_site(latents.marginals, self._data("posterior", args, model_kwargs), stacked)

    def filtered(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Any]:
        """For each latent of a chain, its exact distribution given only the observations up to its own step."""
        return self._by_site(latents.filtered, self._data("filtered", args, model_kwargs), stacked)

    def predict(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Tensor]:
        """Each latent's value in the jointly most probable assignment, by site."""
        return self._by_site(latents.best, self._data("predict", args, model_kwargs), stacked)

    def sample(
        self, *args: Any, model_kwargs: Keywords = None, seed: int | None = None, stacked: bool = False
    ) -> dict[str, Tensor]:
        """New observations given the covariates, by site, with the latents drawn afresh from their priors."""
        answer = partial(sample, seed=fresh(seed))
        return self._by_site(answer, self._data("sample", args, model_kwargs), stacked)

    def reconstruct(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Tensor]:
        """The expected observations given each row's posterior, by site."""
        from .analysis.averages.means import reconstruct

        return self._by_site(reconstruct, self._data("reconstruct", args, model_kwargs), stacked)

    def impute(self, *args: Any, model_kwargs: Keywords = None, stacked: bool = False) -> dict[str, Tensor]:
        """The data by site, with each missing or masked entry replaced by its mean given all that was observed.

        A Categorical or OneHotCategorical site gets its likeliest category.
        """
        from .analysis.averages.means import impute

        return self._by_site(impute, self._data("impute", args, model_kwargs), stacked)

    def forecast(
        self,
        steps: int,
        *args: Any,
        future: Keywords = None,
        draws: int = 1000,
        model_kwargs: Keywords = None,
        seed: int | None = None,
    ) -> "Forecast":
        """A record of the next `observations` as draws, their `states` as distributions, and their `time`.

        Args:
            steps: How many, after the end of each series.
            args: The series so far; by default the training data.
            future: The next `steps` values of each covariate, by the name of the model's argument.
            draws: How many paths.
            seed: The same seed gives the same draws.
        """
        from .analysis.simulation.forecasting import forecast

        seed = fresh(seed)
        with self._estimate.on(*self._data("forecast", args, model_kwargs)) as program:
            return forecast(self._estimate, program, steps, {} if future is None else future, draws, seed)

    def bound(
        self, *args: Any, guide: Callable[..., Any] | None = None, model_kwargs: Keywords = None
    ) -> "Decomposition":
        """A record of `log_likelihood`, `elbo`, `kl_gap`, `reconstruction`, `kl_prior` and `exact`.

        It is for the fit's own q, or for another `guide` at the fitted parameters.
        """
        from .analysis.averages.bound import bound

        return bound(self._estimate, *self._data("bound", args, model_kwargs), guide)

    def to_arviz(
        self,
        draws: int = 1000,
        method: str = "laplace",
        *,
        latents: bool | None = None,
        clusters: Any = None,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        max_entries: float = MAX_ENTRIES,
        seed: int | None = 0,
        progress: bool = True,
    ) -> Any:
        """Draws around the estimate as one chain: an `InferenceData` under ArviZ 0.x, and a `DataTree` under 1.x.

        Args:
            draws: How many.
            method: "laplace" draws from a Normal with the covariance behind `standard_errors`, "sandwich" from one
                with the sandwich covariance, and "bootstrap" refits the model to resampled rows.
            latents: Whether `posterior` holds the latents too. By default it does after SVI.
            clusters: A label for each row, for a clustered sandwich or bootstrap.
            coords: Labels by dimension.
            dims: Names of the dimensions, by variable.
            max_entries: Arrays of draws by rows that would hold more numbers are left out, with a warning.
            seed: The same seed gives the same draws. With None they continue from torch's generator.
            progress: Show a progress bar on a bootstrap longer than a second.
        """
        request = Request(draws, method, latents, clusters, coords or {}, dims or {}, max_entries, progress)
        converted, notes = self._converted(request, seed)
        warn(notes)
        return converted

    def _converted(self, request: Request, seed: int | None) -> tuple[Any, list[str]]:
        return to_arviz(self._uncertainty, request, seed)

    @property
    def model(self) -> Callable[..., Any]:
        """The model with the fitted values bound in, for any Pyro tool."""
        if (approximation := self._estimate.outcome.approximation) is not None:
            return approximation.model
        return Bound(self._estimate.program.call.model, self._estimate.params)

    @cached_property
    def guide(self) -> Callable[..., Any]:
        """The guide with the fitted values bound in: the true posterior after EM, and the encoder after SVI."""
        approximation = self._estimate.outcome.approximation
        return ExactGuide(self.model, self._estimate.plan_for_guide) if approximation is None else approximation.guide

    def save(self, path: storage.FileName) -> None:
        """Write the fit and its training data to one file, atomically, as tensors and plain data. See `load`."""
        storage.save(self._estimate, path)

    @property
    def _printed_likelihood(self) -> float | None:
        return self.log_likelihood

    def __repr__(self) -> str:
        return printing.as_text(self._estimate, self._printed_likelihood, self.num_params)

    def _repr_html_(self) -> str:
        return printing.as_html(self._estimate, self._printed_likelihood, self.num_params)


def load(
    path: storage.FileName,
    model: Callable[..., Any],
    *args: Any,
    model_kwargs: Keywords = None,
    guide: Callable[..., Any] | None = None,
) -> Fit:
    """Read a fit that `Fit.save` wrote. The file holds no code, so give the model again, and any guide of your own.

    `args` and `model_kwargs` are needed only for arguments that are not plain data, such as a module.

    Raises:
        ValueError: The file is damaged, or holds a fit of another model.
    """
    return Fit(storage.load(path, model, args, model_kwargs, guide))
