"""Read a model as often as it takes to settle what each site is."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace

from ..errors import DataError, FitWarning
from .program import Program
from .roles import reasons_to_integrate
from .run import GAPS, Call, Reading
from .sites import Role, support_of
from .validation import validate

LONG_LOOP = 20_000  # sites, which take several seconds to read
LOOP_ADVICE = (
    "Reading a Python loop takes time in proportion to its length; "
    "`dist.DiscreteHMM` and `dist.GaussianHMM` write a long series as one site."
)


def record(
    call: Call, reading: Reading | None = None, roles: Mapping[str, str] | None = None, strict: bool = True
) -> Program:
    """Read a model: settle each site's role, and refuse bad data. Unless `strict`, `roles` may name absent sites."""
    reading = replace(reading or Reading(), gappy=None, labels=frozenset(), padded=frozenset())
    program = Program(call, reading)
    if (looped := sum(site.in_markov for site in program.sites)) > LONG_LOOP:
        warnings.warn(f"the model's loop has {looped} sites. {LOOP_ADVICE}", FitWarning, stacklevel=4)
    reasons = reasons_to_integrate(program)
    continuous = {site.name for site in program.sites if site.role is Role.INTEGRATED}
    for name, role in (roles or {}).items():
        if (strict and name not in continuous | reading.modes) or role not in ("mode", "integrate"):
            raise ValueError(
                f"roles={{{name!r}: {role!r}}}: give 'mode' or 'integrate' for a continuous latent site; "
                f"this model has {sorted(continuous) or 'none'}"
            )
        if role == "mode":
            reasons.pop(name, None)
        elif name in continuous and (strict or name not in reasons):
            reasons[name] = "is marked 'integrate' in `roles`"
    modes, labels = continuous - reasons.keys(), _used_gaps(program)
    if modes or labels:
        known = {**reading.parameters, **program.parameters}
        program = Program(call, replace(reading, parameters=known, modes=reading.modes | modes, labels=labels))
    if padded := validate(program):
        program = Program(call, replace(program.reading, padded=padded, gappy=None))
        validate(program)
    program.reasons = reasons
    return program


def _used_gaps(program: Program) -> frozenset[str]:
    """The partly observed sites whose value the model goes on to use. They become latents with known entries."""
    gappy = [site for site in program.sites if site.present is not None]
    used = frozenset().union(program.tape.escaped, *map(program.inputs, program.sites)) if gappy else frozenset()
    labels = [site for site in gappy if site.name + GAPS in used]
    for site in labels:
        if not support_of(site.distribution).is_discrete or not math.isfinite(site.num_states):
            raise DataError(
                site.name,
                "some values are missing, and a later site uses them as a covariate. "
                "Only a site with a finite list of states can be used so: drop those rows, or fill them in.",
            )
    # In a chain, the steps at which the label is known are the same latent as the others.
    chains = {site.statement for site in (*labels, *program.summed) if site.in_markov and not site.hidden}
    labels += [site for site in program.sites if site.role is Role.OBSERVED and site.statement in chains]
    return frozenset(site.name for site in labels)
