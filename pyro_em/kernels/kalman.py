"""A square-root information filter and smoother (Paige and Saunders), whose covariances cannot lose their sign.

At each step the log-density gains −½ ‖slopes · u + residuals‖² in a window u of latents, of which the first `out` are
never needed again. Entry `out + a` of one window is entry `carry[a]` of the next. The step's lines are stacked under
what is known, and made triangular: root · u = target then holds up to unit noise, given the observations so far.

Once the same lines give the same root, its reflections are reused, and a step costs only its mean.
Series lie end to end, and `edges` has the first step of each, then the end.
"""

import math
from typing import Any

from .rows import inner_kernel, kernel

_SETTLED = 4e-15


@inner_kernel
def _reflect(vector: Any, first: int, count: int, target: Any) -> None:
    total = 0.0
    for i in range(first, count):
        total += vector[i] * target[i]
    for i in range(first, count):
        target[i] -= total * vector[i]


@inner_kernel
def _factorise(columns: Any, count: int, root: Any, signs: Any) -> float:
    """Householder's QR of `count` lines, held by column. The reflections take their place. Returns log det root."""
    size, volume = len(root), 0.0
    for j in range(size):
        own, squares = columns[j], 0.0
        for i in range(j, count):
            squares += own[i] * own[i]
        length = math.sqrt(squares)
        signs[j] = -1.0 if own[j] > 0 else 1.0
        factor = 1 / math.sqrt(squares + length * abs(own[j]))
        own[j] -= signs[j] * length
        for i in range(j, count):
            own[i] *= factor
        root[j, j], volume = length, volume + math.log(length)
        for k in range(size):
            if k > j:
                _reflect(own, j, count, columns[k])
                root[j, k] = signs[j] * columns[k, j]
            elif k < j:
                root[j, k] = 0.0
    return volume


@inner_kernel
def _settled(now: Any, before: Any, first: int, root: bool) -> bool:
    """Whether two matrices agree from line and column `first` on."""
    for i in range(first, len(now)):
        for j in range(i, len(now)):
            size = abs(now[i, j]) + now[j, j] if root else math.sqrt(now[i, i] * now[j, j])
            if not abs(now[i, j] - before[i, j]) <= _SETTLED * size:
                return False
    return True


@kernel
def filter_forward(
    slopes: Any,  # (steps or 1, lines, window)
    residuals: Any,  # (steps, lines)
    scales: Any,  # (steps, lines): the square root of each line's weight
    repeats: Any,  # (steps,): whether the slopes and scales are those of the step before
    edges: Any,
    carry: Any,
    roots: Any,  # out, (steps, window, window): written only at the steps that `which` names
    which: Any,  # out, (steps,)
    targets: Any,  # out, (steps, window)
    terms: Any,  # out, (steps,): the log-likelihood of each step given the earlier ones, but for constants
    scratch: Any,  # (window + 2, window + lines)
) -> None:
    """Filter each series."""
    size, kept = roots.shape[1], len(carry)
    out, right, signs = size - kept, scratch[size], scratch[size + 1]
    for series in range(len(edges) - 1):
        steady, volume, earlier, later = False, 0.0, 0.0, 0.0
        for step in range(edges[series], edges[series + 1]):
            count = kept if step > edges[series] else 0
            steady = steady and repeats[step]
            for a in range(count):
                right[a] = targets[step - 1, out + a]
                for j in range(0 if steady else size):
                    scratch[j, a] = 0.0
                for b in range(0 if steady else kept):
                    scratch[carry[b], a] = roots[which[step - 1], out + a, out + b]
            for line in range(residuals.shape[1]):
                if scales[step, line] != 0:
                    right[count] = -scales[step, line] * residuals[step, line]
                    for j in range(0 if steady else size):
                        scratch[j, count] = scales[step, line] * slopes[min(step, len(slopes) - 1), line, j]
                    count += 1
            earlier = later
            which[step] = which[step - 1] if steady else step
            if not steady:
                volume, later = _factorise(scratch, count, roots[step], signs), 0.0
                for j in range(out, size):
                    later += math.log(roots[step, j, j])
                steady = step > edges[series] and _settled(roots[step], roots[which[step - 1]], out, True)
            for j in range(size):
                _reflect(scratch[j], j, count, right)
                targets[step, j] = signs[j] * right[j]
            terms[step] = earlier - volume
            for i in range(size, count):
                terms[step] -= 0.5 * right[i] * right[i]


@kernel
def smooth_means(roots: Any, which: Any, edges: Any, carry: Any, targets: Any) -> None:
    """Turn `targets` into the smoothed means of the windows; with unit noise added first, into a joint draw."""
    size = roots.shape[1]
    for series in range(len(edges) - 1):
        for step in range(edges[series + 1] - 1, edges[series] - 1, -1):
            root, own = roots[which[step]], targets[step]
            out = size if step == edges[series + 1] - 1 else size - len(carry)
            for a in range(size - out):
                own[out + a] = targets[step + 1, carry[a]]
            for i in range(out - 1, -1, -1):
                total = own[i]
                for j in range(size - 1, i, -1):
                    total -= root[i, j] * own[j]
                own[i] = total / root[i, i]


@kernel
def smooth_covariances(roots: Any, which: Any, edges: Any, carry: Any, covariances: Any, places: Any) -> int:
    """List the distinct smoothed covariances of the windows, and each step's place among them. Returns their number."""
    size, count = roots.shape[1], 0
    for series in range(len(edges) - 1):
        steady = False
        for step in range(edges[series + 1] - 1, edges[series] - 1, -1):
            last = step == edges[series + 1] - 1
            if steady and which[step] == which[step + 1]:
                places[step] = places[step + 1]
                continue
            root, own, out = roots[which[step]], covariances[count], size if last else size - len(carry)
            for a in range(size - out):
                for b in range(size - out):
                    own[out + a, out + b] = covariances[places[step + 1], carry[a], carry[b]]
            for i in range(out - 1, -1, -1):
                for k in range(size - 1, i - 1, -1):
                    total = 1 / root[i, i] if k == i else 0.0
                    for j in range(i + 1, size):
                        total -= root[i, j] * own[j, k]
                    own[i, k] = own[k, i] = total / root[i, i]
            steady = not last and which[step] == which[step + 1] and _settled(own, covariances[count - 1], 0, False)
            places[step], count = count, count + 1
    return count
