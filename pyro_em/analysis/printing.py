"""A fit as a short table, in text and in HTML."""

from html import escape

import numpy as np
from torch import Tensor

from ..estimate import Estimate
from ..planning.report import columns
from ..program import Role
from ..program.series import hides_states
from .tracks import tracks_of

_MOST_ENTRIES, _MOST_LINES = 12, 20
_METHODS = {"em": "exact EM", "vae": "SVI", "variational_em": "variational EM"}


def _heading(estimate: Estimate, log_likelihood: float | None, num_params: int) -> list[str]:
    model = estimate.program.call.model
    name = getattr(model, "__name__", type(model).__name__)
    plan = estimate.plan
    approximation = "an importance-sampling estimate" if plan is None else plan.approximation
    approximate = f" ({approximation})" * (bool(approximation) and "quadrature" not in estimate.outcome.status)
    method = "EM with quadrature" if estimate.inference == "em" and approximation else _METHODS[estimate.inference]
    view = plan.view if plan else estimate.program
    units, rows = view.units, view.rows if estimate.extent is None else estimate.extent.rows
    size = f"{rows} {'group' if units and all(unit.row_of for unit in units) else 'row'}{'s' * (rows != 1)}"
    if all(timelines := [unit.timeline for unit in units]) and units:
        steps = f" of {'up to ' * (rows > 1)}{max(max(own.lengths) for own in timelines if own)} steps"
        size = f"{rows} series" + steps * (estimate.extent is None)  # a sample may lack the longest
    figure = "not computed" if log_likelihood is None else f"{log_likelihood:.3f}{approximate}"
    return [
        f"{name}, fitted by {method}: {estimate.outcome.status}",
        f"log-likelihood {figure}, {size}, {num_params} free parameters",
    ]


def _tables(estimate: Estimate) -> list[list[list[str]]]:
    program = estimate.program
    values = [
        [name + " (fixed)" * (name not in program.free), _brief(value)] for name, value in estimate.params.items()
    ]
    latents = {site.name: site.role.value for site in program.sites if site.role is not Role.OBSERVED}
    for track in tracks_of(program, estimate.plan) if estimate.plan else ():
        names = [member.name for member in track.members]
        span = names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
        if track.site and hides_states(track.site):
            kind = type(track.site.distribution).__name__
            latents[f"the states of {span}"] = (Role.SUMMED if kind == "DiscreteHMM" else Role.INTEGRATED).value
        elif track.site and track.site.role is not Role.OBSERVED:
            latents[span] = [latents.pop(name) for name in names][-1]
    roles = list(map(list, latents.items()))
    tables = [(["parameter", "estimate"], values), (["latent", "role"], roles)]
    return [
        [header, *rows[:_MOST_LINES], *[[f"... and {len(rows) - _MOST_LINES} more", ""]] * (len(rows) > _MOST_LINES)]
        for header, rows in tables
        if rows
    ]


def _brief(value: Tensor) -> str:
    if value.numel() > _MOST_ENTRIES:
        return f"shape {tuple(value.shape)}, from {value.min():.4g} to {value.max():.4g}"
    return " ".join(np.array2string(value.numpy(), separator=", ", formatter={"float_kind": "{:.6g}".format}).split())


def as_text(estimate: Estimate, log_likelihood: float | None, num_params: int) -> str:
    """For `print`."""
    blocks = [_heading(estimate, log_likelihood, num_params), *map(columns, _tables(estimate))]
    return "\n\n".join(map("\n".join, blocks))


def as_html(estimate: Estimate, log_likelihood: float | None, num_params: int) -> str:
    """For a notebook. Names come from the user, so all text is escaped."""

    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    tables = [
        f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
        for header, *rows in _tables(estimate)
    ]
    return f"<p>{'<br>'.join(map(escape, _heading(estimate, log_likelihood, num_params)))}</p>{''.join(tables)}"
