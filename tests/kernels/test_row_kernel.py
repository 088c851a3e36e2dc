import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from pyro_em.kernels import Design
from pyro_em.kernels.checksum import checksum


@pytest.mark.parametrize("seed", range(20))
def test_a_pass_equals_numpy(seed):
    rng = np.random.default_rng(seed)
    rows, width, items = rng.choice([1, 31, 32, 700, 9000]), rng.integers(0, 5), rng.integers(0, 4)
    starts, states = rng.integers(1, 4), rng.integers(1, 12)
    x, codes = rng.normal(size=(rows, width)), rng.integers(0, 5, size=(rows, items))
    pairs, weights = rng.integers(0, width + 1, size=(rng.integers(1, 11), 2)), rng.random(rows) if seed % 2 else None
    design = Design(rows, width + 1, items, pairs, weights)
    design.fill(design.columns, 1, x)
    design.fill(design.codes, 0, codes)
    size = rng.choice([0.1, 100])
    natural, table = size * rng.normal(size=(starts, states, len(pairs))), rng.normal(size=(starts, states, 5))
    offsets = rng.normal(size=(starts, states, design.padded))
    offsets[:, 1:2, ::3] = -np.inf
    done = design.run(natural, table, offsets, 2, ("sums", "scores", "shares", "pointwise"))

    columns, one_hot = np.c_[np.ones(rows), x], (codes[..., None] == np.arange(5)).sum(1)
    features = columns[:, pairs[:, 0]] * columns[:, pairs[:, 1]]
    scores = natural @ features.T + table @ one_hot.T + offsets[..., :rows]
    weights = np.ones(rows) if weights is None else weights
    shares = softmax(scores, 1) * weights
    found = done.scores, done.shares, done.pointwise, done.log_likelihood, done.sums, done.counts
    expected = scores, shares, logsumexp(scores, 1), logsumexp(scores, 1) @ weights, shares @ features, shares @ one_hot
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-11)


def test_the_checksum_sees_order_signs_and_offsetting_changes():
    x = np.arange(3000) % 7
    swapped, offsetting = x.copy(), x.copy()
    swapped[[10, 11]] = x[[11, 10]]
    offsetting[:3] += [1, -2, 1]
    signs = np.where(np.arange(3000) < 2, -1.0, 1.0)
    arrays = x, swapped, offsetting, x + 1.0, (x + 1.0) * signs, x[::-1]
    assert len({checksum(array, 2) for array in arrays}) == len(arrays)
    assert checksum(x.copy(), 1) == checksum(x, 2)
