"""The general E-step: variable elimination in log space, for any enumerable model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..families.forms import IMPOSSIBLE, is_impossible
from ..program import Plate, Site
from .listed import Chooser, distribution, look_up, sample_states, values_of
from .schedule import Layout, Schedule, Step
from .terms import Factor, Forms, Sums, Term


def _aligned(tensor: Tensor, own: Layout, joint: Layout) -> Tensor:
    """A factor's tensor, with a dimension of size 1 for each of the joint's that it lacks."""
    if own == joint:
        return tensor
    present, sizes = {*own.scope, *own.plates}, iter(tensor.shape[1:])
    return tensor.reshape(
        len(tensor), *(next(sizes) if item in present else 1 for item in (*joint.scope, *joint.plates))
    )


class Sweep:
    """One pass of a schedule over some factors, by sums or by maxima."""

    def __init__(self, schedule: Schedule, factors: Sequence[Factor], maximise: bool = False) -> None:
        self.schedule = schedule
        self.joints: list[Tensor] = []
        self.values = [factor.log_density for factor in factors]
        self.starts = max(map(len, self.values))
        for step in schedule.steps:
            parts = [_aligned(self.values[index], schedule.layouts[index], step.joint) for index in step.inputs]
            joint = sum(parts[1:], parts[0]).expand(self.starts, *step.joint.sizes)
            self.joints.append(joint)
            if step.latent is None:
                dims = _dropped(step.joint, step.result)
                self.values.append(joint.sum(dims) if dims else joint)
            else:
                self.values.append((torch.amax if maximise else torch.logsumexp)(joint, _axis(step)))

    @property
    def pointwise(self) -> Tensor:
        """The log-likelihood of each row, with `IMPOSSIBLE` for minus infinity."""
        return self.values[-1].reshape(self.starts, -1)

    def backward(self, weights: Tensor | None) -> tuple[list[Tensor], dict[Site, Tensor]]:
        """The posterior weight of every entry of every factor, and the marginal of every latent, times the rows'."""
        schedule, total = self.schedule, self.values[-1]
        found: list[Tensor] = [total] * len(self.values)
        found[-1] = (total.new_ones(()) if weights is None else weights.view(total.shape[1:])).expand(total.shape)
        marginals = {}
        for position in reversed(range(len(schedule.steps))):
            step, joint = schedule.steps[position], self.joints[position]
            weight = _aligned(found[position - len(schedule.steps)], step.result, step.joint)
            if step.latent is None:
                weight = weight.expand(joint.shape)
            else:
                weight = weight * joint.softmax(_axis(step))
                marginals[step.latent] = _summed(weight, step.joint, Layout((step.latent,), step.joint.plates))
            for index in step.inputs:
                found[index] = _summed(weight, step.joint, schedule.layouts[index])
        return found, marginals

    def conditionals(self) -> list[tuple[Site, tuple[Site, ...], Tensor]]:
        """For the first start, each latent's log-weights (*given, *plates, states), after those that it is given."""
        steps = zip(self.schedule.steps, self.joints, strict=True)
        chain = [
            (step.latent, step.result.scope, joint.movedim(_axis(step), -1)[0]) for step, joint in steps if step.latent
        ]
        return chain[::-1]


def _axis(step: Step) -> int:
    return 1 + step.joint.scope.index(step.latent)


def _dropped(joint: Layout, own: Layout) -> list[int]:
    present = {*own.scope, *own.plates}
    return [axis for axis, item in enumerate((*joint.scope, *joint.plates), 1) if item not in present]


def _summed(tensor: Tensor, joint: Layout, own: Layout) -> Tensor:
    return tensor if own == joint else tensor.sum(_dropped(joint, own))


def with_infinity(log_density: Tensor) -> Tensor:
    """Minus infinity in place of the finite number that stands for it."""
    return log_density.masked_fill(is_impossible(log_density), -torch.inf)


def with_infinity_(log_density: Tensor) -> Tensor:
    """The same, in place."""
    return log_density.masked_fill_(is_impossible(log_density), -torch.inf)


def _rules_out(log_density: Tensor) -> bool:
    """Whether any entry may be impossible. Looking costs far less than a copy."""
    return not log_density.numel() or not log_density.amin() > -1e100


class Elimination:
    """The E-step for any set of terms."""

    description = "variable elimination in torch"
    all_in_kernel = False

    def __init__(self, terms: Sequence[Term], latents: Sequence[Site], plate: Plate | None, weights: Tensor | None):
        self.terms, self.latents, self.plate, self.weights = terms, latents, plate, weights
        self.schedule = Schedule([Layout(term.scope, term.plates) for term in terms], latents, plate)

    @property
    def seconds(self) -> float:
        return sum(term.seconds for term in self.terms)

    def describe(self, term: Term) -> str:
        return term.description

    def reweighted(self, weights: Tensor) -> "Elimination":
        return Elimination(self.terms, self.latents, self.plate, weights)

    def posterior(self, forms: Forms) -> "Tables":
        return Tables(self.factors(forms), self.latents, self.plate)

    def factors(self, forms: Forms, rows: int | None = None) -> list[Factor]:
        return [term.factor(forms) for term in self.terms]

    def pointwise(self, forms: Forms) -> Tensor:
        return with_infinity(Sweep(self.schedule, self.factors(forms)).pointwise)

    def expect(self, forms: Forms, extra: Sequence[Factor] = ()) -> Sums:
        factors = [*self.factors(forms), *extra]
        sweep = sweep_over(factors, self.latents, self.plate) if extra else Sweep(self.schedule, factors)
        found, _ = sweep.backward(self.weights)
        parts = [term.statistics(weight, forms) for term, weight in zip(self.terms, found, strict=False) if term.cells]
        pointwise = sweep.pointwise
        return Sums(with_infinity(pointwise.sum(1) if self.weights is None else pointwise @ self.weights), parts)


def sweep_over(
    factors: Sequence[Factor],
    latents: Sequence[Site],
    plate: Plate | None,
    maximise: bool = False,
    in_order: bool = False,
) -> Sweep:
    """Schedule some factors, and pass over them."""
    return Sweep(Schedule([Layout(*factor[:2]) for factor in factors], latents, plate, in_order), factors, maximise)


class Tables:
    """`Beliefs` from the factors of the joint density."""

    def __init__(self, factors: Sequence[Factor], latents: Sequence[Site], plate: Plate | None) -> None:
        self.factors = [
            factor._replace(log_density=own.clamp(min=IMPOSSIBLE)) if _rules_out(own := factor.log_density) else factor
            for factor in factors
        ]
        self.latents, self.plate = latents, plate

    def _sweep(self, maximise: bool = False) -> Sweep:
        return sweep_over(self.factors, self.latents, self.plate, maximise)

    @property
    def _lone(self) -> Tensor | None:
        """The log-weights (states, *plates) of the only latent, if one factor has them all: no sweep is then needed."""
        own = [(latent,) for latent in self.latents], [latent.plates for latent in self.latents]
        if len(self.factors) != 1 or ([self.factors[0].scope], [self.factors[0].plates]) != own:
            return None
        return self.factors[0].log_density[0].expand(Layout(*self.factors[0][:2]).sizes)

    def log_marginals(self) -> dict[Site, Tensor]:
        if (table := self._lone) is not None:
            logs = table.log_softmax(0)
            return {self.latents[0]: (with_infinity_(logs) if _rules_out(logs) else logs).movedim(0, -1)}
        sweep = self._sweep()
        chain = sweep.conditionals()
        marginals = sweep.backward(None)[1] if any(given for _, given, _ in chain) else {}
        return {
            latent: marginals[latent][0].movedim(0, -1).log() if given else with_infinity(table.log_softmax(-1))
            for latent, given, table in chain
        }

    def marginals(self) -> dict[str, Any]:
        found = self.log_marginals()
        return {latent.name: distribution(latent, found[latent], normalised=True) for latent in self.latents}

    def filtered(self) -> dict[str, Any]:
        return {}

    def walk(self, choose: Chooser, maximise: bool = False) -> dict[Site, Tensor]:
        if (table := self._lone) is not None:
            return {self.latents[0]: choose(self.latents[0], table.movedim(0, -1))}
        chosen: dict[Site, Tensor] = {}
        for latent, given, table in self._sweep(maximise).conditionals():
            chosen[latent] = choose(latent, look_up(table, given, latent.plates, chosen))
        return chosen

    def best(self) -> dict[str, Tensor]:
        return values_of(self.walk(lambda _, logits: logits.max(-1).indices, maximise=True))

    def certainty(self) -> Tensor:
        return (self._sweep(maximise=True).pointwise - self._sweep().pointwise)[0]

    def drawn(self, count: int) -> dict[Site, Tensor]:
        """Joint draws of the states."""

        def choose(latent: Site, logits: Tensor) -> Tensor:
            return sample_states(logits.expand(count, *logits.shape[-1 - len(latent.plates) :]))

        return self.walk(choose)

    def draw(self, count: int) -> dict[str, Tensor]:
        return values_of(self.drawn(count))
