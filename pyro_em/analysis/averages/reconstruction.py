"""The reconstruction term, E log p(x | z), under the exact posterior."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...planning import Plan
from ...planning.plan import Part
from ...posteriors.affine import Affine, Resolved
from ...posteriors.elimination import Tables, sweep_over
from ...posteriors.gaussian import Gaussian
from ...posteriors.nodes import Nodes
from ...posteriors.normals import Normals
from ...posteriors.smoothed import Smoothed
from ...posteriors.terms import Forms
from ...program import Role, Site, Unit
from .expectations import Expectations


def expected_log_density(plan: Plan, params: Mapping[str, Tensor], frequencies: Tensor) -> float:
    """The total, with a weight for each of the plan's rows."""
    expectations, forms = Expectations(plan, params), plan.forms(plan.encode(params))
    observed = [site for part in plan.parts for site in part.unit.sites if site.role is Role.OBSERVED]
    reads = {site.name: _log_density for site in observed}
    rerun = None if expectations.reruns is None else expectations.over_runs(expectations.reruns, reads)
    total = 0.0
    for part, weights in zip(plan.parts, frequencies.split([part.unit.rows for part in plan.parts]), strict=True):
        unit, beliefs = part.unit, expectations.beliefs.get(part.unit)
        if rerun is not None:
            rows = [unit.by_row(site, rerun[site.name]) for site in unit.sites if site.role is Role.OBSERVED]
        elif isinstance(beliefs, Smoothed):
            rows = [_of_gaussian_chain(beliefs, forms) * part.scale]
        elif isinstance(beliefs, Tables | Nodes) and not unit.picks:
            # The engine has scored the observations already, together with the latents, which cost less.
            total += _expected_joint(beliefs.tables if isinstance(beliefs, Nodes) else beliefs, weights * part.scale)
            rows = [-own * part.scale for own in _log_priors(expectations, part)]
        else:
            total += _of_gaussian_blocks(beliefs.engine, forms) if isinstance(beliefs, Normals) else 0.0
            discrete = expectations.discrete(unit)
            rows = [_by_row(unit, at, expectations.over_states(unit, at, _log_density)) for at, _ in discrete]
        total += sum(float((own * weights).where(weights > 0, 0).sum()) for own in rows)
    return total


def _log_priors(expectations: Expectations, part: Part) -> list[Tensor]:
    unit = part.unit
    latents = [at for at, site in enumerate(unit.sites) if site.role is not Role.OBSERVED]
    return [_by_row(unit, at, expectations.over_states(unit, at, _log_prior)) for at in latents]


def _expected_joint(tables: Tables, weights: Tensor) -> float:
    """E log p(x, z), with a weight for each row."""
    shares = sweep_over(tables.factors, tables.latents, tables.plate).backward(weights)[0]
    return sum(float((own * factor.log_density).sum()) for own, factor in zip(shares, tables.factors, strict=False))


def _log_density(site: Site) -> Tensor:
    return site.weighted_log_prob().expand(site.shape)


def _log_prior(site: Site) -> Tensor:
    """As an engine scores a latent: without its mask and scale."""
    value = site.value[:1] if site.plates and not site.value.stride(0) else site.value
    return replace(site, value=value).log_prob().expand(site.shape)


def _by_row(unit: Unit, position: int, entries: Tensor) -> Tensor:
    site, timeline = unit.sites[position], unit.timeline
    if timeline is None:
        return unit.by_row(site, entries)
    strand, width = timeline.strands[position], unit.plate.size if unit.plate else 1
    axes = [strand.axis] if unit.plate is None else [strand.axis, site.axis(unit.plate)]
    steps = entries.movedim(axes, list(range(len(axes)))).reshape(len(strand.steps), width, -1).sum(-1)
    series = torch.searchsorted(timeline.firsts, strand.steps, right=True) - 1
    return steps.new_zeros(len(timeline.lengths), width).index_add_(0, series, steps).flatten()


def _of_gaussian_term(term: Affine, resolved: Resolved, mean: Tensor, covariance: Tensor) -> Tensor:
    """Each entry's log-density at the mean of its latents, less half a trace."""
    assert resolved.gradient is not None
    trace = (resolved.gradient @ covariance * resolved.gradient).sum((-2, -1))
    return term.weighted(resolved.log_density(mean) - trace / 2)


def _of_gaussian_blocks(engine: Gaussian, forms: Forms) -> float:
    """For the sites that depend on Gaussian latents, with the engine's own weights."""
    engine = engine.compressed or engine
    solved, blocks = engine.solve(forms), engine.blocks
    shares = sweep_over(solved.factors, engine.summed, engine.unit.plate).backward(engine.weights)[0][
        len(engine.others)
    ]
    shares = shares if engine.plates else shares[..., None].expand(*shares.shape, blocks.count)
    moments, total = (shares, solved.mean, solved.root.mT @ solved.root), 0.0
    for term, resolved in zip(engine.affine, solved.resolved, strict=True):
        if not term.is_prior:
            share, *own = (blocks.by_entry(term, values, rank) for rank, values in enumerate(moments))
            entries = share * _of_gaussian_term(term, resolved, *own)
            total += float(entries.expand(1, *term.full).sum())
    return total


def _of_gaussian_chain(part: Smoothed, forms: Forms) -> Tensor:
    """For each row."""
    engine, done = part.engine, part.passes[0]
    mean, (table, places) = torch.from_numpy(engine.means(done))[None], engine.covariances(done)
    total = torch.zeros(len(places), dtype=torch.float64)
    for laid in engine.laid:
        term = laid.term
        if laid not in engine.affine:
            own = term.entries(forms)  # type: ignore[attr-defined]
        elif isinstance(term, Affine) and not term.is_prior:
            dims = engine.affine[laid]
            covariance = laid.by_entry(table[:, dims[:, None], dims][places][None])
            own = _of_gaussian_term(term, term.resolve(forms), laid.by_entry(mean[..., dims]), covariance)
        else:
            continue
        total += torch.where(laid.present, laid.by_step(own, 0).sum(2), 0)[0]
    return engine.by_row(torch.segment_reduce(total, "sum", lengths=engine.ends).numpy())
