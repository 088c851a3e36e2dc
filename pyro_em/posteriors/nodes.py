"""The posterior of continuous latents that were put on a grid: from the states of the grid back to values."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ..program import Site, broadcast_shape
from ..program.sites import support_of
from .conditional import shapes_of
from .elimination import Tables, sweep_over
from .listed import Chooser, batch_shape, distribution, look_up, sample_states, values_of
from .terms import Factor


class Grid(NamedTuple):
    """Tensors of shape (*states of the scope, *plates, ...), where 1 broadcasts."""

    latent: Site  # the model's own
    scope: tuple[Site, ...]  # the grid's site, after the latents that its prior depends on
    values: Tensor
    volumes: Tensor  # the logarithm of the volume that each node stands for


class OnNodes(dist.TorchDistribution):
    """A density held at `nodes` (*batch, count, *event), with probabilities `probs`. It is flat around each."""

    arg_constraints: ClassVar[dict] = {}

    def __init__(self, latent: Site, nodes: Tensor, logits: Tensor, volumes: Tensor) -> None:
        event = shapes_of(latent)[1]
        self.nodes, self.logits, self._volumes, self.dtype = nodes, logits, volumes, torch.float64
        self._support = torch.distributions.constraints.independent(support_of(latent.distribution), latent.event_rank)
        self._flat = nodes.reshape(*nodes.shape[: nodes.dim() - len(event)], -1)
        super().__init__(logits.shape[:-1], torch.Size(event), validate_args=False)

    @property
    def support(self) -> Any:
        return self._support

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def _expected(self, values: Tensor) -> Tensor:
        return torch.einsum("...n,...ni->...i", self.probs, values).expand(*self.batch_shape, -1).reshape(self.shape())

    @property
    def mean(self) -> Tensor:
        return self._expected(self._flat)

    @property
    def variance(self) -> Tensor:
        centre = self._flat.mean(-2, keepdim=True)
        return (self._expected((self._flat - centre).square()) - self._expected(self._flat - centre).square()).clamp(
            min=0
        )

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "OnNodes":
        other = copy.copy(self)
        other._batch_shape = torch.Size(batch_shape)
        return other

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        batch = (*sample_shape, *self.batch_shape)
        index = sample_states(self.logits.expand(*batch, -1))[..., None, None]
        return (
            self._flat.expand(*batch, -1, -1)
            .take_along_dim(index, -2)
            .reshape((*batch, *self.event_shape))
            .to(self.dtype)
        )

    def nearest(self, value: Tensor) -> Tensor:
        """The node that stands for each value."""
        flat = value.reshape(*value.shape[: value.dim() - len(self.event_shape)], 1, -1)
        return (flat - self._flat).square().sum(-1).argmin(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        index, densities = self.nearest(value), self.logits - self._volumes
        batch = broadcast_shape(index.shape, densities.shape[:-1])
        return densities.expand(*batch, -1).take_along_dim(index.expand(batch)[..., None], -1)[..., 0].to(self.dtype)


class Nodes:
    """`Beliefs`. `own` maps the sites of the rewritten model to the model's."""

    def __init__(self, tables: Tables, grids: Mapping[Site, Grid], own: Mapping[Site, Site]) -> None:
        self.tables, self.grids, self.own = tables, grids, own

    def log_marginals(self) -> dict[Site, Tensor]:
        return {site: logits for site, logits in self.tables.log_marginals().items() if site not in self.grids}

    def filtered(self) -> dict[str, Any]:
        return {}

    def _on_nodes(self, site: Site, values: Tensor, logits: Tensor, volumes: Tensor) -> OnNodes:
        """From tensors with (..., *plates, nodes) first."""
        latent, plates = self.grids[site].latent, len(site.plates)

        def shaped(tensor: Tensor, own: int) -> Tensor:
            end = tensor.dim() - own - 1
            sizes = batch_shape(site, tensor.shape[end - plates : end])
            return tensor.reshape((*tensor.shape[: end - plates], *sizes, *tensor.shape[end:]))

        return OnNodes(latent, shaped(values, len(shapes_of(latent)[1])), shaped(logits, 0), shaped(volumes, 0))

    def _as_written(self, site: Site, found: Any) -> Any:
        """With the groups back in the event, if the model has them there."""
        return found.to_event(self.own[site].event_rank - self.grids[site].latent.event_rank) if site.grid else found

    def _log_joints(self) -> list[Tensor]:
        """For each grid, the log-probabilities of its scope, of shape (*states, *plates)."""
        tables = self.tables
        if all(len(grid.scope) == 1 for grid in self.grids.values()):
            logs = tables.log_marginals()
            return [logs[site].movedim(-1, 0) for site in self.grids]
        probes = [
            Factor(grid.scope, site.plates, grid.volumes.new_zeros((1,) * (1 + grid.volumes.dim())))
            for site, grid in self.grids.items()
        ]
        weights = sweep_over([*probes, *tables.factors], tables.latents, tables.plate).backward(None)[0]
        return [own[0].log() for own in weights[: len(probes)]]

    def marginals(self) -> dict[str, Any]:
        tables, found = self.tables, {}
        for (site, grid), logs in zip(self.grids.items(), self._log_joints(), strict=True):
            scope, plates = len(grid.scope), len(site.plates)
            whole = (
                part.expand(*logs.shape[:scope], *part.shape[scope:]) for part in (grid.values, logs, grid.volumes)
            )
            found[site] = self._on_nodes(site, *(part.flatten(0, scope - 1).movedim(0, plates) for part in whole))
        if len(found) < len(tables.latents):
            found |= {site: distribution(site, logits) for site, logits in self.log_marginals().items()}
        return {site.name: self._as_written(site, found[site]) for site in tables.latents}

    def _at(self, site: Site, table: Tensor, scope: Sequence[Site], chosen: dict[Site, Tensor]) -> Tensor:
        sizes = [*(int(latent.num_states) for latent in scope), *(plate.size for plate in site.plates)]
        return look_up(table.expand(*sizes, *table.shape[len(sizes) :]), scope, site.plates, chosen)

    def _values(self, chosen: dict[Site, Tensor]) -> dict[str, Tensor]:
        found = values_of(chosen)
        for site, grid in self.grids.items():
            lead = chosen[site].shape[: chosen[site].dim() - len(site.plates)]
            found[site.name] = self._at(site, grid.values, grid.scope, chosen).reshape(
                (*lead, *sum(shapes_of(grid.latent), ()))
            )
        return found

    def _peaks(self) -> dict[Site, Tensor]:
        """The node of highest density, which is not that of highest probability."""
        densities = [
            Factor(grid.scope, site.plates, -grid.volumes[None].clamp(-700, 700)) for site, grid in self.grids.items()
        ]
        tables = Tables([*self.tables.factors, *densities], self.tables.latents, self.tables.plate)
        return tables.walk(lambda _, logits: logits.max(-1).indices, maximise=True)

    def best(self) -> dict[str, Tensor]:
        return self._values(self._peaks())

    def certainty(self) -> Tensor:
        tables, chosen = self.tables, self._peaks()
        held = [
            Factor(
                (site,),
                site.plates,
                torch.nn.functional.one_hot(states, int(site.num_states)).double().log().movedim(-1, 0)[None],
            )
            for site, states in chosen.items()
            if site not in self.grids
        ]
        both = (
            Tables(factors, tables.latents, tables.plate).factors
            for factors in ([*tables.factors, *held], tables.factors)
        )
        given, whole = (sweep_over(factors, tables.latents, tables.plate).pointwise[0] for factors in both)
        return given - whole

    def draw(self, count: int) -> dict[str, Tensor]:
        return self._values(self.tables.drawn(count))

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        """In the model's order, since a grid's place depends on the latents before it."""
        tables = self.tables
        chosen: dict[Site, Tensor] = {}
        for site, given, table in sweep_over(
            tables.factors, tables.latents, tables.plate, in_order=True
        ).conditionals():
            logits = look_up(table, given, site.plates, chosen)
            if site not in self.grids:
                chosen[site] = choose(self.own[site], logits)
                continue
            grid, plates = self.grids[site], len(site.plates)
            parts = (
                part.movedim(len(grid.scope) - 1, len(grid.scope) - 1 + plates) for part in (grid.values, grid.volumes)
            )
            values, volumes = (
                self._at(site, part, grid.scope[:-1], chosen) if grid.scope[:-1] else part for part in parts
            )
            found = self._on_nodes(site, values, logits.log_softmax(-1), volumes)
            states = found.nearest(choose(self.own[site], self._as_written(site, found)))
            lead = states.shape[: states.dim() - len(site.shape)]
            chosen[site] = states.reshape(
                (*(size for size in lead if size > 1), *(plate.size for plate in site.plates))
            )
        return {}
