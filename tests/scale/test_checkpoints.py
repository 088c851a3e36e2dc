"""A fit that dies goes on from its checkpoint."""

import time

import numpy as np
import pytest
from cases import abilities, counts, data, largest_difference, mixture, parts, priors, shrink

from pyro_em import FitWarning, checkpoints, fit, load
from pyro_em.em.loop import Climbs


class Died(Exception):
    pass


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "TIME_SHARE", float("inf"))
    return tmp_path / "fit.pt"


@pytest.fixture
def rounds(monkeypatch):
    """Counts them. After `rounds.append(None)` the fit dies in its fourth."""
    seen, advance = [], Climbs.advance

    def counted(*args):
        if seen[-4:-3] == [None]:
            seen.clear()
            raise Died
        seen.append(1)
        advance(*args)

    monkeypatch.setattr(Climbs, "advance", counted)
    return seen


@pytest.mark.parametrize(
    ("model", "options", "within"),
    [(mixture, {}, 1e-10), (mixture, {"batch_size": 300}, 1e-10), (counts, {"tol": 1e-10}, 1e-6)],
)
def test_it_resumes_to_the_same_answer_without_repeating_its_steps(model, options, within, path, rounds):
    arrays, options = data(model), options | {"seed": 0}
    expected, needed = fit(model, *arrays, **options), len(rounds)
    rounds.append(None)
    with pytest.raises(Died):
        fit(model, *arrays, checkpoint=path, **options)
    assert not load(path, model).converged and "checkpointed after" in load(path, model).status

    found = fit(model, *arrays, checkpoint=path, **options | {"seed": 1})
    assert largest_difference(found.params, expected.params) < within
    if model is mixture:
        assert len(rounds) == needed - 3
        assert np.allclose(found.history, expected.history, 0, 1e-7, equal_nan=True)
    assert load(path, model).converged and largest_difference(load(path, model).params, found.params) == 0
    assert largest_difference(fit(model, *arrays, checkpoint=path, **options).params, found.params) < 1e-12


def test_a_streamed_fit_goes_on_past_max_steps(path, monkeypatch):
    shrink(monkeypatch.setattr, sample=True)
    options = {"batches": parts(data(mixture), 3), "starts": 1}
    with pytest.warns(FitWarning, match="max_steps=2"):
        fit(mixture, checkpoint=path, max_steps=2, **options)
    assert "1500 rows" in str(load(path, mixture))
    found, expected = fit(mixture, checkpoint=path, **options), fit(mixture, **options)
    assert found.status == expected.status and largest_difference(found.params, expected.params) < 1e-10


@pytest.mark.parametrize("streamed", [False, True])
def test_a_fit_that_outgrows_its_grid_can_be_loaded_at_any_time(streamed, path, rounds, monkeypatch):
    if streamed:
        shrink(monkeypatch.setattr)
    options = {"batches": data(abilities, 200), "starts": 1, "checkpoint": path}
    rounds.append(None)
    with pytest.raises(Died):
        fit(abilities, **options)
    assert not load(path, abilities).converged
    found = fit(abilities, **options)
    assert found.converged and largest_difference(load(path, abilities).params, found.params) == 0


def test_a_file_that_is_not_this_fits_checkpoint_is_left_alone(path):
    (x,) = data(mixture)
    done, contents = fit(mixture, x, checkpoint=path), path.read_bytes()
    for model, values in (mixture, x[1:]), (priors, x[:, 0]):
        with pytest.raises(ValueError, match="another model, or of other data"):
            fit(model, values, checkpoint=path)
    with pytest.raises(ValueError, match="fixed values"):
        fit(mixture, x, init=done, fixed="loc", checkpoint=path)
    assert path.read_bytes() == contents
    done.save(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        fit(mixture, x, checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a saved fit"):
        fit(mixture, x, checkpoint=path)
    with pytest.raises(FileNotFoundError):
        fit(mixture, x, checkpoint=path.parent / "absent" / "fit.pt")


@pytest.mark.parametrize("inference", ["vae", "variational_em"])
def test_svi_goes_on_from_its_weights_and_its_schedule(inference, tmp_path):
    path, (y,), steps = tmp_path / "fit.pt", data(priors, 300), []

    def die(step):
        if step.step == 60:
            raise Died
        time.sleep(0.01)

    with pytest.raises(Died):
        fit(priors, y, inference=inference, checkpoint=path, callback=die, starts=1)
    kept = load(path, priors)
    assert "checkpointed after" in kept.status and kept.posterior()["z"].probs.shape == (300, 2)
    with pytest.raises(ValueError, match="other data"):
        fit(priors, y + 0.1, inference=inference, checkpoint=path)

    found = fit(priors, y, inference=inference, checkpoint=path, callback=lambda step: steps.append(step.step))
    assert found.converged and steps[0] == len(kept.history) + 1
    assert np.array_equal(found.history["elbo"][: len(kept.history)], kept.history["elbo"])
    assert largest_difference(found.params, fit(priors, y, seed=0).params) < 0.02
    again = fit(priors, y, inference=inference, checkpoint=path, callback=die)
    assert largest_difference(again.params, found.params) < 1e-12
