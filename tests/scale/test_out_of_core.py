"""Memory maps and batches give the fit in memory, or a clear refusal."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import (
    abilities,
    counts,
    data,
    factors,
    gammas,
    hmm,
    known_errors,
    largest_difference,
    levels,
    markov,
    mixture,
    parts,
    priors,
    raters,
    regression,
    shrink,
)
from pyro.contrib.autoname import scope
from pyro_em.models import gaussian_mixture
from torch.distributions import constraints
from torch.utils.data import DataLoader, TensorDataset

import pyro_em
from pyro_em import IntractableError, fit
from pyro_em.scale import chunks, reference, survey, table
from pyro_em.scaled import ScaledFit

STEPS = {"starts": 1, "accelerate": False, "tol": 0, "max_steps": 4, "seed": 0, "progress": False}
STATES = dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
pytestmark = pytest.mark.filterwarnings("ignore:the fit did not converge")


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch.setattr, sample=True)


@pytest.fixture
def on_disk(tmp_path):
    def write(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    return write


def assert_same(found, expected, within=1e-8):
    assert isinstance(found, ScaledFit)
    assert largest_difference(found.params, expected.params) < within
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=within)
    assert (found.num_params, found.bic) == (expected.num_params, pytest.approx(expected.bic))


@pytest.mark.parametrize("model", [mixture, priors, raters, regression, gammas, counts, hmm, markov, factors, levels])
def test_each_step_on_a_memory_map_is_the_step_in_memory(model, small, on_disk):
    arrays = data(model)
    found, expected = fit(model, *map(on_disk, arrays), **STEPS), fit(model, *arrays, **STEPS)
    assert_same(found, expected)
    assert np.allclose(found.history, expected.history, 0, 1e-7, equal_nan=True)


@pytest.mark.filterwarnings("ignore:the spread")
def test_all_the_chunks_move_to_a_finer_grid_together(small):
    arrays = data(abilities, 300)
    found, expected = fit(abilities, batches=parts(arrays, 3), starts=1), fit(abilities, *arrays, starts=1)
    assert found._stream.reference.level > fit(abilities, *arrays, **STEPS | {"max_steps": 0})._estimate.plan.level
    assert "by quadrature" in found.status and largest_difference(found.params, expected.params) < 1e-3
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=5e-3)


@pytest.mark.parametrize("most_anchors", [8192, 50])
def test_constants_that_differ_by_row(most_anchors, small, monkeypatch):
    monkeypatch.setattr(survey, "MOST_ANCHORS", most_anchors)
    arrays = data(known_errors)
    assert_same(fit(known_errors, batches=parts(arrays, 4), **STEPS), fit(known_errors, *arrays, **STEPS))


def test_the_default_search_on_a_large_file_is_the_one_in_memory(monkeypatch, on_disk):
    monkeypatch.setattr(pyro_em.scale.sources, "HELD_BYTES", 2**18)
    monkeypatch.setattr(reference, "CHUNK_BYTES", 2**18)
    x = data(mixture, 40_000)[0].astype(np.float32)
    assert_same(fit(mixture, on_disk(x), seed=1), fit(mixture, x, seed=1))


def test_initial_values_from_the_data_reach_the_same_maximum(small, on_disk):
    (x,) = data(mixture)
    found, expected = (fit(gaussian_mixture.model, each, seed=0, tol=1e-10) for each in (on_disk(x), x))
    assert_same(found, expected, 1e-5)


def test_no_more_than_a_chunk_is_read_at_once(small, on_disk, monkeypatch):
    sizes, read = [], chunks._read
    monkeypatch.setattr(chunks, "_read", lambda *args: sizes.append(len(args[1])) or read(*args))
    fit(mixture, on_disk(data(mixture)[0]), **STEPS)
    assert max(sizes) == 512


def test_weights_gaps_and_columns_in_memory_go_with_a_memory_map(small, on_disk):
    x, y = data(regression)
    y[::7], weights = np.nan, np.arange(len(y)) % 3
    found = fit(regression, on_disk(x), model_kwargs={"y": pd.Series(y)}, weights=on_disk(weights), **STEPS)
    assert_same(found, fit(regression, x, y, weights=weights, **STEPS))
    with pytest.raises(ValueError, match="had rows in `model_kwargs`"):
        found.posterior(x[:100])
    with pytest.raises(ValueError, match=r"holds -1.* in row 1001"):
        fit(regression, on_disk(x), y, weights=np.where(np.arange(len(y)) == 1001, -1, 1))
    with pytest.raises(ValueError, match="has shape"):
        fit(regression, on_disk(x), y, weights=weights[1:])


def test_a_copy_on_write_map_keeps_its_changes(small, on_disk):
    x = np.load(on_disk(data(mixture)[0]).filename, mmap_mode="c")
    x += 1
    assert_same(fit(mixture, x, **STEPS), fit(mixture, data(mixture)[0] + 1, **STEPS))


def test_a_shuffling_data_loader_and_uneven_batches(small):
    arrays = data(raters)
    expected = fit(raters, *arrays, **STEPS)
    loader = DataLoader(TensorDataset(*map(torch.tensor, arrays)), 256, shuffle=True)
    assert_same(fit(raters, batches=loader, **STEPS), expected)
    uneven = [tuple(array[first:last] for array in arrays) for first, last in [(0, 0), (0, 1), (1, 900), (900, None)]]
    assert_same(fit(raters, batches=uneven, **STEPS), expected)


def test_batches_that_fit_in_memory_give_an_ordinary_fit():
    (x,) = data(mixture)
    found, expected = fit(mixture, batches=np.array_split(x, 7), seed=0), fit(mixture, x, seed=0)
    assert largest_difference(found.params, expected.params) == 0
    assert torch.equal(found.predict()["z"], expected.predict()["z"])


def test_each_batch_is_coded_by_the_categories_of_the_first(small):
    def model(frame):
        loc = pyro.param("loc", torch.zeros(3))
        with pyro.plate("rows", len(frame)):
            pyro.sample("y", dist.Normal(loc[frame[:, 0]], 1.0), obs=frame[:, 1])

    frame = pd.DataFrame({"kind": list("abc") * 200 + list("bc") * 450, "y": data(priors)[0]})
    batches = [(frame[first : first + 300].astype({"kind": "category"}),) for first in range(0, 1500, 300)]
    assert np.allclose(fit(model, batches=batches).params["loc"], frame.groupby("kind")["y"].mean())
    with pytest.raises(ValueError, match="not among the categories"):
        fit(model, batches=batches[::-1])
    empty = [frame[:0].astype({"kind": "category"}), *batches, pd.DataFrame()]
    assert np.allclose(fit(model, batches=empty).params["loc"], frame.groupby("kind")["y"].mean())
    for odd in [*batches, batches[-1][0].assign(more=1.0)], [frame[:9].assign(kind=np.nan), *batches]:
        with pytest.raises(ValueError, match="cannot be coded as in the first"):
            fit(model, batches=odd)


def test_an_empty_first_batch_beside_a_constant(small):
    (y,) = data(priors)
    batches = [(some, np.zeros(5)) for some in np.split(y, [0, 700])]
    assert_same(fit(lambda y, shifts: priors(y + shifts.sum()), batches=batches, **STEPS), fit(priors, y, **STEPS))


def test_a_column_that_would_be_taken_for_another_is_refused():
    frame = pd.DataFrame(data(mixture)[0], columns=["a", "b"])
    with pytest.raises(ValueError, match="name them alike"):
        fit(mixture, batches=[frame[:700], frame[700:][["b", "a"]].rename(columns={"a": "A"})])


def test_gaps_in_lists_and_in_shuffled_integers(small):
    y = np.where(np.arange(1500) == 5, np.nan, data(priors)[0].round())
    expected, rng = fit(priors, y, **STEPS), np.random.default_rng(0)

    class Shuffled:
        def __iter__(self):
            return (pd.Series(some).astype("Int64") for some in np.split(rng.permutation(y), 5))

    listed = [None if np.isnan(value) else value for value in y.tolist()]
    for batches in Shuffled(), [listed[:700], listed[700:]]:
        assert_same(fit(priors, batches=batches, **STEPS), expected)


@pytest.mark.parametrize("model", [hmm, markov])
def test_series_of_different_lengths(model):
    (series,) = data(model)
    groups = series[:100], series[100:299, :4], series[299:, :5]

    def together(*groups):
        for number, group in enumerate(groups):
            with scope(prefix=str(number)):
                model(group)

    assert_same(fit(model, batches=groups, **STEPS), fit(together, *groups, **STEPS))


def one_series(y):
    pyro.sample("y", dist.DiscreteHMM(torch.zeros(2), pyro.param("move", torch.eye(2)), STATES), obs=y)


def time_first(y):
    with pyro.plate("series", y.shape[1]):
        one_series(y.T)


def autoregression(y):
    with pyro.plate("steps", len(y) - 1):
        pyro.sample("y", dist.Normal(pyro.param("slope", torch.tensor(0.0)) * y[:-1], 1.0), obs=y[1:])


def test_a_series_is_not_split_between_batches():
    y = data(hmm)[0][:40]
    for model, whole in (one_series, y.ravel()), (time_first, y), (autoregression, y.ravel()):
        with pytest.raises(IntractableError, match=r"site 'y' takes .* as one series"):
            fit(model, batches=np.array_split(whole, 3))
    assert_same(fit(one_series, batches=[y.ravel()], **STEPS), fit(one_series, y.ravel(), **STEPS))
    assert_same(fit(time_first, batches=[y.T[:, :9], y.T[:, 9:]], **STEPS), fit(time_first, y.T, **STEPS))
    padded = np.where(np.arange(6) < [[6], [4]], y[:2], np.nan)
    separate = fit(hmm, batches=[y[:1], y[1:2, :4]], **STEPS)
    assert separate.log_likelihood == pytest.approx(separate.score(padded))


@pytest.mark.filterwarnings("ignore:the fit is degenerate")
@pytest.mark.parametrize("whole_numbers", [False, True])
def test_a_collapsed_component_has_the_floor_of_the_fit_in_memory(whole_numbers, small, on_disk, monkeypatch):
    def model(y):
        loc, sd = pyro.param("loc", torch.zeros(2)), pyro.param("sd", torch.tensor([0.01, 9]), constraints.positive)
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(2) / 2))
            pyro.sample("y", dist.Normal(loc[z], sd[z]), obs=y)

    monkeypatch.setattr(reference, "CHUNK_BYTES", 2**17)
    monkeypatch.setattr(table, "SAMPLE_ROWS", 2048)
    rng = np.random.default_rng(0)
    y = (rng.normal(0, 9, 40_000) * rng.integers(2, size=40_000)).round(0 if whole_numbers else 2)
    y[::50] = np.nan if whole_numbers else 0
    found, expected = fit(model, on_disk(y), **STEPS), fit(model, y, **STEPS)
    assert "degenerate" in found.status
    assert_same(found, expected, 1e-6)


def test_what_a_fit_by_parts_answers(small, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_em.scaled.CHUNK_BYTES", 2**13)
    for model in mixture, counts:
        arrays = data(model)
        expected = fit(model, *arrays, seed=0)
        found = fit(model, *map(on_disk, arrays), init=expected, starts=1)
        few = [array[:9] for array in arrays]
        assert torch.allclose(found.score(pointwise=True), expected.score(pointwise=True), atol=1e-4)
        assert found.score(*few) == pytest.approx(expected.score(*few), abs=1e-4)
        assert torch.allclose(found.posterior(*few)["z"].probs, expected.posterior(*few)["z"].probs, atol=1e-4)
        assert torch.equal(found.predict(*few)["z"], expected.predict(*few)["z"])
        assert torch.equal(found.predict()["z"], expected.predict()["z"])
        backwards = [on_disk(array[::-1]) for array in arrays]
        assert torch.equal(found.predict(*backwards)["z"], expected.predict()["z"].flip(0))
        assert found.score(*backwards) == pytest.approx(found.log_likelihood, abs=1e-8)
        assert largest_difference(found.standard_errors, expected.standard_errors) < 1e-5
        assert f"{expected.log_likelihood:.3f}, 1500 rows" in str(found)
    drawn, wanted = found.to_arviz(50), expected.to_arviz(50)
    assert np.allclose(drawn.posterior["level"], wanted.posterior["level"], atol=1e-4)
    assert not {"observed_data", "constant_data", "log_likelihood"} & set(drawn)

    found.save(tmp_path / "fit.pt")
    loaded = pyro_em.load(tmp_path / "fit.pt", counts)
    assert (str(loaded), loaded.bic, loaded.score(*few)) == (str(found), found.bic, found.score(*few))
    refused = [
        *(getattr(each, name) for each in (found, loaded) for name in ("posterior", "sample", "bound")),
        lambda: found.icl,
        lambda: pyro_em.plots.responsibilities(found),
        lambda: found.errors("sandwich"),
        lambda: found.to_arviz(method="bootstrap"),
        lambda: pyro_em.compare({"one": found, "two": expected}),
        lambda: loaded.standard_errors,
        loaded.predict,
        lambda: loaded.score(pointwise=True),
    ]
    for call in refused:
        with pytest.raises(ValueError, match="a part at a time"):
            call()


def normal(change=lambda y: y, loc=lambda y: pyro.param("loc", torch.tensor(0.5))):
    def model(y):
        centre = loc(y)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(centre, pyro.param("sd", lambda: y.std())), obs=change(y))

    return model


def below_the_least(y):
    return pyro.param("loc", torch.tensor(-20.0), constraint=constraints.less_than(y.min()))


def test_bounds_that_are_constants_are_kept(small, on_disk):
    model, (y,) = normal(loc=lambda y: below_the_least(torch.tensor(-3.0))), data(priors)
    options = STEPS | {"init": {"sd": 1.0}}
    assert_same(fit(model, on_disk(y), **options), fit(model, y, **options))


def tied(y):
    z = pyro.sample("z", dist.Bernoulli(0.5))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.param("loc", torch.tensor(0.0)) + z, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (normal(lambda y: y - y.mean()), {}, "site 'y'.*depends on the other rows"),
        (normal(lambda y: y - y.roll(1)), {}, "depends on the other rows"),
        (normal(lambda y: y - torch.arange(len(y))), {}, "position"),
        (normal(lambda y: y / y.max().clamp(min=50)), {}, "depends on the other rows"),
        (normal(loc=lambda y: pyro.sample("loc", dist.Normal(y.mean(), 1.0))), {}, "prior.*computed from the data"),
        (normal(loc=below_the_least), {}, "constraint of 'loc' is computed from the data"),
        (normal(), {"fixed": "sd"}, "'sd' is fixed at a value that is computed"),
        (normal(loc=lambda y: pyro.param("loc", torch.zeros(len(y)))), {}, "number of rows"),
        (tied, {}, "tied together|independent rows"),
    ],
)
def test_a_model_whose_meaning_would_change_is_refused(model, options, message, small, on_disk):
    (y,) = data(priors)
    y[1001] = 100
    for args, more in [((on_disk(y),), {}), ((), {"batches": parts([y], 3)})]:
        with pytest.raises((ValueError, IntractableError), match=message):
            fit(model, *args, **more, **options)


def test_groups_that_may_straddle_the_batches_are_refused():
    def model(group, y):
        with pyro.plate("groups", 10):
            effect = pyro.sample("effect", dist.Normal(0.0, pyro.param("sd", torch.tensor(1.0))))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    with pytest.raises(IntractableError, match="tied together"):
        fit(model, batches=parts([np.arange(1500) % 10, *data(priors)], 3))


def test_data_that_every_batch_would_count_again_is_refused():
    def model(y, others):
        loc = pyro.param("loc", torch.tensor(0.0))
        for name, values in (("y", y), ("others", others)):
            with pyro.plate(name + "_rows", len(values)):
                pyro.sample(name, dist.Normal(loc, 1.0), obs=values)

    with pytest.raises(ValueError, match=r"'others'.*counted again"):
        fit(model, batches=parts(data(priors), 3), model_kwargs={"others": np.ones(5)})


def test_bad_batches_are_refused(small):
    batches = parts(data(mixture), 5)

    class Noisy:
        def __iter__(self):
            return ((x + torch.randn(()).item(),) for (x,) in batches)

    for options, message in [
        ({"batches": iter(batches)}, "read only once"),
        ({"batches": Noisy()}, "differs from one pass to the next"),
        ({"batches": []}, "no rows"),
        ({"batches": DataLoader(data(mixture)[0], 400, drop_last=True)}, "leave rows out"),
        ({"batches": [*batches, "part_5.npy"]}, "row 1500 holds no array"),
        ({"batches": batches[0][0]}, "is a ndarray"),
        ({"batches": batches, "weights": np.ones(1500)}, "poutine.scale"),
        ({"batches": batches, "distributed": True}, "init_process_group"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit(mixture, **options)
    with pytest.raises(ValueError, match="not both"):
        fit(mixture, batches[0][0], batches=batches)
    batches[3][0][11] = np.inf
    with pytest.raises(ValueError, match="site 'x': row 911 holds"):
        fit(mixture, batches=batches)
