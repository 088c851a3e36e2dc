"""The exact posterior of a model's latents at one value of the parameters."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from ..program import Site
from .listed import Chooser


class Beliefs(Protocol):
    """The posterior for one independent set of rows. Results by name have each site's own shape."""

    def log_marginals(self) -> dict[Site, Tensor]:
        """For each discrete latent of the engine, log-probabilities of shape (*plates, states)."""

    def marginals(self) -> dict[str, Any]:
        """The distribution of each latent on its own."""

    def filtered(self) -> dict[str, Any]:
        """The same for the latents of a chain, given only the observations up to their own step."""

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        """Choose the state of each latent in turn, from its log-weights given the choices so far."""

    def best(self) -> dict[str, Tensor]:
        """The jointly most probable values."""

    def certainty(self) -> Tensor:
        """For each row, the log-probability of its jointly most probable discrete states."""

    def draw(self, count: int) -> dict[str, Tensor]:
        """Joint draws, along a new first dimension."""


def _merged(answers: Iterable[dict]) -> dict:
    return {key: value for some in answers for key, value in some.items()}


class Posterior:
    """The answers of `Beliefs`, for all the sets of rows together."""

    def __init__(self, parts: Sequence[Beliefs]) -> None:
        self.parts = parts

    def log_marginals(self) -> dict[Site, Tensor]:
        return _merged(part.log_marginals() for part in self.parts)

    def marginals(self) -> dict[str, Any]:
        return _merged(part.marginals() for part in self.parts)

    def filtered(self) -> dict[str, Any]:
        return _merged(part.filtered() for part in self.parts)

    def walk(self, choose: Chooser) -> dict[Site, Tensor]:
        return _merged(part.walk(choose) for part in self.parts)

    def best(self) -> dict[str, Tensor]:
        return _merged(part.best() for part in self.parts)

    def draw(self, count: int) -> dict[str, Tensor]:
        return _merged(part.draw(count) for part in self.parts)
