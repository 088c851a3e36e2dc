"""Follow a model's arguments to its observations and distributions."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .graph import Node, Replay, Value, ancestors, inputs_of
from .holdings import holdings
from .program import Program
from .run import Call, Run
from .sites import Role, Site
from .tape import Tape

ARGUMENT = "argument "  # before its name, as an input of a `Watched` run
OUTSIDE = "a variable outside the arguments"


class Watched(Run):
    """A recorded run whose inputs are the model's own arguments, which `call_with` hands to a function by name."""

    def __init__(self, program: Program, call_with: Callable[[Callable[[str, Any], Any]], Call]) -> None:
        self.tape = tape = Tape()
        self.given: dict[str, Value] = {}  # what each `obs=` was
        self._clocks: dict[Site, int] = {}  # when each observation was made
        own: set[int] = set()

        def watch(name: str, item: Any) -> Any:
            own.add(id(item))
            return tape.watch(ARGUMENT + name, item) if isinstance(item, Tensor) else item

        call = call_with(watch)
        for site in (site for site in program.sites if site.role is Role.OBSERVED):
            base = site.value if site.value._base is None else site.value._base
            if id(base) not in own and id(base) not in tape.substitutes:
                tape.substitutes[id(base)] = tape.watch(ARGUMENT + OUTSIDE, base)
        with torch.no_grad():
            super().__init__(call, replace(program.reading, fixed=frozenset(program.parameters)), tape)

    def _observe(self, site: Site, obs_mask: Tensor | None) -> Tensor:
        self.given[site.name] = self.tape.value(site.value)
        self._clocks[site] = Node(site.name, ()).time
        return super()._observe(site, obs_mask)

    def reads(self, site: Site, part: str | tuple[str, ...] = "") -> set[str]:
        """The arguments that a site's distribution, or a part of it, depends on other than through a mask."""
        held = holdings(site.distribution)
        paths = [path for path in held if path.startswith(part) and not path.endswith("_mask")]
        return _arguments_among(inputs_of(*(self.tape.value(held[path]) for path in paths)))

    def reads_late(self, names: Collection[str]) -> bool:
        """Whether each site computes with these arguments only after the observation before it has been made."""
        inputs, since = {ARGUMENT + name for name in names}, -1
        for site in self.sites:
            for node in ancestors(map(self.tape.value, holdings(site.distribution).values())):
                if node.time < since and node.op is not None and node.inputs & inputs and not _is_view(node):
                    return False
            since = self._clocks.get(site, since)
        return all(self.tape.escaped.get(name, "bool") in ("bool", "item", "float", "int") for name in inputs)

    def replay(self, sites: Iterable[str], arguments: Mapping[str, Tensor]) -> list[Tensor]:
        """What these sites would observe under other arguments."""
        return Replay([self.given[site] for site in sites])({ARGUMENT + key: own for key, own in arguments.items()})

    def observes(self, site: str) -> set[str]:
        """The arguments that a site's data comes from."""
        return _arguments_among(inputs_of(self.given[site]))

    @cached_property
    def held(self) -> set[str]:
        """The arguments that any distribution but a prior depends on."""
        return {name for site in self.sites if site.role is not Role.MODE for name in self.reads(site)}

    @cached_property
    def read(self) -> set[str]:
        """Those, and the arguments that the model takes into Python."""
        return self.held | _arguments_among(self.tape.escaped)


def _is_view(node: Node) -> bool:
    return node.name in ("getitem", "unbind", "output", "T", "t", "transpose") and len(node.operands()) == 1


def _arguments_among(inputs: Iterable[str]) -> set[str]:
    """The names of the arguments among the inputs of a `Watched` run."""
    return {name.removeprefix(ARGUMENT) for name in inputs if name.startswith(ARGUMENT)}
