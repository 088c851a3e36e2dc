"""Write the API reference from the docstrings: python docs/make_api.py."""

import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import pyro_em
from pyro_em import models, plots
from pyro_em.analysis.averages.bound import Decomposition
from pyro_em.analysis.simulation.forecasting import Forecast
from pyro_em.analysis.uncertainty.errors import Errors
from pyro_em.analysis.uncertainty.ratio import RatioTest

PAGE = Path(__file__).with_name("api.md")
RECORDS = Decomposition, Errors, Forecast, RatioTest
# The other members of a class, such as the guide's, serve the library and not its users.
WITH_MEMBERS = pyro_em.Fit, pyro_em.ExactEM


def signature(name: str, item: Any) -> str:
    """The call without its annotations, whose text differs between versions of Python."""
    own = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"]
    return name + str(inspect.Signature(own))


def described(name: str, item: Any) -> str:
    """The docstring as Markdown, with a list for each section such as `Args:`."""
    if not item.__doc__:
        raise ValueError(f"{name} is public and has no docstring")
    text = inspect.cleandoc(item.__doc__)
    text = re.sub(r"^(\w+):$", r"**\1**\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def entry(name: str, item: Any) -> Iterator[str]:
    """A heading, the call if users make one, and the docstring."""
    yield f"### `{name}`"
    raised = inspect.isclass(item) and issubclass(item, BaseException)
    if raised:
        yield f"A `{item.__base__.__name__}`."
    elif callable(item) and item is not pyro_em.Fit and item not in RECORDS:
        yield "```text\n" + textwrap.fill(signature(name, item), 100, subsequent_indent="    ") + "\n```"
    yield described(name, item)


def members(owner: type) -> Iterator[str]:
    """The public methods and properties, in the order of the source."""
    for name, item in vars(owner).items():
        if not name.startswith("_") and (callable(item) or isinstance(item, property | cached_property)):
            yield from entry(f"{owner.__name__}.{name}", item)


def fields(record: type) -> str:
    """A dataclass's fields, each with the comment on its line."""
    notes = dict(re.findall(r"^ {4}(\w+):.*?  # (.*)$", inspect.getsource(record), re.MULTILINE))
    names = (field.name for field in dataclasses.fields(record))
    return "\n".join(f"- `{name}`" + (f": {notes[name]}" if name in notes else "") for name in names)


def ready_made(name: str) -> Iterator[str]:
    """A module of `pyro_em.models`, with a line for each function, class and method that it defines."""
    module = import_module(f"pyro_em.models.{name}")
    yield from entry(f"models.{name}", module)
    lines = []
    for own, item in vars(module).items():
        if not own.startswith("_") and getattr(item, "__module__", None) == module.__name__:
            methods = {f"{own}.{key}": value for key, value in vars(item).items() if not key.startswith("_")}
            for label, call in {own: item, **methods}.items():
                lines.append(f"- `{signature(label, call)}`: {described(f'{name}.{label}', call)}")
    yield "\n".join(lines)


def blocks() -> Iterator[str]:
    """The page's paragraphs."""
    yield "# API reference"
    yield "`python docs/make_api.py` writes this page from the docstrings."
    yield "## Functions and classes"
    public = {name: getattr(pyro_em, name) for name in pyro_em.__all__}
    for name, item in sorted(public.items(), key=lambda pair: (inspect.isclass(pair[1]), pair[0] != "fit")):
        if not inspect.ismodule(item) and item not in WITH_MEMBERS:
            yield from entry(name, item)
    for owner in WITH_MEMBERS:
        yield f"## {owner.__name__} and its members"
        yield from entry(owner.__name__, owner)
        yield from members(owner)
    yield "## Records"
    yield "These are returned by `Fit.bound`, `Fit.errors`, `Fit.forecast` and `likelihood_ratio_test`, in that order."
    for record in RECORDS:
        yield from entry(record.__name__, record)
        yield fields(record)
    yield "## Plots"
    yield described("plots", plots)
    for name in plots.__all__:
        yield from entry(f"plots.{name}", getattr(plots, name))
    yield "## Ready-made models"
    yield described("models", models)
    for module in pkgutil.iter_modules(models.__path__):
        if not module.name.startswith("_"):
            yield from ready_made(module.name)


def page() -> str:
    """The whole reference."""
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
