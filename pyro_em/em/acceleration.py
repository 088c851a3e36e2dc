"""Anderson acceleration with damping: from the last few steps, a jump toward where EM is heading.

EM moves θ by a residual r(θ), which is 0 at the maximum. The remembered changes ΔX of θ and ΔR of r give a linear
model of r, and the jump goes to that model's zero:

    γ = argmin ‖r − γ ΔR‖² + damping² Σ_i ageing^i γ_i² ‖ΔX_i‖²        θ′ = θ + r − γ (ΔX + ΔR)
"""

import numpy as np

MEMORY = 8
_AGEING = 3.0  # older steps were taken further from here, where the map bends
_FIRST_DAMPING, _LEAST_DAMPING = 0.1, 1e-7


class Anderson:
    """The memory of each lane, newest first, in the plan's chart. Methods take the lanes that they act on."""

    def __init__(self, points: np.ndarray, residuals: np.ndarray) -> None:
        self.point, self.residual = points.copy(), residuals.copy()
        self.changes = np.zeros((len(points), 2, MEMORY, points.shape[1]))  # ΔX and ΔR
        self.damping = np.full(len(points), _FIRST_DAMPING)
        self._ages = _AGEING ** np.arange(MEMORY)

    def jump(self, lanes: np.ndarray, metric: np.ndarray) -> np.ndarray:
        """What to add to θ + r."""
        changes, residual = self.changes[lanes], self.residual[lanes] * metric
        moves, bends = changes[:, 0] * metric, changes[:, 1] * metric
        gram = np.einsum("sip,sjp->sij", bends, bends)
        diagonal = np.einsum("sii->si", gram)
        diagonal += self.damping[lanes, None] ** 2 * self._ages * np.einsum("sip,sip->si", moves, moves)
        diagonal += 1e-12 * diagonal + (diagonal == 0)
        try:
            gamma = np.linalg.solve(gram, np.einsum("sip,sp->si", bends, residual)[..., None])[..., 0]
        except np.linalg.LinAlgError:  # the products underflowed
            return np.zeros_like(residual)
        extra = -np.einsum("si,skip->sp", gamma, changes)
        # Near a saddle the zero lies behind; the way up is as far ahead.
        behind = np.einsum("sp,sp->s", extra * metric + residual, residual) < 0
        return np.where(behind[:, None], -extra, extra)

    def remember(self, lanes: np.ndarray, points: np.ndarray, residuals: np.ndarray, metric: np.ndarray) -> np.ndarray:
        """Note a move. Returns ‖ΔX‖ / ‖ΔR‖, which is 1 / (1 − rate of convergence) along it."""
        change = np.stack([points - self.point[lanes], residuals - self.residual[lanes]], 1)
        self.changes[lanes] = np.concatenate([change[:, :, None], self.changes[lanes, :, :-1]], 2)
        self.point[lanes], self.residual[lanes] = points, residuals
        lengths = np.einsum("skp,skp,p->ks", change, change, metric * metric)
        return np.sqrt(lengths[0] / np.maximum(lengths[1], 1e-16 * lengths[0] + 1e-300))

    def judge(self, lane: int, gained: bool) -> None:
        """Jump further after a success; after a failure less far, and without the older steps."""
        if gained:
            self.damping[lane] = max(self.damping[lane] / 4, _LEAST_DAMPING)
        else:
            self.damping[lane] = min(max(self.damping[lane], 1e-4) * 3, 1.0)
            self.changes[lane, :, int(self.changes[lane, 0].any(1).sum()) // 2 :] = 0
