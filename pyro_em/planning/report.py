"""Words for a plan: which E-step and M-step each site and parameter gets, and why any of them is slow."""

from ..posteriors import Term
from ..posteriors.rows import Rows
from ..program import Program, Role, Site
from .newton import MOST_FOR_NEWTON
from .plan import Plan
from .sources import Arguments, Reruns

_MOST_LINES = 40


class Explanation(str):
    """Text that also reads well at a prompt and in a notebook."""

    __repr__ = str.__str__


def describe(program: Program, plan: Plan | None, refusal: str = "") -> Explanation:
    """The report of `explain`."""
    engines = {term.name: part.engine for part in plan.parts for term in part.engine.terms} if plan else {}
    lines = [f"Rows: {program.rows}"]
    if plan is None:
        lines.append(f"No exact E-step: {refusal}")
    else:
        lines.append("E-step: " + "; ".join(dict.fromkeys(engine.description for engine in engines.values())))
        if any(isinstance(source, Reruns) for source in plan.numeric.sources):
            reason = next(iter(plan.reasons.values()), "it branches")
            lines.append(f"Slow: the model itself is run for every state, because {reason}")
    sites = [
        [site.name, type(site.distribution).__name__, _role(program, site), _e_step(site, engines)]
        for site in program.sites
    ]
    parameters = [
        [name, str(tuple(item.value.shape)), _m_step(program, plan, name)] for name, item in program.parameters.items()
    ]
    lines += ["", *columns([["site", "distribution", "role", "E-step"], *sites])]
    lines += ["", *columns([["parameter", "shape", "M-step"], *parameters])]
    return Explanation("\n".join(lines))


def columns(rows: list[list[str]]) -> list[str]:
    """Lines of a table with its columns aligned, cut short if it is long."""
    shown = rows[:_MOST_LINES]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return lines + [f"... and {len(rows) - len(shown)} more"] * (len(rows) > len(shown))


def _role(program: Program, site: Site) -> str:
    if site.role is Role.SUMMED:
        return f"{site.role.value} ({site.num_states} states{', partly known' * (site.label is not None)})"
    return site.role.value + (f": it {program.reasons[site.name]}" if site.name in program.reasons else "")


def _e_step(site: Site, engines: dict) -> str:
    engine = engines.get(site.name)
    if engine is None:
        return ""
    own = [term for term in engine.terms if term.name == site.name]
    term = own[0] if site.role is Role.SUMMED else own[-1]
    if isinstance(engine, Rows) and (term not in engine.side or not _differs_by_row(term)):
        return "fused kernel"
    return "torch, row by row" if _differs_by_row(term) else "torch, from a table"


def _differs_by_row(term: Term) -> bool:
    shape = term.places.shape if term.cell is not None else term.cells.shape if term.cells else ()
    rows = max(term.plates, key=lambda plate: plate.size, default=None)
    return bool(shape) and rows is not None and shape[len(term.scope) + term.axes[term.plates.index(rows)]] > 1


def _m_step(program: Program, plan: Plan | None, name: str) -> str:
    if name not in program.free:
        return "held fixed"
    if plan is None:
        return "by gradient, under SVI"
    if name in plan.reasons:
        method = "Newton steps" if plan.numeric.packing.size <= MOST_FOR_NEWTON else "L-BFGS"
        sources = [
            source
            for source in plan.numeric.sources
            if not isinstance(source, Arguments) or name in source.replay.inputs
        ]
        sources = [source for source in sources if isinstance(source, Reruns) or name in source.replay.inputs]  # type: ignore[attr-defined]
        cheap = all(isinstance(source, Arguments) and not _differs_by_row(source.terms[0]) for source in sources)
        return f"{method} on {'the statistics' if cheap else 'the weighted rows (slow)'}: {plan.reasons[name]}"
    roles = [
        f"{block.family.name} {argument}"
        for block in plan.blocks
        for argument, link in block.links.items()
        if any(source.parameter == name for source, _, _ in link.runs)
    ]
    return f"closed form ({', '.join(dict.fromkeys(roles))})" if roles else "none: no site uses it"
