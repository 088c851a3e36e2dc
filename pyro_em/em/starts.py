"""Starts from the data: responsibilities from k-means++ or at random, and one M-step on each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..planning import Plan
from ..planning.plan import Part
from ..posteriors.guesses import guessed
from ..program import Program, Role, Site, Unit
from ..program.values import centre_of

_SAMPLE = 2048  # rows on which centres are chosen
_MOST_FEATURES = 2048
_MOST_ROUNDS = 20
_LONGEST_SPELL = 64
_FEW_STATES = 5  # with more, a careless start rarely finds every cluster


def central_start(plan: Plan, initial: Tensor) -> Tensor:
    """θ with each numerically fitted latent at its prior's centre, if that is much better than `initial`; else that."""
    modes = [site for site in plan.program.priors if site.role is Role.MODE and site.name in plan.reasons]
    centres = {site.name: centre for site in modes if (centre := centre_of(site)) is not None}
    if not centres:
        return initial
    central = plan.encode(centres)
    own, other = plan.expect(torch.cat([initial, central])).objective.tolist()
    return central if math.isfinite(other) and not own > other - abs(other) else initial


def data_starts(plan: Plan, initial: Tensor, count: int) -> Tensor:
    """`count` values of θ."""
    potentials = {}
    for part in plan.parts:
        for latent in part.latents:
            if latent.role is Role.INTEGRATED:  # its engine makes the guesses
                potentials[latent] = torch.zeros(count)
                continue
            shape = (int(latent.num_states), *(plate.size for plate in latent.plates))
            if latent.grid:
                potentials[latent] = _near_guesses(plan.view, latent, part, count).view(count, *shape)
                continue
            potentials[latent] = potential = torch.zeros(count, *shape, dtype=torch.float64)
            features = _features(plan.view, latent, part)
            clustered = 0 if features is None else math.ceil(count * (0.5 if shape[0] <= _FEW_STATES else 0.75))
            if features is not None:
                weights = part.weights if latent.plates == (part.plate,) else None
                nearest = _partitions(features, weights, shape[0], clustered)
                # A little of every row in every state keeps probabilities off 0, which EM could never leave.
                potential[:clustered].view(clustered, shape[0], -1).scatter_(
                    1, nearest[:, None], math.log(200 * shape[0])
                )
            potential[clustered:].normal_(0, 3)
            if part.unit.timeline:
                _make_spells(potential[clustered:])
    return from_responsibilities(plan, initial, potentials, thorough=False)


def _near_guesses(program: Program, latent: Site, part: Part, count: int) -> Tensor:
    """For a latent on a grid, log-weights that put each row near its principal components."""
    assert latent.grid is not None
    features, size = _features(program, latent, part), latent.grid.noise.shape[1]
    places = math.prod(plate.size for plate in latent.plates)
    guesses = guessed([] if features is None else [features], count, places, size)
    return -2 * torch.cdist(latent.grid.noise.expand(count, -1, -1), guesses).square()


def _make_spells(potentials: Tensor) -> None:
    """Let random states last. Chosen anew at each step, they would all see much the same data."""
    steps = torch.arange(potentials.shape[2])
    for own in potentials:
        spell = int(min(len(steps) / 4, _LONGEST_SPELL) ** torch.rand(()).item()) or 1
        own[:] = own[:, steps // spell]


def from_responsibilities(plan: Plan, initial: Tensor, potentials: dict[Site, Tensor], thorough: bool) -> Tensor:
    """The M-step on latents with these log-weights. Known labels hold, and what `initial` rules out stays ruled out."""
    theta = initial.expand(max(map(len, potentials.values())), -1).contiguous()
    forms = {cells: form.support() for cells, form in plan.forms(theta).items()}
    statistics = plan.expect_under(forms, potentials)[1]
    for _ in range(_MOST_ROUNDS):  # a numerical step falls short from far away, and the labels would be lost
        theta, gain = plan.maximise(theta, statistics, thorough)
        if thorough or not (torch.as_tensor(gain) > 0.05 * plan.program.rows).any():
            break
    return theta


def _features(program: Program, latent: Site, part: Part) -> Tensor | None:
    """The standardised observations at each place in the latent's plates, if it has several."""
    places = math.prod(plate.size for plate in latent.plates)
    if places < 2:
        return None
    observed = [site for site in part.unit.sites if site.role is Role.OBSERVED]
    observed = [site for site in observed if isinstance(program.value(site.value), Tensor) and site.value.numel()]
    if timeline := part.unit.timeline:
        columns = []
        for strand in timeline.strands:
            if strand.site in observed and 4 * len(strand.steps) > timeline.steps:
                own = _columns(strand.site, timeline.axes(strand)).unflatten(0, (len(strand.steps), -1))
                columns.append(
                    own.new_zeros(timeline.steps, *own.shape[1:]).index_copy_(0, strand.steps, own).flatten(0, 1)
                )
    elif part.unit.row_of:
        columns = [_in_groups(site, part.unit) for site in observed]
    else:
        observed = [site for site in observed if set(latent.plates) <= set(site.plates)]
        observed = [site for site in observed if latent in program.scope(site)] or observed
        columns = [_columns(site, [site.axis(plate) for plate in latent.plates]) for site in observed]
    return torch.cat(columns, 1)[:, :_MOST_FEATURES] if columns else None


def _in_groups(site: Site, unit: Unit) -> Tensor:
    """The mean of each column over a group's entries."""
    rows = unit.row_of[site]
    columns = _columns(site, [axis for axis, size in enumerate(rows.shape) if size > 1])
    sums = columns.new_zeros(unit.rows, columns.shape[1]).index_add_(0, rows.flatten(), columns)
    return sums / rows.flatten().bincount(minlength=unit.rows).clamp(min=1)[:, None]


def _columns(site: Site, axes: Sequence[int]) -> Tensor:
    event_dim = len(site.distribution.event_shape)
    value, coded = site.value, isinstance(site.distribution, torch.distributions.Categorical)
    if coded and value.numel() * (int(value.max()) + 1) <= 2**25:
        value, event_dim = torch.nn.functional.one_hot(value.long()), 1
    shape = (*site.shape, *value.shape[value.dim() - event_dim :])
    places = math.prod(shape[axis] for axis in axes)

    def flat(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).movedim(tuple(axes), tuple(range(len(axes)))).reshape(places, -1)

    values = flat(value).double()
    for mask in (site.seen, site.mask):
        if mask is not None:
            values = values.masked_fill(~flat(mask[(..., *[None] * event_dim)]), math.nan)
    values = (values - values.nanmean(0)).nan_to_num(0.0)
    deviation = values.square().mean(0).sqrt()
    return values if coded else values / torch.where(deviation > 0, deviation, 1)


def _partitions(features: Tensor, weights: Tensor | None, states: int, count: int) -> Tensor:
    """For each of `count` runs of k-means++, the nearest centre of every row. Every other run is refined by Lloyd's."""
    sample, mass = features, torch.ones(len(features), dtype=torch.float64) if weights is None else weights
    if len(features) > (size := max(_SAMPLE, 64 * states)):
        sample, mass = features[_draw(mass[None], size)[0]], mass.new_ones(size)
    norms = sample.square().sum(1)
    chosen = _draw(mass.expand(count, -1), 1)
    nearest = (norms - 2 * sample[chosen] @ sample.T + norms[chosen, None]).clamp(min=0)[:, 0]
    runs = torch.arange(count)
    for _ in range(1, states):
        trials = _draw(nearest * mass + 1e-12 * mass, min(max(states, 2), 24))
        distances = (norms - 2 * sample[trials] @ sample.T + norms[trials, None]).clamp(min=0).minimum(nearest[:, None])
        best = (distances @ mass).argmin(1)
        if states <= _FEW_STATES:  # greedy seeding alone would give the same few partitions again and again
            best[1::2] = 0
        chosen, nearest = torch.cat([chosen, trials[runs, best, None]], 1), distances[runs, best]
    centres = sample[chosen]
    for _ in range(4):
        members = sample.new_zeros(len(centres[::2]), states, len(sample))
        members = members.scatter_(1, _nearest(sample, centres[::2])[:, None], 1.0) * mass
        sizes = members.sum(2, keepdim=True)
        centres[::2] = torch.where(sizes > 0, members @ sample / sizes, centres[::2])
    return _nearest(features, centres)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return (0.5 * centres.square().sum(2)[:, None] - points @ centres.mT).min(2).indices


def _draw(mass: Tensor, count: int) -> Tensor:
    running = mass.cumsum(1)
    found = torch.searchsorted(running, torch.rand(len(mass), count, dtype=mass.dtype) * running[:, -1:], right=True)
    return found.clamp(max=mass.shape[1] - 1)
