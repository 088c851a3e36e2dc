"""What the library raises and warns."""

from typing import Any


class IntractableError(RuntimeError):
    """The chosen method cannot fit this model. The message names the site and the way out."""


class DataError(ValueError):
    """A site was given data that it cannot take."""

    def __init__(self, site: str, problem: str | None = None) -> None:
        super().__init__(site, problem)  # Pyro's traces raise an error again from its whole text alone
        self.site = site

    def __str__(self) -> str:
        return self.site if self.args[1] is None else "site {!r}: {}".format(*self.args)


class FitWarning(UserWarning):
    """A result is finite but needs care: it did not converge, say, or is degenerate, on a boundary or left out."""


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`. The attribute `fit` is the best fit so far."""

    def __init__(self, fit: Any) -> None:
        super().__init__("interrupted; the best fit so far is this exception's attribute `fit`")
        self.fit = fit
