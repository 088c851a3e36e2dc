"""The exact posterior of a chain at one value of the parameters."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..families.forms import IMPOSSIBLE
from ..kernels import threads
from ..kernels.trellis import Trellis
from ..program import Site, Variable
from .elimination import with_infinity
from .listed import Chooser, distribution, sample_states, values_of

if TYPE_CHECKING:
    from .chain import Chain


class Paths:
    """Answers by the model's own sites. Arrays of steps have the series end to end, and so differ from slots."""

    def __init__(self, chain: "Chain", arguments: tuple) -> None:
        self.chain, self.arguments, self.timeline, self.states = chain, arguments, chain.timeline, chain.states

    def _trellis(self, start: int = 0, maximise: bool = False) -> tuple[Trellis, np.ndarray]:
        return self.chain.lanes.trellis(self.arguments, start, threads.available(), maximise)

    @cached_property
    def _summed(self) -> tuple[Trellis, np.ndarray]:
        return self._trellis()

    def _digits(self, variable: Variable) -> Tensor:
        return self.states.now[variable.lags[0]]

    def _logs(self, shares: Tensor) -> dict[Variable, Tensor]:
        """From the probabilities of the joint states, along the last dimension, to each latent's logarithms."""
        found = dict.fromkeys(self.timeline.variables, shares)
        if len(self.states.now) > 1:
            found = {own: shares @ torch.nn.functional.one_hot(self._digits(own)).double() for own in found}
        # The division makes a certain state's probability exactly 1.
        return {variable: own.div_(own.sum(-1, keepdim=True)).log_() for variable, own in found.items()}

    def _smoothed(self) -> dict[Variable, Tensor]:
        return self._logs(
            self.chain.by_slot(self.chain.run(self.arguments, "shares").shares[0].T[self.chain.pieces.place])
        )

    @staticmethod
    def _distributions(logs: dict[Variable, Tensor]) -> dict[str, Any]:
        unrolled = {site: part for variable, own in logs.items() for site, part in variable.unrolled(own).items()}
        return {site.name: distribution(site, part, normalised=True) for site, part in unrolled.items()}

    def log_marginals(self) -> dict[Site, Tensor]:
        return {variable.site: logs for variable, logs in self._smoothed().items()}

    def marginals(self) -> dict[str, Any]:
        return self._distributions(self._smoothed())

    def _filtered(self) -> np.ndarray:
        """Log-probabilities of the joint states, given the steps so far."""
        trellis, split = self._summed
        return (split + (trellis.forward[0] - trellis.scores)[..., None]).reshape(len(split), -1)

    def filtered(self) -> dict[str, Any]:
        return self._distributions(self._logs(self.chain.by_slot(self._filtered()).exp_()))

    def one_step_ahead(self) -> Tensor:
        """log p(a step's observations | the earlier ones), of shape (starts, steps, *plates)."""
        base = self.chain.base[self.chain.pieces.place] if len(self.chain.base) > 1 else 0
        starts = range(len(self.arguments[0]))
        return with_infinity(torch.stack([self.chain.by_slot(self._trellis(at)[0].forward[1] + base) for at in starts]))

    def _chosen(self, joint: Tensor) -> dict[Site, Tensor]:
        """From joint states (..., steps, *plates) to the state of each of the model's latents."""
        lead = joint.dim() - 1 - len(self.timeline.plates)
        chosen: dict[Site, Tensor] = {}
        for variable in self.timeline.variables:
            chosen |= variable.unrolled(self._digits(variable)[joint], lead)
        return chosen

    def best(self) -> dict[str, Tensor]:
        trellis, split = self._trellis(maximise=True)
        path = trellis.best()[0]
        if self.states.inner > 1:
            path = path * self.states.inner + split[np.arange(len(path)), path].argmax(1)
        return values_of(self._chosen(self.chain.by_slot(path)))

    def certainty(self) -> Tensor:
        best = self._trellis(maximise=True)[0].best()[1]
        return self.chain.by_row(best - self.chain.run(self.arguments).pointwise[0])

    def _draw(self, last: Tensor) -> Tensor:
        """Joint states (draws, steps, *plates), given log-weights (draws, series, joint states) for the last step."""
        (trellis, split), inner = self._summed, self.states.inner
        ends = sample_states(last).T.numpy()
        paths = trellis.sample(ends // inner, torch.rand(len(split), len(last), dtype=torch.float64).numpy())
        if inner > 1:
            paths = (
                paths * inner + sample_states(torch.from_numpy(split[np.arange(len(split))[:, None], paths])).numpy()
            )
            paths[trellis.edges[1:] - 1] = ends
        return self.chain.by_slot(paths).movedim(-1, 0)

    def _last(self) -> Tensor:
        trellis, split = self._summed
        ends = trellis.edges[1:] - 1
        return torch.from_numpy(split[ends] + (trellis.forward[0][ends] - trellis.scores[ends])[..., None]).flatten(1)

    def draw(self, count: int) -> dict[str, Tensor]:
        return values_of(self._chosen(self._draw(self._last().expand(count, -1, -1))))

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        """Forwards in time, so that masking the end of a series leaves the rest exact."""
        timeline, chosen = self.timeline, {}
        by_step: dict[int, list[tuple[Site, Tensor]]] = {}
        for variable in timeline.variables:
            others = self._digits(variable) != torch.arange(int(variable.site.num_states))[:, None]
            for site, step in variable.members:
                if isinstance(step, int):
                    by_step.setdefault(step, []).append((site, others))

        def narrowed(past: Tensor, future: Tensor | float, step: int) -> Tensor:
            for site, others in by_step.get(step, ()):
                logits = (past + future)[..., None, :].masked_fill(others, IMPOSSIBLE).logsumexp(-1)
                chosen[site] = choose(site, with_infinity(logits))
                past = torch.where(others[chosen[site]], IMPOSSIBLE, past)
            return past

        if any(variable.starts_early for variable in timeline.variables):
            # The states inside one of Pyro's HMMs are no statement's, and are simply drawn.
            last = narrowed(self._last().view(-1, *timeline.sizes, self.chain.fused.states).squeeze(0), 0.0, 0)
            lead = last.shape[: max(last.dim() - 1 - len(timeline.plates) - (len(timeline.lengths) > 1), 0)]
            joint = self._draw(last.reshape(math.prod(lead), -1, last.shape[-1]))
            return self._chosen(joint.reshape((*lead, *joint.shape[1:]))) | chosen

        trellis, split = self._summed
        scores, kinds, logs = (
            self.chain.by_slot(split),
            self.chain.by_slot(trellis.kinds.astype(int)),
            torch.from_numpy(trellis.logs),
        )
        for first, length in zip(timeline.firsts.tolist(), timeline.lengths, strict=True):
            futures = [message := torch.zeros_like(scores[first, ..., 0])]
            for step in range(first + length - 1, first, -1):
                ahead = (scores[step].logsumexp(-1) + futures[-1]).log_softmax(-1)
                futures.append((logs[kinds[step]] + ahead[..., None, :]).logsumexp(-1))
            for step in range(first, first + length):
                past = ((message[..., None] + logs[kinds[step]]).logsumexp(-2)[..., None] + scores[step]).flatten(-2)
                past = narrowed(past, futures.pop().repeat_interleave(self.states.inner, -1), step)
                message = past.unflatten(-1, scores.shape[-2:]).logsumexp(-1).log_softmax(-1)
        return chosen
