"""`explain`: what a fit would do with each site and parameter."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .errors import IntractableError
from .planning import make_plan, require_fittable
from .planning.report import describe
from .program import Reading, isolated
from .program.loading import load_program


def explain(
    model: Callable[..., Any],
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    fixed: Iterable[str] = (),
    roles: Mapping[str, str] | None = None,
) -> str:
    """Say which E-step and M-step each site and parameter gets under EM, and why any of them is slow.

    The arguments mean what they do for `fit`. A model that EM refuses is described too, with the reason.
    """
    with isolated(0):
        reading = Reading(fixed=frozenset([fixed] if isinstance(fixed, str) else fixed))
        program = load_program(model, args, model_kwargs or {}, reading, roles)
        try:
            plan = make_plan(program)
            require_fittable(program)
            return describe(program, plan)
        except IntractableError as refusal:
            return describe(program, None, str(refusal))
