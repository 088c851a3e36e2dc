"""The row kernel's pass in torch, for rows that lie on an accelerator. Its statistics are matrix products."""

import numpy as np
import torch
from torch import Tensor

from ..kernels import Design, Pass
from ..kernels.rows import IMPOSSIBLE
from .elimination import with_infinity

_BLOCK_ENTRIES = 2**25  # in the features and the scores of one block of rows


class DeviceDesign:
    """Stands in for a `Design`, so that an engine keeps its own code and that of the families.

    A pass sends the natural parameters, queues all its work, and waits once, for the sums.
    """

    def __init__(self, design: Design, device: torch.device) -> None:
        self.rows, self.padded, self.features, self.device = design.rows, design.padded, design.features, device

        def by_row(tiles: np.ndarray) -> Tensor:
            return torch.from_numpy(tiles).transpose(1, 2).flatten(0, 1)[: self.rows].contiguous().to(device)

        self.columns, self.codes = by_row(design.columns), by_row(design.codes.astype(np.int64))
        self.left, self.right = torch.from_numpy(design.pairs[: self.features].astype(np.int64)).to(device).unbind(1)
        self.weights = torch.from_numpy(design.weights[: self.rows]).to(device) if len(design.weights) else None

    def run(
        self,
        natural: np.ndarray,
        table: np.ndarray | None,
        offsets: np.ndarray | None,
        threads: int,
        wanted: tuple[str, ...] = ("sums",),
        rows: int | None = None,
    ) -> Pass:
        """As `Design.run`."""
        table = np.empty((*natural.shape[:2], 0)) if table is None else table
        sent = [None if part is None else torch.from_numpy(part).to(self.device) for part in (natural, table, offsets)]
        found = self.queue(*sent, wanted, self.rows if rows is None else rows)  # type: ignore[arg-type, call-arg]
        flat = torch.cat([part.flatten() for part in found]).cpu().split([part.numel() for part in found])
        likelihood, sums, counts, scores, shares, pointwise = (
            some.view(part.shape) for some, part in zip(flat, found, strict=True)
        )
        results = with_infinity(likelihood), sums, counts, with_infinity(scores), shares, with_infinity(pointwise)
        return Pass(*(part.numpy() for part in results))

    def queue(
        self, natural: Tensor, table: Tensor, offsets: Tensor | None, wanted: tuple[str, ...], rows: int
    ) -> list[Tensor]:
        """The fields of a `Pass`, on the device. Nothing here reads a value, so nothing waits for the device."""
        starts, states, _ = natural.shape
        natural, table = (
            natural.clamp(min=IMPOSSIBLE).flatten(0, 1),
            table.clamp(min=IMPOSSIBLE).flatten(0, 1).T.contiguous(),
        )
        likelihood, sums, counts = natural.new_zeros(starts), torch.zeros_like(natural), torch.zeros_like(table)
        kept: dict[str, list[Tensor]] = {"scores": [], "shares": [], "pointwise": []}
        size = max(_BLOCK_ENTRIES // (3 * self.features + 4 * starts * states), 1)
        for block in (slice(first, min(first + size, rows)) for first in range(0, rows, size)):
            columns, codes = self.columns[block], self.codes[block]
            features = columns[:, self.left].mul_(columns[:, self.right])
            scores = features @ natural.T
            if codes.shape[1]:
                scores += torch.nn.functional.embedding_bag(codes, table, mode="sum")
            scores = scores.view(-1, starts, states)
            if offsets is not None:
                scores += offsets[..., block].permute(2, 0, 1).clamp(min=IMPOSSIBLE)
            pointwise, shares = scores.logsumexp(2), scores.softmax(2)
            if self.weights is not None:
                shares *= self.weights[block, None, None]
            likelihood += pointwise.sum(0) if self.weights is None else self.weights[block] @ pointwise
            if "sums" in wanted:
                sums.addmm_(shares.flatten(1).T, features)
                for code in codes.unbind(1):
                    counts.index_add_(0, code, shares.flatten(1))
            for name, part in zip(kept, (scores, shares, pointwise), strict=True):
                kept[name] += [part] * (name in wanted)
        by_row = [torch.cat(parts).movedim(0, -1) if parts else natural.new_empty(0, 0) for parts in kept.values()]
        return [likelihood, sums.view(starts, states, -1), counts.T.reshape(starts, states, len(table)), *by_row]
