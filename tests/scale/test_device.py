"""The torch path that tensors on an accelerator take, run on the CPU against the kernel."""

import numpy as np
import pytest
import torch
from cases import counts, data, gammas, largest_difference, mixture, raters, regression
from pyro_em.models import latent_classes

from pyro_em import fit, fitting
from pyro_em.data import device_of
from pyro_em.posteriors import device


@pytest.fixture
def as_if_on_a_device(monkeypatch):
    def switch():
        monkeypatch.setattr(fitting, "device_of", lambda _: torch.device("cpu"))
        monkeypatch.setattr(device, "_BLOCK_ENTRIES", 20_000)

    return switch


def answers():
    values = np.random.default_rng(0).integers(2, size=(1500, 6)) * 1.0
    values[::5, 2] = np.nan
    return (values,)


@pytest.mark.parametrize("model", [mixture, raters, regression, gammas, counts, latent_classes.model])
@pytest.mark.filterwarnings("ignore:the fit did not converge")
def test_it_gives_what_the_kernel_does(model, as_if_on_a_device):
    arrays = answers() if model is latent_classes.model else data(model)
    options = {"weights": np.arange(1500) % 3, "starts": 3, "accelerate": False, "max_steps": 4, "seed": 0}
    expected = fit(model, *arrays, **options)
    as_if_on_a_device()
    found = fit(model, *arrays, **options)
    assert model is counts or isinstance(found._estimate.plan.parts[0].engine.design, device.DeviceDesign)
    assert largest_difference(found.params, expected.params) < 1e-9
    assert torch.allclose(found.score(pointwise=True), expected.score(pointwise=True))
    assert torch.allclose(found.posterior()["z"].probs, expected.posterior()["z"].probs)


def test_a_pass_reads_no_value_and_no_tensor_of_the_host():
    """A tensor on the meta device has no values, and does not mix with others."""
    design = fit(latent_classes.model, *answers(), tol=10)._estimate.plan.parts[0].engine.design
    moved = device.DeviceDesign(design, torch.device("meta"))
    sizes = design.features, int(design.codes.max()) + 1, design.padded
    inputs = [torch.empty(3, 2, size, dtype=torch.float64, device="meta") for size in sizes]
    found = moved.queue(*inputs, ("sums", "shares"), design.rows)
    assert all(part.is_meta for part in found) and found[4].shape == (3, 2, 1500)


def test_the_device_is_that_of_the_data():
    there = torch.empty(3, device="meta")
    assert device_of(((torch.ones(2), [1.0]), {"x": there})) == there.device
    assert device_of(((torch.ones(2), np.ones(2)), {})) is None
    with pytest.raises(ValueError, match="CPU only"):
        fit(mixture, there, inference="vae")
