"""Words for a plan: which E-step and M-step each site and parameter gets, and why any of them is slow."""

from ..program import Program, Role, Site
from ..program.recording import LONG_LOOP, LOOP_ADVICE
from .plan import Part, Plan
from .sources import Arguments, Reruns

_MOST_LINES = 40
_MOST_TOGETHER = 16


class Explanation(str):
    """Text that also reads well at a prompt and in a notebook."""

    __repr__ = str.__str__


def describe(program: Program, plan: Plan | None, refusal: str = "") -> Explanation:
    """The report of `explain`."""
    lines = [f"Rows: {(plan.view if plan else program).rows}"]
    if plan is None:
        lines.append(f"No exact E-step: {refusal}")
    else:
        lines.append("E-step: " + "; ".join(dict.fromkeys(part.engine.description for part in plan.parts)))
        lines += [f"Integrals: {plan.approximation}"] * bool(plan.approximation)
        if any(isinstance(source, Reruns) for source in plan.numeric.sources):
            reason = next(iter(plan.reasons.values()), "it branches")
            lines.append(f"Slow: the model itself is run for every state, because {reason}")
        if any(map(_is_tangled, plan.parts)):
            lines.append(
                "Slow: a loop's latents are solved together, and not as a chain. In place of a running sum of shocks, "
                "draw each state from the last one: `x = pyro.sample(name, Normal(x, sd))`."
            )
    if sum(site.in_markov for site in program.sites) > LONG_LOOP // 10:
        lines.append(f"Slow: {LOOP_ADVICE}")
    sites = _site_lines(program, plan)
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


def _is_tangled(part: Part) -> bool:
    """Whether many continuous latents of a loop meet in one site."""
    return not part.unit.timeline and any(len(term.integrals) > _MOST_TOGETHER for term in part.engine.terms)


def _role(program: Program, site: Site) -> str:
    if site.role is Role.SUMMED:
        return f"{site.role.value} ({site.num_states} states{', partly known' * (site.label is not None)})"
    return site.role.value + (f": it {program.reasons[site.name]}" if site.name in program.reasons else "")


def _site_lines(program: Program, plan: Plan | None) -> list[list[str]]:
    """A line for each site, or for each statement of a chain."""
    lines = {site: [site.name, ""] for site in (program.sites if plan is None else program.priors)}
    for part in plan.parts if plan else ():
        strands = {strand.site: strand for strand in part.unit.timeline.strands} if part.unit.timeline else {}
        terms = iter(part.engine.terms)
        for site in part.unit.sites:
            names = [member.name for member in strands[site].members] if site in strands else [site.name]
            lines[site] = [" to ".join(dict.fromkeys([names[0], names[-1]])), part.engine.describe(next(terms))]
            if site.label is not None:
                next(terms)
    order = sorted(lines, key=lambda site: program.position.get(site, len(program.sites)))
    return [[lines[site][0], type(site.distribution).__name__, _role(program, site), lines[site][1]] for site in order]


def _m_step(program: Program, plan: Plan | None, name: str) -> str:
    if name not in program.free:
        return "held fixed"
    if plan is None:
        return "by gradient, under SVI"
    if name in plan.reasons:
        method = "Newton steps" if plan.numeric.newton.curvature.affordable else "L-BFGS"
        sources = [
            source
            for source in plan.numeric.sources
            if not isinstance(source, Arguments) or name in source.replay.inputs
        ]
        sources = [source for source in sources if isinstance(source, Reruns) or name in source.replay.inputs]  # type: ignore[attr-defined]
        cheap = all(isinstance(source, Arguments) and not source.terms[0].differs_by_row for source in sources)
        return f"{method} on {'the statistics' if cheap else 'the weighted rows (slow)'}: {plan.reasons[name]}"
    roles = [
        f"{block.family.name} {argument}"
        for block in plan.blocks
        for argument, link in block.links.items()
        if any(source.parameter == name for source, _, _ in link.runs)
    ]
    return f"closed form ({', '.join(dict.fromkeys(roles))})" if roles else "none: no site uses it"
