"""The automatic guide: a network from each row's data to a distribution for each of its latents."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import pyro
import torch
from pyro.params import param_with_module_name
from torch import Tensor, nn

from ...data import convert
from ...posteriors.listed import state_of
from ...program import Call, Program, Reading, Role, record
from ...program.drawing import enumerating
from ...program.modules import module_mode
from ..elbo.grid import Grid
from ..elbo.layout import UNOBSERVED, Layout
from .features import WIDE, Coding, Source
from .heads import Head, context_of, heads_of
from .inputs import Inputs, Slot, slots_of
from .statements import drawing_gaps, point_masses, subsampled_plates, within

MODULE = "amortized"
Emit = Callable[[Head, Slot, Any], Tensor]


def weight_name(name: str) -> str:
    """What a fit calls one of the guide's weights."""
    return param_with_module_name(MODULE, name)


class AmortizedGuide(nn.Module):
    """A guide for `model`, built from the model and the data at its first call.

    An encoder maps each row's observations and covariates to a distribution for each of its latents: categorical for a
    discrete one, with no mass on impossible states, and Gaussian, mapped onto the support, for a continuous one. Later
    latents are conditioned on the discrete ones. A parameter with a prior is a point, as under EM.

    Args:
        model: A Pyro model.
        hidden: The widths of the encoder's hidden layers. By default they follow the size of a row.
        encoder: A module to use in place of those layers. It takes a (rows, features) tensor, whose first columns are
            the centred observations in their own order, and gives a (rows, any) tensor.
    """

    def __init__(
        self, model: Callable[..., Any], hidden: int | Sequence[int] | None = None, encoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        widths = [hidden] if isinstance(hidden, int) else hidden
        if widths is not None and (encoder is not None or not all(isinstance(w, int) and w > 0 for w in widths)):
            raise ValueError(f"hidden={hidden!r}: give positive whole numbers, or else an `encoder`, but not both")
        self._model = (model,)  # in a tuple, so that a model that is a module does not become part of this one
        self.hidden, self.encoder, self.custom = widths, encoder, encoder is not None
        self.heads: list[Head] = []
        self.coding: Coding | None = None
        self.table: nn.Parameter | None = None
        self.built = self.direct = False  # the second: whether the features reach the output however many they are
        self.dropout = nn.Dropout(0.0)  # of the features; `fit` turns it on where the encoder could learn rows by heart
        self._reading: Reading | None = None
        self._roles: dict[str, str] = {}
        self._last: tuple[list, Program, Inputs] | None = None

    def build(self, layout: Layout, amortize: bool = True) -> None:
        """Make the weights for this program. Unless `amortize`, each row gets numbers of its own instead."""
        heads = heads_of(Grid(layout, (site.name for site in layout.latents)))
        local, self.direct = any(head.row_axis is not None for head in heads), not layout.network_weights
        self._assemble(heads, Coding.of(layout) if amortize and local else None, layout.rows)

    def _assemble(self, heads: list[Head], coding: Coding | None, rows: int) -> None:
        self.heads, self.coding, self.built = heads, coding, True
        size = sum(head.size for head in heads if head.row_axis is not None)
        # A little noise, so that a model that starts symmetric does not stay so.
        self.shared = nn.Parameter(0.01 * torch.randn(sum(head.size for head in heads) - size))
        if coding is None:
            self.table = nn.Parameter(0.01 * torch.randn(rows if size else 0, size))
            return
        width = max(coding.width, 1)
        if self.encoder is None:
            self.hidden = self.hidden if self.hidden is not None else [64, 64] if width <= WIDE else [512]
            sizes = zip([width, *self.hidden], self.hidden, strict=False)
            self.encoder = nn.Sequential(*(layer for pair in sizes for layer in (nn.Linear(*pair), nn.SiLU())))
        like = next(self.encoder.parameters(), self.shared)
        with torch.no_grad(), module_mode(False, self.encoder):
            last = self.encoder(torch.zeros(2, width, dtype=like.dtype)).flatten(1).shape[1]
        self.output = nn.Linear(last, size)
        # The exact posterior of many a model is linear in the features.
        self.shortcut = (
            nn.Linear(width, size, bias=False) if not self.custom and (self.direct or width <= WIDE) else None
        )
        with torch.no_grad():
            for weight in (*self.output.parameters(), *(self.shortcut.parameters() if self.shortcut else ())):
                weight.mul_(0.1)

    def read(self, layout: Layout, dtype: torch.dtype = torch.float64) -> Inputs:
        """The guide's inputs on one data set."""
        slots = slots_of(layout, self.heads)
        local = [(head, slots[head.name].site) for head in self.heads if head.row_axis is not None]
        rows = next((site.shape[head.row_axis or 0] for head, site in local), 0)
        if self.coding is None:
            return Inputs(torch.arange(rows), slots)
        return Inputs(
            self.coding(layout, rows, dtype) if self.coding.width else torch.zeros(rows, 1, dtype=dtype), slots
        )

    def propose(self, inputs: Inputs, emit: Emit | None = None) -> dict[str, Tensor]:
        """Draw the latents, each through `emit`; by default with a bare `pyro.sample`."""
        pyro.module(MODULE, self)
        local = [head for head in self.heads if head.row_axis is not None]
        shared = [head for head in self.heads if head.row_axis is None]
        numbers = _split(self.encode(inputs.features), local) if local else {}
        numbers |= _split(self.shared, shared) if shared else {}
        states: dict[str, tuple[Tensor, int]] = {}
        values = {}
        for head in self.heads:
            slot = inputs.slots[head.name]
            if slot.site.role is not Role.OBSERVED:
                q = head.distribution(numbers[head.name], context_of(head, states), slot.allowed, slot.support)
                values[head.name] = pyro.sample(head.name, q) if emit is None else emit(head, slot, q)
            if head.listed and head.states is not None:
                number = state_of(head.states, values[head.name]) if slot.known is None else slot.known
                states[head.name] = number, len(head.states)
        return values

    def encode(self, features: Tensor) -> Tensor:
        """The numbers of each row's heads."""
        if self.table is not None:
            return features if features.is_floating_point() else self.table.index_select(0, features)
        assert self.encoder is not None
        numbers = self.output(self.encoder(self.dropout(features)).flatten(1))
        return numbers if self.shortcut is None else numbers + self.shortcut(features)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The Pyro guide. It returns the values that it drew."""
        program, inputs = self._prepared(args, kwargs)
        with drawing_gaps(program, lambda: self._model[0](*args, **kwargs)):
            return point_masses(program) | self.draw_subsample(program, inputs)

    def draw_subsample(self, program: Program, inputs: Inputs) -> dict[str, Tensor]:
        """Draw the indices of the plates that the model subsamples, and then the latents of those rows."""
        plates = subsampled_plates(program)
        rows = next((plates[name].indices for name in plates if name == self._row_plate(inputs)), None)
        return self.draw(inputs.take(rows, self.heads), plates)

    def draw(self, inputs: Inputs, plates: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Draw the latents in the model's plates, under its masks and scales, as Pyro's losses need them."""

        def emit(head: Head, slot: Slot, q: Any) -> Tensor:
            infer = {"enumerate": "parallel"} if head.listed and enumerating() else {}
            with within(slot.site, plates or {}), pyro.poutine.scale(scale=slot.scale), ExitStack() as stack:
                if slot.mask is not None:
                    stack.enter_context(pyro.poutine.mask(mask=slot.mask))
                return pyro.sample(head.name + UNOBSERVED * slot.site.split, q, infer=infer)

        return self.propose(inputs, emit)

    def _row_plate(self, inputs: Inputs) -> str | None:
        for head in (head for head in self.heads if head.row_axis is not None):
            site = inputs.slots[head.name].site
            return next((plate.name for plate in site.plates if site.axis(plate) == head.row_axis), None)
        return None

    def adopt(self, program: Program) -> None:
        """Read the model from now on as this program did, with its parameters and the roles of its sites."""
        self._reading, self._last = replace(program.reading, parameters=program.parameters, fixed=frozenset()), None
        self._roles = program.roles

    def _prepared(self, args: tuple, kwargs: Mapping[str, Any]) -> tuple[Program, Inputs]:
        """The model read on these arguments. A model that subsamples gets the same ones each time: read them once."""
        given = [*args, *kwargs.values()]
        key = [(item, item._version if isinstance(item, Tensor) else None) for item in given]
        if self._last is None or not _same(key, self._last[0]):
            call = Call(self._model[0], tuple(map(convert, args)), {name: convert(v) for name, v in kwargs.items()})
            with module_mode(False, call.model), torch.no_grad():
                with torch.random.fork_rng(devices=[], enabled=self.built):
                    program = record(call, self._reading, self._roles, strict=False)
                layout = Layout(program)
                if not self.built:
                    self.build(layout)
                if self._reading is None:
                    self.adopt(program)
                self._last = key, program, self.read(layout, self.shared.dtype)
        return self._last[1:]

    def state(self) -> dict[str, Any]:
        """What it takes to assemble the guide again, apart from its weights: tensors and plain data."""
        return {
            "hidden": None if self.hidden is None else list(self.hidden),
            "custom": self.custom,
            "direct": self.direct,
            "heads": [asdict(head) for head in self.heads],
            "coding": None if self.coding is None else asdict(self.coding),
            "rows": 0 if self.table is None else len(self.table),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Assemble the guide from `state()`."""
        coding = state["coding"]
        if coding is not None:
            coding = Coding(**{**coding, "sources": tuple(Source(**source) for source in coding["sources"])})
        self.hidden, self.direct = state["hidden"], state["direct"]
        self._assemble(heads_from(state["heads"]), coding, state["rows"])


def heads_from(saved: Sequence[Mapping[str, Any]]) -> list[Head]:
    """The heads in a guide's `state()`."""
    heads: list[Any] = [{key: tuple(v) if isinstance(v, list) else v for key, v in head.items()} for head in saved]
    return [Head(**head) for head in heads]


def _split(numbers: Tensor, heads: list[Head]) -> dict[str, Tensor]:
    parts = numbers.split([head.size for head in heads], -1) if len(heads) > 1 else [numbers]
    return {head.name: part for head, part in zip(heads, parts, strict=True)}


def _same(one: list, other: list) -> bool:
    """Whether two calls have the very same tensors, unwritten since, and equal plain values."""
    return len(one) == len(other) and all(
        (item is before and version == then) if isinstance(item, Tensor) else _equal(item, before)
        for (item, version), (before, then) in zip(one, other, strict=True)
    )


def _equal(item: Any, other: Any) -> bool:
    return isinstance(item, int | float | str | None) and type(item) is type(other) and item == other
