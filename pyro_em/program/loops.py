"""Find the chain in the sites of a Python loop: which latents make a step, and which sites repeat."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from .graph import Node
from .program import Program
from .sites import Plate, Role, Site
from .templates import Irregular, Template, stacked_site
from .timeline import LAG, Strand, Timeline, Variable, stem

_MOST_IN_A_STEP = 16
_MOST_LAGS = 12


def roll_loops(program: Program, series: Sequence[Sequence[Site]]) -> Timeline:
    """The timeline of some independent series, each a list of sites in the model's order. Or raise `Irregular`."""
    latents = [[site for site in sites if site.role is not Role.OBSERVED] for sites in series]
    number = {site.name: position for some in latents for position, site in enumerate(some)}
    marked = any(site.turn is not None for some in latents for site in some)
    if not marked and max(map(len, latents)) < 3:
        raise Irregular
    since = min(program.value(some[0].value).time for some in latents)
    templates = [[Template(program, site, number, since) for site in sites] for sites in with_gaps_alike(series)]
    longest = max(range(len(series)), key=lambda index: len(latents[index]))
    carried = _count_carried(templates[longest], number, len(latents[longest]))
    period = _period(templates[longest], latents, longest, number, carried)

    places: dict[str, tuple[int, int]] = {}  # each latent's variable and step
    lengths: list[int] = []
    for some in latents:
        first, skipped = sum(lengths), -(len(some) - carried) % period
        for position, site in enumerate(some):
            step, variable = divmod(position - carried + skipped, period)
            places[site.name] = (period + position, first) if position < carried else (variable, first + step)
        lengths.append(max((len(some) - carried + skipped) // period, 1))

    alike: dict[tuple, list[tuple[int, Template, Site]]] = {}
    kinds: dict[tuple, int] = {}  # a key is long, and a number is quicker to hash
    for first, sites, theirs in zip(itertools.accumulate([0, *lengths]), series, templates, strict=False):
        step, repeats = first, Counter[tuple]()
        for site, template in zip(sites, theirs, strict=True):
            own = [places[name] for name in template.latents]
            step = max((at for _, at in own), default=step)
            kind = kinds.setdefault(template.key, len(kinds))
            key = kind, tuple([(variable, 0 if variable >= period else step - at) for variable, at in own])
            repeats[key, step] += 1  # a strand has at most one site in a step
            alike.setdefault((*key, repeats[key, step]), []).append((step, template, site))
    lags = {pair for _, own, _ in alike for pair in own}
    repeated = any(len(some) > len(series) and any(lag for _, lag in own) for (_, own, _), some in alike.items())
    if max(lag for _, lag in lags) > _MOST_LAGS or not (marked or repeated):
        raise Irregular

    members: dict[int, list[tuple[Site, int | slice]]] = {}
    for site in itertools.chain(*latents):
        members.setdefault(places[site.name][0], []).append((site, places[site.name][1]))
    variables = {
        index: variable_of(program, some, sum(lengths), max(lag for v, lag in lags if v == index), index >= period)
        for index, some in sorted(members.items())
    }
    strands = []
    for (_, own, _), found in alike.items():
        steps, same, sites = zip(*found, strict=True)
        inputs = [program.value(variables[index].lags[lag].value) for index, lag in own]
        site = stacked_site(program, same, inputs, stem(sites[-1].name))
        strands.append(Strand(site, torch.tensor(steps), 0, sites))
    return Timeline(lengths, latents[0][0].plates, list(variables.values()), strands)


def variable_of(
    program: Program, members: list[tuple[Site, int | slice]], steps: int, lags: int, carried: bool
) -> Variable:
    """A variable like its last member, with a stand-in for each lag."""
    site = members[-1][0]
    if len({_kind(member) for member, _ in members}) > 1:
        raise Irregular
    stand_ins = []
    for lag in range(max(lags, carried) + 1):
        name = f"{site.name}{LAG}{lag}"
        value = program.tape.bind(site.value.detach(), Node(name, program.value(site.value).shape))
        stand_ins.append(replace(site, name=name, value=value))
    time = Plate(site.event_rank - len(site.shape) - 1, steps, "time")
    rolled = replace(site, name=stem(site.name), shape=(steps, *site.shape), plates=(time, *site.plates), label=None)
    return Variable(rolled, stand_ins, members, carried)


def _kind(site: Site) -> tuple:
    value = site.value
    return site.role, site.shape, site.plates, value.shape, value.dtype, site.role is Role.SUMMED and site.num_states


def with_gaps_alike(series: Sequence[Sequence[Site]]) -> Sequence[Sequence[Site]]:
    """A step with no gap is to have the structure of those with one."""
    gappy = {site.statement for sites in series for site in sites if site.present is not None}

    def marked(site: Site) -> Site:
        if site.role is not Role.OBSERVED or site.statement not in gappy:
            return site
        present = torch.ones((), dtype=torch.bool) if site.present is None else site.present
        return replace(site, present=present.expand(site.value.shape).contiguous(), value=site.value.contiguous())

    return [list(map(marked, sites)) for sites in series] if gappy else series


def _count_carried(templates: list[Template], number: dict[str, int], count: int) -> int:
    """How many of the first latents the last steps still depend on, as they do on the class of a whole series."""
    late = {number[name] for template in templates[len(templates) * 2 // 3 :] for name in template.latents}
    carried = next(position for position in itertools.count() if position not in late)
    return carried if count - carried >= 3 and len(late) < count else 0


def _period(
    templates: list[Template], latents: list[list[Site]], longest: int, number: dict[str, int], carried: int
) -> int:
    """The number of latents in a step: those of a turn of `pyro.markov`, or else those between two observations."""
    own = latents[longest][carried:]
    turns = [len(list(group)) for turn, group in itertools.groupby(site.turn for site in own) if turn is not None]
    observed = [template for template in templates if template.site.role is Role.OBSERVED and template.latents]
    ends = sorted({max(number[name] for name in template.latents) for template in observed})
    least = min((after - before for before, after in itertools.pairwise(ends) if before >= carried), default=1)
    kinds = [[_kind(site) for site in some[carried:]] for some in latents]
    for period in [*turns[-1:], *range(least, _MOST_IN_A_STEP + 1, least)]:
        if period <= _MOST_IN_A_STEP and all(some[period:] == some[:-period] for some in kinds):
            return period
    raise Irregular
