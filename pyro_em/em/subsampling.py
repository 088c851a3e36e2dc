"""`ExactEM` on a model whose plate subsamples: a minibatch for each step, and stepwise updates."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..errors import IntractableError
from ..planning import Plan, make_plan
from ..planning.pieces import Piece, Unmatched, anchors_of, plan_like, with_anchors
from ..planning.pooled import Pooled
from ..program import Call, Program, Role, Site
from ..program.casting import Casting
from ..program.loading import reread
from ..program.scope import unhandled
from ..ranks import Ranks
from .stepwise import Stepwise


class Subsample(NamedTuple):
    """The rows that a plate chose, out of `size`."""

    rows: Tensor
    size: int


def may_subsample(program: Program) -> bool:
    """A plate that is handed its indices shows only as a scale."""
    return bool(program.subsample_sizes) or any(torch.as_tensor(site.scale != 1).any() for site in program.sites)


def draw_subsamples(call: Call) -> dict[str, Subsample]:
    """What each subsampling plate chooses in a plain run of the model. It draws from torch's generator, as SVI does."""
    found: dict[str, Subsample] = {}
    traced = poutine.trace(call.model)
    with (
        suppress(Exception),  # a gap in a label stops a plain run, but only once its plate has chosen
        unhandled(),
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),
        Casting(),
    ):
        traced(*call.args, **call.kwargs)
    nodes = traced.trace.nodes
    for frame in (frame for node in nodes.values() for frame in node.get("cond_indep_stack", ())):
        rows = nodes[frame.name]["value"] if frame.name in nodes else None
        if rows is not None and len(rows) < nodes[frame.name]["fn"].size:
            found[frame.name] = Subsample(rows, nodes[frame.name]["fn"].size)
    return found


def tying_latent(program: Program, plates: Mapping[str, Subsample]) -> str | None:
    """A latent outside a subsampled plate that a site inside depends on. A subsample then misstates its posterior."""

    def inside(site: Site) -> set[str]:
        return plates.keys() & {*(plate.name for plate in site.plates), *(name for name, _ in site.loops)}

    latents = {site.name: site for site in program.sites if site.role in (Role.SUMMED, Role.INTEGRATED)}
    pairs = ((site, latents[name]) for site in program.sites for name in program.inputs(site) & latents.keys())
    return next((latent.name for site, latent in pairs if inside(site) - inside(latent)), None)


class Subsampled:
    """`reference` is the plan for all the data, or for the first minibatch if the model is handed one at a time."""

    def __init__(self, reference: Plan, plates: Mapping[str, Subsample], values: Mapping[str, Tensor]) -> None:
        self.reference, self.sizes = reference, {name: chosen.size for name, chosen in plates.items()}
        plate = reference.program.row_plate
        whole = plate is not None and self.sizes == {plate.name: plate.size}
        self._anchors = anchors_of(reference) if whole else None
        self._by_row = self._general = False
        self.stepwise = Stepwise(reference.encode(values))

    def serves(self, plates: Mapping[str, Subsample]) -> bool:
        return self.sizes == {name: chosen.size for name, chosen in plates.items()}

    def batch(self, call: Call, plates: Mapping[str, Subsample], values: Mapping[str, Tensor]) -> Pooled:
        """This step's minibatch. Pyro's scale makes it stand for all the rows."""
        subsamples, weights = {name: chosen.rows for name, chosen in plates.items()}, None
        seen = min(map(len, subsamples.values()))
        if self._anchors is not None:
            ((name, rows),) = subsamples.items()
            subsamples[name], weights = with_anchors(rows, torch.ones(seen), self._anchors)
            weights *= len(weights) / seen
        program = reread(self.reference.program, replace(call, subsamples=subsamples))
        if unknown := sorted(program.parameters.keys() ^ self.reference.program.parameters.keys()):
            raise IntractableError(
                f"the parameter {unknown[0]!r} exists in some minibatches only. Declare one for all, and index it."
            )
        piece = self._piece(program, weights, values)
        batch = Pooled(self.reference, [piece].__iter__, self._by_row, max(self.sizes.values()), Ranks(), seen)
        batch.factor = 1.0
        return batch

    def _piece(self, program: Program, weights: Tensor | None, values: Mapping[str, Tensor]) -> Piece:
        plan = plan_like(self.reference, program, weights, self._general)
        for self._by_row in (True,) if self._by_row else (False, True):  # noqa: B020
            with suppress(Unmatched):
                return Piece(self.reference, plan, self._by_row)
        # The minibatches have no cells in common, so nothing can be kept but curvature.
        self._general, self.reference = True, make_plan(program, weights, general=True)
        self.stepwise = Stepwise(self.reference.encode(values), self.stepwise.steps)
        return Piece(self.reference, self.reference, by_row=True)
