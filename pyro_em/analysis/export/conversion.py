"""The groups of an ArviZ object, one by one."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import IntractableError
from ...program import isolated
from ...program.series import hides_states
from ..feedback import Feedback
from ..latents import latent_draws, latent_sites
from ..observations import arguments, covariates, data_sites, entries, observed
from ..stacking import stack_tracks
from ..tracks import tracks_of
from ..uncertainty.errors import Uncertainty, network_weights
from ..uncertainty.surface import over_draws
from ..weighting import are_frequencies, is_lone_series, repeated_rows, row_view, row_weights, step_terms, written_out
from .derived import deterministic_draws, deterministic_names, log_likelihood
from .naming import SAMPLE_DIMS, SOURCE, Naming, plain_labels
from .request import Request, parameter_draws

ONE_STEP_AHEAD = "one-step-ahead: the log-likelihood of each step given the steps before it"
_STATE = "_state"  # after the name of an HMM's site
Variables = dict[str, tuple[list[str], Any]]  # a tensor, or an array that has its dimension of chains already


def to_arviz(uncertainty: Uncertainty, request: Request, seed: int | None) -> tuple[Any, list[str]]:
    """An `InferenceData` under ArviZ 0.x and a `DataTree` under 1.x, and the warnings that go with it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)  # news of a later release
        import arviz as az

    with isolated(seed):
        conversion = _Conversion(uncertainty, request)
        with torch.no_grad():
            tree = conversion.tree()
    if hasattr(az, "from_datatree"):
        attrs, tree = tree.attrs, az.from_datatree(tree)
        tree.attrs = attrs
    return tree, conversion.warnings


class _Conversion:
    """One method for each group. `program` is the fit's, with rows written out as often as their frequencies say."""

    def __init__(self, uncertainty: Uncertainty, request: Request) -> None:
        self.estimate = estimate = uncertainty.estimate
        self.request, self.count, self.weights = request, int(request.draws), estimate.options.weights
        self.left_out: dict[str, int] = {}
        view = row_view(estimate)
        self.rows = self.distinct = view.rows
        if self.weights is not None and are_frequencies(self.weights):
            self.rows = int(self.weights.sum())
        self.source = repeated_rows(estimate) if self.rows * self.count <= request.max_entries else None
        longer = written_out(view, self.source) if self.source is not None and view is estimate.program else None
        self.view = longer or view
        self.program, self.expanded = longer or estimate.program, longer is not None
        self.tracks = tracks_of(self.program, None if self.expanded else estimate.plan)
        self.feedback = Feedback(self.program, self.tracks)
        self.naming = self._naming()
        self.source_labels = self._source_labels()
        self.draws = parameter_draws(uncertainty, request)
        self.warnings = list(self.draws.warnings)
        held = {name: value.expand(self.count, *value.shape) for name, value in estimate.params.items()}
        self.params = held | self.draws.params

    def _naming(self) -> Naming:
        program = self.program
        names = {*program.parameters, *program.deterministic, *(site.name for site in program.sites), "weights"}
        names |= {"observations", *(track.name for track in self.tracks)}
        names |= {name + _STATE for name in self._hidden}
        names |= covariates(program).keys() | (arguments(program).keys() & self.request.dims.keys())
        labels = self.estimate.labels
        if self.expanded:  # the rows' labels would repeat, so they go into `source_row`
            rows = self.distinct
            labels = {name: tuple(() if len(axis) == rows else axis for axis in axes) for name, axes in labels.items()}
        return Naming(self.view, names, labels, self.request.coords, self.request.dims, self.feedback)

    @property
    def _hidden(self) -> list[str]:
        """The tracks of Pyro's HMMs, whose states need a name of their own here."""
        return [track.name for track in self.tracks if track.site and hides_states(track.site)]

    def _variables(self, values: Mapping[str, Any], lead: int, suffix: str = "") -> Variables:
        """Values by site or by track, with their dimensions. `suffix` follows the names of Pyro's HMMs."""
        sites, tracks = {site.name: site for site in self.program.sites}, {own.name: own for own in self.tracks}
        found = {}
        for name, value in values.items():
            shape, stored = value.shape[lead:], name + suffix * (name in self._hidden)
            if name in tracks:
                found[stored] = self.naming.of_track(tracks[name], stored, shape), value
            else:
                found[name] = (
                    self.naming.of_site(sites[name]) if name in sites else self.naming.of_array(name, shape),
                    value,
                )
        return found

    def _fits(self, what: str, size: int) -> bool:
        if (total := size * self.count) > self.request.max_entries:
            self.left_out[what] = total
        return what not in self.left_out

    def _source_labels(self) -> np.ndarray | None:
        """A label for each row, where labels repeat and so cannot index the rows."""
        naming, rows = self.naming, self.distinct
        labels = next((axes[0] for axes in self.estimate.labels.values() if len(axes[0]) == rows), None)
        if not self.expanded or self.source is None:
            return None if labels is None or naming.row in naming.labels | naming.chosen else plain_labels(labels)
        if len(naming.chosen.get(naming.row, ())) == rows:
            labels = naming.chosen.pop(naming.row)
        return plain_labels(range(rows) if labels is None else labels)[self.source.numpy()]

    def posterior(self) -> Variables:
        estimate, naming, params = self.estimate, self.naming, self.draws.params
        found = {name: (naming.of_parameter(name, value.shape[1:]), value) for name, value in params.items()}
        sites, latents = latent_sites(self.program), {}
        sites += [site for site in self.feedback.sites if hides_states(site) and self._hidden]
        wanted = estimate.inference != "em" or not params if self.request.latents is None else self.request.latents
        if wanted and sites and self._fits("the latents", entries(sites)):
            latents = latent_draws(estimate, self.program, params, self.count)
            drawn = {site.name: latents[site.name] for site in sites if site.name in latents}
            found |= self._variables(stack_tracks(self.tracks, drawn, 1, math.nan), 1, _STATE)
        shapes = {name: torch.as_tensor(value).shape for name, value in self.program.deterministic.items()}
        names = deterministic_names(estimate.program, bool(latents), bool(params))
        names = [name for name in names if self._fits(f"the site {name!r}", math.prod(shapes[name]))]
        if names:
            drawn = deterministic_draws(estimate, self.program, names, self.params, latents)
            found |= self._variables(stack_tracks(self.tracks, drawn, 1, math.nan), 1)
        return found

    @cached_property
    def _observed(self) -> dict[str, Tensor]:
        return stack_tracks(self.tracks, {site.name: observed(site) for site in self.feedback.sites}, 0, math.nan)

    @property
    def _by_step(self) -> bool:
        return self.rows == self.distinct and is_lone_series(self.estimate.plan)

    def _steps_with_data(self, dataset: Any) -> Any:
        """A step with nothing observed has no term, and would be a constant to `az.loo`."""
        (variable,) = dataset.data_vars.values()
        used = np.abs(variable.values).max((0, 1)) > 1e-10
        return dataset.isel({variable.dims[-1]: used}).assign_attrs(pointwise=ONE_STEP_AHEAD)

    def log_likelihood(self) -> Variables:
        if not self.draws.params or self.estimate.plan is None or not self._fits("log_likelihood", self.rows):
            return {}
        name = next(iter(self._observed)) if len(self._observed) == 1 else "observations"
        if self._by_step:
            track, plan = self.tracks[0], self.estimate.plan
            own = [each.name for each in self.tracks if each.name in self._observed]
            name = own[0] if len(own) == 1 else name
            if not self._fits("log_likelihood", track.length):
                return {}
            terms = over_draws(plan, partial(step_terms, plan), self.draws.params)
            return {name: ([self.naming.time(track)], terms[:, track.start :] * row_weights(self.estimate).mean())}
        dims = [self.naming.row] if self.rows == self.view.rows else self.naming.of_array("repeated", [self.rows])
        return {name: (dims, log_likelihood(self.estimate.plan, self.draws.params, self.weights))}

    def posterior_predictive(self) -> Variables:
        from .predictive import Predictive

        sites = data_sites(self.program)
        size = entries(sites) * max(self.rows // self.view.rows, 1)
        if not sites or not self._fits("posterior_predictive", size):
            return {}
        # The posterior shares the draws' memory, and the user may rescale it before these are simulated.
        params = self.params | {name: value.clone() for name, value in self.draws.params.items()}
        try:
            drawn = Predictive(self.estimate, self.feedback, params, self.count).arrays()
        except IntractableError as error:
            self.warnings.append(f"posterior_predictive is left out: {error}")
            return {}
        return self._variables(drawn, 2)

    def observed_data(self) -> Variables:
        return self._variables(self._observed, 0)

    def constant_data(self) -> Variables:
        naming, program = self.naming, self.program
        found = {name: (naming.of_argument(name, value), value) for name, value in covariates(program).items()}
        found = {name: own for name, own in found.items() if not self.feedback.is_observed(name)}
        if self.weights is not None and not self.expanded:
            found.setdefault("weights", ([naming.row], self.weights))
        return found

    def point_estimate(self) -> Variables:
        hidden = network_weights(self.program) if self.estimate.inference != "em" else set()
        params = {name: value for name, value in self.estimate.params.items() if name not in hidden}
        return {name: (self.naming.of_parameter(name, value.shape), value) for name, value in params.items()}

    def _dataset(self, variables: Variables, drawn: bool, attrs: Mapping[str, Any]) -> Any:
        import xarray as xr

        coords: dict[str, Any] = self.naming.coords({dim: None for dims, _ in variables.values() for dim in dims})
        if self.source_labels is not None and self.naming.row in coords:
            coords[SOURCE] = self.naming.row, self.source_labels
        if drawn:
            coords |= {"chain": [0], "draw": np.arange(self.count)}
        lead = list(SAMPLE_DIMS) * drawn
        data = {
            self.naming.variables.get(name, name): (lead + dims, _array(value, drawn))
            for name, (dims, value) in variables.items()
        }
        return xr.Dataset(data, coords, attrs)

    def tree(self) -> Any:
        """All the groups that have anything in them."""
        import xarray as xr

        estimate = self.estimate
        attrs = {
            "inference_library": "pyro_em",
            "inference": estimate.inference,
            "status": estimate.outcome.status,
            **self.draws.attrs,
        }
        with suppress(metadata.PackageNotFoundError):  # run from a checkout
            attrs["inference_library_version"] = metadata.version("pyro_em")
        drawn: dict[str, Variables] = {
            "posterior": self.posterior(),
            "log_likelihood": self.log_likelihood(),
            "posterior_predictive": self.posterior_predictive(),
            "sample_stats": {name: ([], value) for name, value in self.draws.stats.items()},
        }
        has_data = estimate.extent is None  # and not just a sample of it
        fixed = {"observed_data": self.observed_data(), "constant_data": self.constant_data()} if has_data else {}
        fixed["point_estimate"] = self.point_estimate()
        if self.left_out and has_data:
            attrs["left_out"] = ", ".join(self.left_out)
            self.warnings.append(
                f"left out to save memory: {attrs['left_out']}. The largest would hold {max(self.left_out.values()):,} "
                f"numbers; ask for fewer `draws`, or pass max_entries={max(self.left_out.values())}."
            )
        datasets = {name: self._dataset(some, name in drawn, attrs) for name, some in (drawn | fixed).items() if some}
        if self._by_step and "log_likelihood" in datasets:
            datasets["log_likelihood"] = self._steps_with_data(datasets["log_likelihood"])
        history = {name: ("step", np.array(column, float)) for name, column in estimate.outcome.history().items()}
        datasets["history"] = xr.Dataset(history, {"step": np.arange(len(history["objective"][1]))}, attrs)
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **datasets})


def _array(value: Any, drawn: bool) -> Any:
    """The draws are ours to give away, but the data and the estimates are the fit's own, and so are copied."""
    if not isinstance(value, Tensor):
        return value
    return value.contiguous().numpy()[None] if drawn else value.numpy().copy()
