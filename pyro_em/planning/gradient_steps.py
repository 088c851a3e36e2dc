"""Ways up that need no Hessian: for many coordinates, and for kinks. Each returns the new point and its gain."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

Objective = Callable[[Tensor], Tensor]  # (starts, size) to (starts,), each start on its own


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, free: Tensor, result: Tensor, pull_back: Callable[[Tensor], Tensor]) -> Tensor:
        context.pull_back = pull_back
        return result.clone()

    @staticmethod
    def backward(context: Any, direction: Tensor) -> tuple:
        return context.pull_back(direction), None, None


def with_derivatives(
    free: Tensor, value: Tensor, gradient: Callable[[], Tensor], times: Callable[[Tensor], Tensor]
) -> Tensor:
    """An objective's value at `free`, which autograd can differentiate twice although it has no graph.

    `times` gives the Hessian's product with a direction.
    """
    return _Known.apply(free, value, lambda weight: weight[:, None] * _Known.apply(free, gradient(), times))


def gradient_of(output: Tensor, free: Tensor, create_graph: bool = False) -> Tensor:
    """The gradient of a sum, with zeros where there is none, or where it overflowed. The graph is kept."""
    if not output.requires_grad:
        return torch.zeros_like(free)
    options: dict[str, Any] = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    (gradient,) = torch.autograd.grad(total := output.sum(), free, **options)
    if gradient.isnan().any():
        with _finite_slopes(total):
            (gradient,) = torch.autograd.grad(total, free, **options)
    return gradient.nan_to_num(0, 0, 0)


def _finite_slopes(output: Tensor) -> ExitStack:
    """An infinite slope times a weight or a covariate of 0 is NaN. Stop it where it arises, before the sums."""

    def defined(slopes: tuple, _: tuple) -> tuple:
        return tuple(slope if slope is None else slope.masked_fill(~slope.isfinite(), 0) for slope in slopes)

    pending, seen, hooks = [output.grad_fn], set(), ExitStack()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            hooks.enter_context(node.register_hook(defined))
            pending += [earlier for earlier, _ in node.next_functions]
    return hooks


def hessian_times(objective: Objective, free: Tensor, gradient: Tensor, direction: Tensor) -> Tensor:
    """The Hessian's product with a direction, from a gradient that has its graph.

    A second derivative overflows long before the first, as 1 / x² does at a grid's last nodes. It is then a difference.
    """
    if not gradient.requires_grad:
        return torch.zeros_like(free)
    # Given the direction as `grad_outputs`, torch would import SymPy.
    product = torch.autograd.grad((gradient * direction).sum(), free, retain_graph=True, materialize_grads=True)[0]
    free, gradient, moved = free.detach(), gradient.detach(), direction != 0
    if (lost := (~product.isfinite() & moved & (gradient != 0)).any(1, keepdim=True)).any():
        length = 1e-6 * ((free.abs() + 1) / direction.abs()).amin(1, keepdim=True)
        beside = value_and_gradient(objective, torch.where(lost, free + length * direction, free))[1]
        product = torch.where(lost, (beside - gradient) / length, product)
    return product.nan_to_num(0, 0, 0)


def value_and_gradient(objective: Objective, free: Tensor) -> tuple[Tensor, Tensor]:
    """For each start."""
    with torch.enable_grad():
        value = objective(free := free.detach().requires_grad_())
        return value.detach(), gradient_of(value, free)


def by_signs(objective: Objective, free: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Rprop: each coordinate has its own step, which grows while its gradient keeps its sign."""
    first, gradient = value_and_gradient(objective, free)
    best, top, signs = free, first, gradient.sign()
    lengths = 0.1 / gradient.abs().clamp(min=1 / (free.abs() + 1))  # a tenth of a nat
    for _ in range(iterations):
        trial = free + signs * lengths
        value, gradient = value_and_gradient(objective, trial)
        valid, better = value.isfinite()[:, None], (value > top) & value.isfinite()
        best, top = torch.where(better[:, None], trial, best), torch.where(better, value, top)
        turn = torch.where(valid, gradient.sign() * signs, -1)
        lengths = lengths * torch.where(turn > 0, 1.5, torch.where(turn < 0, 0.4, 1.0))
        free, signs = torch.where(valid, trial, free), torch.where(valid, gradient.sign() * (turn >= 0), signs)
        if (gradient.abs() * lengths).max() < 1e-10:
            break
    return best, (top - first).nan_to_num(0, 0, 0)


def quasi_newton(objective: Objective, free: Tensor, iterations: int, tol: float = 1e-13) -> tuple[Tensor, Tensor]:
    """L-BFGS on the sum over the starts; a start that it leaves worse off stays where it was."""
    from scipy.optimize import minimize

    before, units = objective(free), units_of(objective, free)

    def point(flat: Any) -> Tensor:
        return free + units * torch.from_numpy(flat).view(free.shape)

    def loss(flat: Any) -> tuple[float, Any]:
        value, gradient = value_and_gradient(objective, point(flat))
        change = torch.where(before.isfinite(), value - before, 0).sum()
        # The line search needs a finite value to retreat from.
        return -float(change.nan_to_num(-1e10, -1e10, -1e10)), -(gradient * units).flatten().numpy()

    options = {"maxiter": iterations, "ftol": tol, "gtol": 0, "maxcor": 30}
    trial = point(minimize(loss, free.new_zeros(free.numel()).numpy(), jac=True, method="L-BFGS-B", options=options).x)
    gain = objective(trial) - before
    return torch.where(gain[:, None] > 0, trial, free), torch.where(gain > 0, gain, 0)


def units_of(objective: Objective, free: Tensor) -> Tensor:
    """Lengths that even out the Hessian's rows, from a few products with random signs (Ruiz's equilibration)."""
    generator, units = torch.Generator().manual_seed(0), torch.ones_like(free)
    with torch.enable_grad():
        free = free.detach().requires_grad_()
        gradient = gradient_of(objective(free), free, create_graph=True)
        for _ in range(4):
            probes = [units * torch.randn(free.shape, dtype=free.dtype, generator=generator).sign() for _ in range(4)]
            products = torch.stack([hessian_times(objective, free, gradient, probe) for probe in probes])
            size = (products * units).square().mean(0).sqrt()
            units = torch.where(size > 1e-12 * size.amax(1, keepdim=True), units * size.rsqrt(), units)
    return units
