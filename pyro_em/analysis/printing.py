"""A fit as a short table, in text and in HTML."""

from html import escape

import numpy as np
from torch import Tensor

from ..estimate import Estimate
from ..planning.report import columns
from ..program import Role

_MOST_ENTRIES, _MOST_LINES = 12, 20
_METHODS = {"em": "exact EM", "vae": "SVI", "variational_em": "variational EM"}


def _heading(estimate: Estimate, log_likelihood: float, num_params: int) -> list[str]:
    model = estimate.program.call.model
    name = getattr(model, "__name__", type(model).__name__)
    approximate = " (an importance-sampling estimate)" * (estimate.plan is None)
    return [
        f"{name}, fitted by {_METHODS[estimate.inference]}: {estimate.outcome.status}",
        f"log-likelihood {log_likelihood:.3f}{approximate}, {estimate.program.rows} rows, {num_params} free parameters",
    ]


def _tables(estimate: Estimate) -> list[list[list[str]]]:
    program = estimate.program
    values = [
        [name + " (fixed)" * (name not in program.free), _brief(value)] for name, value in estimate.params.items()
    ]
    roles = [[site.name, site.role.value] for site in program.sites if site.role is not Role.OBSERVED]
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


def as_text(estimate: Estimate, log_likelihood: float, num_params: int) -> str:
    """For `print`."""
    blocks = [_heading(estimate, log_likelihood, num_params), *map(columns, _tables(estimate))]
    return "\n\n".join(map("\n".join, blocks))


def as_html(estimate: Estimate, log_likelihood: float, num_params: int) -> str:
    """For a notebook. Names come from the user, so all text is escaped."""

    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    tables = [
        f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
        for header, *rows in _tables(estimate)
    ]
    return f"<p>{'<br>'.join(map(escape, _heading(estimate, log_likelihood, num_params)))}</p>{''.join(tables)}"
