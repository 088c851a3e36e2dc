"""Which models the automatic guide does not take row by row, and what it does with them instead."""

from contextlib import suppress

from pyro.distributions.hmm import HiddenMarkovModel

from ...errors import IntractableError
from ...method import Options
from ...planning import make_plan
from ...program import Program, rolled
from ...program.modules import module_mode
from ...program.templates import Irregular
from ..elbo.layout import Layout
from .continuous import ChainPair
from .summed import SummedPair
from .whole import WholePair


def whole_pair(layout: Layout, options: Options, by_turns: bool) -> WholePair | None:
    """The pair for a chain, or for classes that a data column picks; None for a model of plain rows."""
    program = layout.program
    if options.guide is not None or options.loss is not None or not layout.data:
        return None
    hidden = any(isinstance(site.distribution, HiddenMarkovModel) for site in layout.data)
    if len(program.latents) == len(program.summed):
        if hidden or (program.summed and (layout.has_shared_latents or rolled(program) is not program)):
            with suppress(IntractableError):
                pair = SummedPair(make_plan(program, options.weights))
                pair.require_finite_start()
                return pair
    elif not (program.summed or hidden or by_turns or program.tape.random) and has_chain(program):
        with suppress(Irregular), module_mode(False, program.call.model):
            return ChainPair(program)
    return None


def has_chain(program: Program) -> bool:
    """Whether some of the model's sites are the steps of a series."""
    return any(unit.timeline for unit in rolled(program).units)
