import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro_em.models import heights
from pyro_em.models.vae import VAE
from scipy import stats
from torch.distributions import constraints
from torch.testing import assert_close

import pyro_em

X = np.random.default_rng(0).normal([162.0, 178.0], 6.0, (30, 2)).ravel()
NEW = [150.0, 170.0, 181.0]


def fit(model, *args, **options):
    with warnings.catch_warnings(action="ignore", category=pyro_em.FitWarning):  # brief runs of SVI do not converge
        return pyro_em.fit(model, *args, seed=0, progress=False, starts=1, **options)


def answers(fitted, *args):
    means = {name: q.probs if hasattr(q, "probs") else q.mean for name, q in fitted.posterior(*args).items()}
    return fitted.params, fitted.score(*args), means


def assert_same(loaded, fitted, *args):
    assert_close(answers(loaded), answers(fitted), rtol=1e-12, atol=0)
    assert_close(answers(loaded, *args), answers(fitted, *args), rtol=1e-12, atol=0)
    assert (loaded.status, loaded.converged, str(loaded)) == (fitted.status, fitted.converged, str(fitted))
    pd.testing.assert_frame_equal(loaded.history, fitted.history)


@pytest.fixture
def path(tmp_path):
    fit(heights.model, X).save(tmp_path / "fit.pt")
    return tmp_path / "fit.pt"


def test_a_new_process_gives_the_same_answers(tmp_path):
    fits = {"em": fit(heights.model, X), "vae": fit(heights.model, X, inference="vae", max_steps=20)}
    for name, fitted in fits.items():
        fitted.save(tmp_path / name)
    script = f"""
import sys, torch, pyro_em
from pyro_em.models import heights
assert not {{"arviz", "xarray", "pandas", "matplotlib", "pyro_em.variational"}} & sys.modules.keys()
fits = [pyro_em.load(name, heights.model) for name in ("em", "vae")]
torch.save([(f.params, f.score({NEW}), dict(sex=f.posterior({NEW})["sex"].probs)) for f in fits], "answers")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(
        torch.load(tmp_path / "answers"), [answers(fitted, NEW) for fitted in fits.values()], rtol=1e-12, atol=0
    )


def with_prior(x, spread=5.0):
    with pyro.plate("groups", 2):
        mean = pyro.sample("mean", dist.Normal(torch.tensor([160.0, 180.0]), spread))
    sd = pyro.param("sd", torch.tensor(7.0), constraint=constraints.positive)
    with pyro.plate("people", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.ones(2)))
        pyro.sample("x", dist.Normal(mean[z], sd), obs=x)


@pytest.mark.parametrize("inference", ["em", "vae", "variational_em"])
def test_priors_weights_gaps_labels_and_fixed_values_survive(inference, tmp_path):
    x = pd.Series([np.nan, *X], pd.date_range("2020-01-01", periods=61))
    options = {"weights": np.linspace(0.5, 2, 61), "fixed": "sd", "init": {"sd": 6.0}, "model_kwargs": {"spread": 3.0}}
    fitted = fit(with_prior, x, inference=inference, max_steps=30, **options)
    fitted.save(tmp_path / "fit")
    loaded = pyro_em.load(tmp_path / "fit", with_prior)
    assert_same(loaded, fitted, NEW)
    assert loaded.num_params == 2 and not list(pyro.get_param_store().keys())
    if inference == "em":
        assert_close(loaded.standard_errors, fitted.standard_errors)
        assert (loaded.to_arviz(2).observed_data["people"].values == x.index).all()


@pytest.mark.parametrize("own_guide", [False, True])
def test_a_network_loads_into_fresh_modules(own_guide, tmp_path):
    network, fresh, x = VAE(4, 5, 2), VAE(4, 5, 2), torch.rand(30, 4).round()
    fitted = fit(network.model, x, inference="vae", guide=network.guide if own_guide else None, max_steps=10)
    fitted.save(tmp_path / "fit")
    assert_same(pyro_em.load(tmp_path / "fit", fresh.model, guide=fresh.guide if own_guide else None), fitted, x[:3])
    if own_guide:
        with pytest.raises(ValueError, match="guide="):
            pyro_em.load(tmp_path / "fit", fresh.model)


def test_an_argument_that_is_code_is_asked_for(tmp_path):
    def model(x, family):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", family(pyro.param("mean", torch.tensor(170.0)), 9.0), obs=x)

    fitted = fit(model, X, model_kwargs={"family": dist.Normal})
    fitted.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="'family' is not plain data"):
        pyro_em.load(tmp_path / "fit", model)
    with pytest.raises(ValueError, match="other arguments"):
        pyro_em.load(tmp_path / "fit", model, model_kwargs={"family": dist.Cauchy})
    assert pyro_em.load(tmp_path / "fit", model, model_kwargs={"family": dist.Normal}).score() == fitted.score()


def test_the_wrong_model_is_refused(path):
    with pytest.raises(
        ValueError, match=r"another model: only .* has the parameter 'share'|another model: this one fails"
    ):
        pyro_em.load(path, with_prior)
    with pytest.raises(ValueError, match="another density"):
        pyro_em.load(path, lambda x: heights.model(x + 1))
    with pytest.raises(ValueError, match="another model"):
        pyro_em.load(path, lambda x, y: None)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        pyro_em.load(path, heights.model)


def test_a_changed_byte_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(X[:1].tobytes(), X[1:2].tobytes()))
    with pytest.raises(ValueError, match="damaged"):
        pyro_em.load(path, heights.model)


def test_other_files_and_later_formats_are_refused(path):
    torch.save(torch.load(path) | {"format": 99}, path)
    with pytest.raises(ValueError, match="format 99"):
        pyro_em.load(path, heights.model)
    torch.save({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a saved fit"):
        pyro_em.load(path, heights.model)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "fit")
    with pytest.raises(ValueError, match="more than tensors"):
        pyro_em.load(tmp_path / "fit", heights.model)
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        fit(heights.model, X[:40]).save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_format_1_still_opens():
    """The file is a fit of `with_prior` to X. It is never written again: every release must open it."""
    loaded = pyro_em.load(Path(__file__).with_name("fit_format_1.pt"), with_prior)
    mean, sd = loaded.params["mean"].numpy(), float(loaded.params["sd"])
    assert_close(loaded.params, fit(with_prior, X).params, rtol=1e-4, atol=0)
    assert loaded.score() == pytest.approx(np.log(stats.norm.pdf(X[:, None], mean, sd).mean(1)).sum())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a plain file"):
        fit(heights.model, X).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
