"""The link between one argument's table and the parameters behind it, and the conditions for a closed-form M-step."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..families import MATRICES, Family, Tie, maps
from ..families.base import LOG_WEIGHTS
from ..families.forms import is_impossible
from ..program import Parameter
from ..program.sites import base_constraint
from .entries import Entries, Pool, Source, Unsuitable

_MATRICES = {True: constraints.lower_cholesky, False: constraints.positive_definite}
_HUGE = 700.0  # written in place of an infinite logarithm
_LOGARITHMS = (maps.LOG,), (maps.LOGIT,)


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The first position of each distinct key, in order of appearance, and each key's number in that order."""
    _, first, inverse = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    order = first.argsort()
    return torch.from_numpy(first[order]), torch.from_numpy(order.argsort()[inverse])


def hashed(ids: Tensor) -> Tensor:
    """Integers scrambled, so that sums of them tell sets apart."""
    mixed = ids * -0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
    return mixed ^ (mixed >> 32)


def row_keys(rows: Tensor) -> Tensor:
    """One integer for each row, which depends on the order of its entries."""
    return (hashed(rows) * (hashed(torch.arange(1, rows.shape[1] + 1)) | 1)).sum(1)


class Link:
    """One argument in all the cells of a block. Making it raises `Unsuitable` unless the family's formula holds."""

    def __init__(
        self,
        family: Family,
        argument: str,
        matrix: str,
        ids: Tensor,
        traced: Sequence[Entries],
        pool: Pool,
        priors: Mapping[str, Any],
    ) -> None:
        self.shape, self.domain = tuple(ids.shape), family.domains[argument]
        self.matrix = matrix if self.domain.event_dim == 2 else ""
        self.pool, self.ids = pool, ids.flatten()
        self.constants = torch.zeros(len(self.ids), dtype=torch.float64)
        self.runs: list[tuple[Source, Tensor, Tensor]] = []  # the source, its places in the table, and its entries
        for source in pool.used(self.ids):
            places = source.holds(self.ids).nonzero()[:, 0]
            if source.constants is not None:
                self.constants[places] = source.constants[self.ids[places] - source.start]
            else:
                self.runs.append((source, places, self.ids[places] - source.start))
        self.bare = pool.bare(self.ids).view(self.shape)
        self.held = self.bare == 0
        self.free = len(self.bare[~self.held].unique())

        bounds = None
        if self.domain is LOG_WEIGHTS:
            self._require_simplexes([rows for entries in traced for rows in entries.normalised])
        elif self.runs and any(entries.slack for entries in traced):
            self._refuse("is normalised, but is not a vector of probabilities")
        elif self.matrix:
            self._require_whole_matrices()
        else:
            bounds = self._bounds()
        shared = self.free < int((~self.held).sum())
        self.tie = Tie(
            distinct(torch.where(self.held.flatten(), -1 - torch.arange(len(self.ids)), self.ids))[1]
            if shared
            else None,
            self.held if self.held.any() else None,
            bounds,
            self._prior(family, argument, priors),
        )
        self.free -= self._redundant()

    def _parameter(self, source: Source) -> Parameter:
        assert source.parameter is not None
        return self.pool.parameters[source.parameter]

    def _refuse(self, problem: str, source: Source | None = None) -> None:
        name = (source or self.runs[0][0]).parameter
        raise Unsuitable(f"{name!r} {problem}", name)

    def _refuse_at(self, problem: str, bad: Tensor) -> None:
        """Refuse the parameter at the first place of the table where `bad` holds, if there is one."""
        for source, places, _ in self.runs if bad.any() else ():
            if bad.expand(self.shape).flatten()[places].any():
                self._refuse(problem, source)

    def _reach(self, source: Source) -> tuple[float, float]:
        constraint = base_constraint(self._parameter(source).constraint)
        if constraint in _MATRICES.values() and self._parameter(source).value.shape[-1] == 1:
            constraint = constraints.positive
        ends = [
            torch.as_tensor(getattr(constraint, name, end)).unique()
            for name, end in (("lower_bound", -math.inf), ("upper_bound", math.inf))
        ]
        if (
            constraint is not constraints.real and not ends[0].isfinite().any() and not ends[1].isfinite().any()
        ) or max(map(len, ends)) > 1:
            self._refuse(f"has the constraint {constraint}, which its role here does not share", source)
        reach = maps.reach(source.chain, float(ends[0]), float(ends[1]))
        if reach is None:
            self._refuse("passes through a map that cannot be undone", source)
        return reach  # type: ignore[return-value]

    def _bounds(self) -> tuple[Tensor, Tensor] | None:
        reaches = [self._reach(source) for source, _, _ in self.runs]
        limited = [low > self.domain.low or high < math.inf for low, high in reaches]
        if not any(limited):
            return None
        if self.domain.event_dim:
            self._refuse("is bounded", self.runs[limited.index(True)][0])
        low, high = (torch.full_like(self.constants, end) for end in (-math.inf, math.inf))
        for (_, places, _), reach in zip(self.runs, reaches, strict=True):
            low[places], high[places] = reach
        return low.view(self.shape), high.view(self.shape)

    def _require_simplexes(self, normalised: list[Tensor]) -> None:
        """Each row must be free to take any probabilities, and be identical to or disjoint from every other."""
        possible = self.held & ~is_impossible(self.constants).view(self.shape)
        self._refuse_at("shares a row of probabilities with a constant", possible.any(-1, keepdim=True))
        ordered = self.bare.sort(-1).values
        repeats = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] > 0)
        self._refuse_at("has an entry that is repeated in a row of probabilities", repeats.any(-1, keepdim=True))
        rows = [self.bare, *normalised]
        for source, _, _ in self.runs:
            parameter = self._parameter(source)
            if base_constraint(parameter.constraint) is constraints.simplex and source.chain == (maps.LOG,):
                start = self.pool.source(parameter.name).start
                rows.append(torch.arange(start, start + source.size).view(-1, parameter.value.shape[-1]))
            elif (reach := self._reach(source))[0] > -math.inf or reach[1] < 0:
                self._refuse("cannot reach every probability", source)
        members = torch.cat([some.flatten() for some in rows])
        keys = torch.cat([hashed(some).sum(-1, keepdim=True).expand(some.shape).flatten() for some in rows])
        low, high = (
            torch.zeros(int(members.max()) + 1, dtype=torch.long).scatter_reduce_(
                0, members, keys, how, include_self=False
            )
            for how in ("amin", "amax")
        )
        self._refuse_at("is in rows of probabilities that overlap", (low != high)[self.bare])

    def _require_whole_matrices(self) -> None:
        wanted = _MATRICES[self.matrix == "scale_tril"]
        for source, _, _ in self.runs:
            parameter = self._parameter(source)
            if (
                base_constraint(parameter.constraint) is not wanted
                or source.chain
                or parameter.value.shape[-1] != self.shape[-1]
            ):
                self._refuse(f"is not itself a matrix with the constraint {wanted}", source)
        size = self.shape[-1] ** 2
        for source, places, entries in self.runs:
            if (
                len(places) % size
                or not torch.equal(entries % size, places % size)
                or (entries.view(-1, size).diff() != 1).any()
            ):
                self._refuse("is rearranged within its matrices", source)

    def _redundant(self) -> int:
        if self.domain is LOG_WEIGHTS:
            return len(hashed(self.bare).sum(-1)[~self.held.all(-1)].unique())
        side = self.shape[-1]
        return self.free // side**2 * (side * (side - 1) // 2) if self.matrix else 0

    def _prior(self, family: Family, argument: str, priors: Mapping[str, Any]) -> tuple[Tensor, Tensor] | None:
        runs = [run for run in self.runs if run[0].parameter in priors]
        sums = torch.zeros(2, len(self.ids), dtype=torch.float64)
        for source, places, entries in runs:
            parameter = self._parameter(source)
            pseudo = family.pseudo_data(argument, source.chain, priors[parameter.name])
            if pseudo is None:
                self._refuse("has a prior that is not conjugate", source)
            for total, part in zip(sums, pseudo or (), strict=True):
                total[places] = part.double().expand(parameter.value.shape).flatten()[entries]
        return (sums[0].view(self.shape), sums[1].view(self.shape)) if runs else None

    def table(self, params: Mapping[str, Tensor], starts: int) -> Tensor:
        """The table at parameters that have a first dimension of starts. It is differentiable."""
        flat = self.constants.repeat(starts, 1)
        for source, places, entries in self.runs:
            flat[:, places] = maps.forward(
                source.chain, params[self._parameter(source).name].reshape(starts, -1)[:, entries]
            )
        table = flat.view(starts, *self.shape)
        return MATRICES[self.matrix][0](table) if self.matrix else table

    def _unmapped(self, table: Tensor) -> Tensor:
        """The table as its parameters' maps give it."""
        table = MATRICES[self.matrix][1](table) if self.matrix else table
        if self.domain.interior is None or all(source.chain[-1:] in _LOGARITHMS for source, _, _ in self.runs):
            return table
        return torch.where(table.abs() > 1e150, table * math.inf, table)  # the stand-in for log 0

    def write(self, table: Tensor, params: Mapping[str, Tensor]) -> None:
        """Set the parameters' entries, in place, so that they give this table."""
        flat = self._unmapped(table).flatten(1)
        for source, places, entries in self.runs:
            params[self._parameter(source).name].view(len(flat), -1)[:, entries] = _inverse(source, flat[:, places])

    @cached_property
    def whole(self) -> str | None:
        """The parameter's name, if the table is one whole parameter, in order."""
        for source, _, entries in self.runs[:1]:
            if len(self.ids) == source.size and torch.equal(entries, torch.arange(source.size)):
                return source.parameter
        return None

    def parameter(self, table: Tensor) -> Tensor:
        """That parameter's value."""
        source = self.runs[0][0]
        return _inverse(source, self._unmapped(table)).reshape(len(table), *self._parameter(source).value.shape)


def _inverse(source: Source, values: Tensor) -> Tensor:
    return maps.inverse(source.chain, values).nan_to_num(math.nan, _HUGE, -_HUGE)
