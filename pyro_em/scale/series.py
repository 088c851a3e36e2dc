"""Refuse batches or shards that may be the pieces of one series."""

from ..errors import IntractableError
from ..planning import Plan
from ..planning.independence import agree
from .reference import Reference
from .table import last_observed


def require_plate_of_series(plan: Plan) -> None:
    """A model with no plate over series has one, and nothing says whether the batches continue it or start anew."""
    for unit in plan.view.units:
        if unit.timeline and unit.plate is None and len(unit.timeline.lengths) == 1:
            sites = [site for strand in unit.timeline.strands for site in strand.members]
            if not any(site.loops for site in sites):
                raise _split_series(last_observed(sites))


def require_harmless_cut(reference: Reference) -> None:
    """Batches that could be the pieces of one array must have the same likelihood apart as they would have joined."""
    rows, middle = reference.rows, len(reference.rows) // 2
    try:
        halves = [reference.plan_on(half).pointwise(reference.params) for half in (rows[:middle], rows[middle:])]
    except (ValueError, RuntimeError, IndexError):  # the model fixes that dimension, so they are not such pieces
        return
    if not agree(halves[0].sum() + halves[1].sum(), reference.pointwise.sum()):
        raise _split_series(last_observed(reference.plan.program.sites))


def _split_series(site: str) -> IntractableError:
    return IntractableError(
        f"site {site!r} takes the first dimension of its data as one series, which each batch or shard would start "
        "anew. If they are pieces of one series, join them and pass that as the argument. If they are separate series, "
        "say so in the model with `pyro.plate('series', len(y))`, and give each the shape (series, steps)."
    )
