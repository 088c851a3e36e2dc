"""A variational autoencoder for rows of values between 0 and 1, such as pixels."""

import pyro
import pyro.distributions as dist
from torch import Tensor, nn


class VAE(nn.Module):
    """A Gaussian code for each row, a decoder from it to the row's logits, and an encoder back."""

    def __init__(self, inputs: int = 784, hidden: int = 400, latents: int = 20) -> None:
        super().__init__()
        self.latents = latents
        self.encoder = nn.Sequential(nn.Linear(inputs, hidden), nn.Softplus(), nn.Linear(hidden, 2 * latents))
        self.decoder = nn.Sequential(nn.Linear(latents, hidden), nn.Softplus(), nn.Linear(hidden, inputs))

    def model(self, x: Tensor) -> None:
        """p(z) p(x | z)."""
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(self.latents), 1.0).to_event(1))
            # Grey levels are outside a Bernoulli's support, but their cross-entropy is well defined.
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z), validate_args=False).to_event(1), obs=x)

    def guide(self, x: Tensor) -> None:
        """q(z | x)."""
        pyro.module("encoder", self.encoder)
        loc, log_scale = self.encoder(x).chunk(2, -1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))
