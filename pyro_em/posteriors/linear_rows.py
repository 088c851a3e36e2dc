"""An affine function of each row of the data, from its values at a few made-up rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CHUNK = 2**17  # entries that are mapped at a time, so that they stay in cache
_CANDIDATES = 32  # rows, among which a typical one is sought


class LinearRows:
    """`probes` are a typical row of the blocks side by side, and that row with a step along each column."""

    def __init__(self, blocks: Sequence[Tensor]) -> None:
        # An outlier as the origin would cost every other row its digits.
        some = torch.cat([block[:: max(len(block) // _CANDIDATES, 1)] for block in blocks], 1)
        self.blocks, self.origin = blocks, some[(some - some.median(0).values).abs().sum(1).argmin()]
        # The function is exactly affine, so a step as long as any in the data loses the fewest digits.
        self.step = max(float(end.abs()) for block in blocks for end in block.aminmax()) or 1.0
        self.probes = self.origin + self.step * torch.eye(len(self.origin) + 1, dtype=torch.float64)[:, 1:]

    def mapped(self, values: Tensor, reduce: Callable[[Tensor], Tensor] = lambda some: some) -> Tensor:
        """From the values (starts, probes, width) to those of the rows, each passed through `reduce`."""
        first, slopes = values[:, :1], (values[:, 1:] - values[:, :1]) / self.step
        size, found = max(_CHUNK // (len(values) * max(values.shape[1:])), 256), []
        for parts in zip(*(block.split(size) for block in self.blocks), strict=True):
            rows = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)) - self.origin
            found.append(reduce((rows @ slopes).add_(first)))
        return torch.cat(found, 1)
