"""Run a model once, and collect its parameters and sites."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints, transform_to

from ..data import convert
from ..errors import DataError
from .casting import Casting, is_gap
from .grids import dimensions, nodes, on_grid, regrouped
from .schema import Columns
from .scope import open_chains, plates_indexed_by, uncollected, unhandled, unscoped_loops, whole_statements
from .sites import MOST_STATES, OnGrid, Parameter, Plate, Role, Site, support_of
from .statements import append_dims, describe, for_batch, peel
from .tape import Tape
from .values import some_value, typical_value

GAPS = " (gaps)"  # after a site's name: the input that stands for its partly missing value


@dataclass(frozen=True)
class Call:
    """A model and its arguments."""

    model: Callable[..., Any]
    args: tuple = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    subsamples: Mapping[str, Tensor] = field(default_factory=dict)  # by plate; any other plate is taken whole

    def converted(self) -> "Call":
        """With arrays as tensors, and the caller's tensors as they are."""
        args = tuple(convert(item, copy=False) for item in self.args)
        return replace(self, args=args, kwargs={name: convert(item, copy=False) for name, item in self.kwargs.items()})


@dataclass(frozen=True)
class Reading:
    """What a run is told beforehand, by the user or by an earlier run."""

    parameters: Mapping[str, Parameter] = field(default_factory=dict)  # known already, so the store is not asked
    values: Mapping[str, Tensor] = field(default_factory=dict)  # to use in place of the parameters' own
    fixed: frozenset[str] = frozenset()
    modes: frozenset[str] = frozenset()  # latent sites to read as parameters
    labels: frozenset[str] = frozenset()  # partly observed discrete sites whose value the model goes on to use
    padded: frozenset[str] = frozenset()  # observed sites with values under their mask that cannot be scored
    schema: Mapping[str, Columns] = field(default_factory=dict)  # of the pandas arguments
    grids: Mapping[str, int] = field(default_factory=dict)  # continuous latents to put on a grid, with its level
    exponents: frozenset[str] = frozenset()  # inputs of an exponential, which would overflow at a grid's far nodes
    whole: frozenset[str] = frozenset()  # continuous latents whose places the model mixes, as `z.cumsum(0)` does
    gappy: frozenset[str] | None = None  # observed sites with NaN; None to look


class Run(Messenger):
    """One run of a model. Under a `Tape` it is recorded; under plain `Casting` its latents take the given values."""

    def __init__(self, call: Call, reading: Reading, mode: Casting, latents: Mapping[str, Tensor] | None = None):
        super().__init__()
        self.reading, self.mode, self.latents = reading, mode, latents or {}
        self.parameters: dict[str, Parameter] = {}
        self.sites: list[Site] = []
        self.deterministic: dict[str, Tensor] = {}
        self.subsample_sizes: dict[str, tuple[int, int]] = {}  # plate name to its size and the size of its subsample
        self._handed: dict[str, Tensor] = {}

        empty: list[str] = []

        def indices(name: str, size: int, subsample_size: int | None) -> Tensor:
            if size == 0:
                empty.append(name)
            if subsample_size is not None and subsample_size < size:
                self.subsample_sizes[name] = size, subsample_size
            return call.subsamples[name] if name in call.subsamples else _all_indices(size)

        try:
            with (
                uncollected(),
                unhandled(),
                pyro.validation_enabled(False),
                plates_indexed_by(indices),
                whole_statements(),
                open_chains(),
                unscoped_loops(),
                self,
                mode,
            ):
                call.model(*call.args, **call.kwargs)
        except ValueError as error:
            if site := re.match(r"Shape mismatch inside plate.* at site (.*) dim", str(error)):
                raise DataError(site[1], f"{error}. Check the data's shape, and `.to_event()` on vectors.") from None
            if str(error).startswith("Expected mask to be a BoolTensor"):
                raise ValueError(
                    f"the model's mask {self._place} holds numbers, as a boolean column does beside other columns "
                    "or with missing values. Write `mask=column == 1`."
                ) from error
            if not empty or isinstance(error, DataError):
                raise
        except IndexError as error:
            if not empty:
                advice = (
                    "A boolean column selects rows; to pick one of two entries with it, write `column.long()`."
                    if "mask" in str(error)
                    else "Check the shapes of the data and parameters; if a column of codes starts at 1, subtract 1."
                )
                raise ValueError(f"the model indexes out of range {self._place}: {error}. {advice}") from error
        except (AttributeError, RuntimeError, TypeError) as error:
            # `tensor.values` exists, but is a method.
            if isinstance(getattr(error, "obj", None), Tensor | dict) or "builtin_function_or_method" in str(error):
                error.add_note(
                    "A Series or DataFrame reaches the model as a tensor, with no `.values` or named columns. "
                    'For columns by name, pass `dict(frame)` and write `data["name"]`.'
                )
            if not empty or not isinstance(error, RuntimeError):
                raise
        if empty:
            raise ValueError(
                f"plate {empty[0]!r} has no rows, so its sites have nothing to fit. Pass at least one row."
            )

    @property
    def _place(self) -> str:
        return f"after site {self.sites[-1].name!r}" if self.sites else "before its first site"

    def _input(self, name: str, value: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        if isinstance(self.mode, Tape) and name not in self.reading.fixed:
            return self.mode.watch(name, value, shape)
        return value.expand(value.shape if shape is None else shape)

    def _adopt(self, parameter: Parameter) -> Tensor:
        """Note a parameter, and return the value that the model is to use."""
        name, value = parameter.name, self.reading.values.get(parameter.name, parameter.value)
        if value.shape != parameter.value.shape:
            raise ValueError(f"{name!r} has shape {tuple(parameter.value.shape)}, but was given {tuple(value.shape)}")
        self.parameters[name] = replace(parameter, value=value)
        self._handed[name] = self._input(name, value)
        return self._handed[name]

    def _pyro_param(self, msg: dict) -> None:
        name, init = msg["name"], msg["args"][1] if len(msg["args"]) > 1 else None
        with torch._C.DisableTorchFunction():
            if name not in self.parameters:
                self._adopt(self.reading.parameters.get(name) or self._declared(msg, init))
            leaf, value = self.parameters[name].leaf, self._handed[name]
            if isinstance(init, torch.nn.Parameter):  # the module goes on to use its own tensor
                self.mode.substitutes[id(init)], value = value, init
            else:
                value.unconstrained = lambda: leaf  # type: ignore[attr-defined]  # plates ask for it
        msg["value"], msg["done"] = value, True

    def _declared(self, msg: dict, init: Any) -> Parameter:
        name, store = msg["name"], pyro.get_param_store()
        if isinstance(init, torch.nn.Parameter):
            msg["fn"](*msg["args"], **msg["kwargs"])
            return Parameter(name, init.detach().to(self.mode.dtype, copy=True), constraints.real, init)

        def initial() -> Tensor:
            # A copy, because the store would train the caller's tensor, which may be a slice of the data.
            with Casting(self.mode.dtype):
                value = torch.as_tensor(
                    self.reading.values.get(name) if init is None else init() if callable(init) else init
                )
            keep = value.is_floating_point() and torch.get_default_dtype() != self.mode.dtype
            return value.detach().to(value.dtype if keep else torch.get_default_dtype(), copy=True)

        declares = init is not None or name in self.reading.values
        try:
            value = msg["fn"](*((name, initial) if declares else (name,)), **msg["kwargs"])
        except KeyError:
            if declares:
                raise
            raise ValueError(
                f"parameter {name!r} has no initial value: give it one in the model or in `init=`"
            ) from None
        constraint = store._constraints.get(name, msg["kwargs"]["constraint"])
        leaf = value.unconstrained()
        value = transform_to(constraint)(leaf.detach().to(self.mode.dtype, copy=True))
        return Parameter(name, value, constraint, leaf)

    def _pyro_sample(self, msg: dict) -> None:
        if msg["infer"].get("_deterministic"):
            self.deterministic[msg["name"]] = msg["value"]
            return
        if not hasattr(msg["fn"], "batch_shape"):
            raise TypeError(f"site {msg['name']!r} is drawn from {msg['fn']!r}, which is not a torch distribution")
        value = msg["value"]
        if value is not None and not isinstance(value, Tensor):
            value = torch.as_tensor(convert(value))
        site = describe(msg, value)
        self.sites.append(site)
        msg["value"] = self._draw(site) if value is None else self._observe(site, msg["infer"].get("obs_mask"))
        msg["done"] = True

    def _draw_on_grid(self, site: Site, level: int) -> Tensor:
        """Make the site a choice among nodes, and give the model the chosen one's value."""
        site.event_rank, site.plates = (own := regrouped(site)).event_rank, own.plates
        values, logits, volumes = on_grid(site, level, held=site.name in self.reading.exponents)
        noise = nodes(level, dimensions(site))[0]
        batch, event = len(site.shape) - site.event_rank, values.dim() - volumes.dim()
        site.distribution = pyro.distributions.Categorical(logits=logits.movedim(0, -1))
        site.shape, site.scale, site.mask = site.shape[:batch], for_batch(site.scale, site.event_rank), None
        site.event_rank = 0
        index = self._draw(site)
        value, volume = (
            table.movedim(0, batch).take_along_dim(append_dims(index, 1 + own), batch).squeeze(batch)
            for table, own in ((values, event), (volumes, 0))
        )
        site.grid = OnGrid(value, volume, noise)
        return value

    def _draw(self, site: Site) -> Tensor:
        if site.name in self.reading.grids and not support_of(site.distribution).is_discrete:
            return self._draw_on_grid(site, self.reading.grids[site.name])
        shape = site.shape + tuple(site.distribution.event_shape)
        support = support_of(site.distribution)
        site.role = Role.SUMMED if support.is_discrete else Role.INTEGRATED
        with torch._C.DisableTorchFunction():
            if site.name in self.reading.modes:
                site.role = Role.MODE
                known = self.reading.parameters.get(site.name)
                site.value = self._adopt(
                    known or Parameter(site.name, typical_value(site, shape, self.mode.dtype), support)
                )
            elif site.name in self.latents:
                site.value = self.latents[site.name].expand(shape)
            elif site.role is Role.SUMMED and site.num_states <= MOST_STATES:
                site.value = self._input(site.name, site.spread(site.states)[0], shape)
            else:
                site.whole = site.name in self.reading.whole
                batch = 0 if site.whole else len(site.shape) - site.event_rank
                one = some_value(site.distribution, self.mode.dtype).expand(shape)[(slice(1),) * batch]
                site.value = self._input(site.name, one.contiguous(), shape)
        return site.value

    def _observe(self, site: Site, obs_mask: Tensor | None) -> Tensor:
        given, value = site.value, site.value
        if isinstance(site.distribution, torch.distributions.MixtureSameFamily):
            self._split_mixture(site)
        base = site.distribution
        event_dim = len(base.event_shape)
        gappy = self.reading.gappy
        with torch._C.DisableTorchFunction():
            if site.name in gappy if gappy is not None else value.numel() and is_gap(value.min()):
                site.present = ~is_gap(value)
            if obs_mask is not None:
                site.split = True
                obs_mask = obs_mask.bool()[(..., *[None] * (site.event_rank + event_dim))]
                site.present = obs_mask if site.present is None else obs_mask & site.present
            if site.name in self.reading.padded:
                kept = append_dims(site.mask, event_dim)
                site.present = kept if site.present is None else kept & site.present
            if site.present is not None:
                step = base.observation_dist if type(base) is pyro.distributions.DiscreteHMM else base
                step = peel(step, None, 0)[0]
                inside, own = some_value(step, self.mode.dtype), len(step.event_shape)
                filler = inside[(0,) * (inside.dim() - own)]
        if site.present is not None:
            value = torch.where(site.present, value, filler.to(value.dtype))
        site.value = value
        if site.name in self.reading.labels:
            site.label, site.present = value, ~is_gap(value) if site.present is None else site.present
            return self._draw(site)
        if not value.is_floating_point() and not isinstance(base, torch.distributions.Categorical):
            site.value = value.to(self.mode.dtype)
        if site.present is None:
            return given
        with torch._C.DisableTorchFunction():  # watched, to learn whether the model uses the gaps
            return self._input(site.name + GAPS, value)

    def _split_mixture(self, site: Site) -> None:
        """Put a site for the hidden class before the observation, whose distribution becomes the components'."""
        mixture = site.distribution
        batch = len(site.shape) - site.event_rank
        inner = tuple(Plate(dim, size) for dim, size in enumerate(site.shape[batch:]) if size > 1)
        site.plates += inner
        hidden = replace(site, distribution=mixture.mixture_distribution, mask=None, hidden=True)
        self.sites.insert(-1, hidden)
        site.component = self._draw(hidden)
        site.distribution, site.mask, rank = peel(mixture.component_distribution, site.mask, 0)
        site.shape += tuple(mixture.event_shape[:rank])
        site.scale = append_dims(site.scale, rank)
        site.event_rank += rank
        site.component_rank = rank


@functools.lru_cache(maxsize=4)
def _cached_indices(size: int) -> Tensor:
    with torch._C.DisableTorchFunction():
        return torch.arange(size)


def _all_indices(size: int) -> Tensor:
    if _cached_indices(size)._version:  # a model wrote into its plate's indices
        _cached_indices.cache_clear()
    return _cached_indices(size)
