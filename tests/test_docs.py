import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
# The other pages print a fit or a plan with a discrete latent.
PRINTS = {"continuous.md": "tensor(", "arviz.md": "elpd", "vae.md": "KL gap"}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(p)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")  # it announces its next version on import
def test_the_pages_code_runs_and_prints(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(code_of(page), {})
    plt.close("all")
    assert PRINTS.get(page.name, "summed out") in capsys.readouterr().out


def test_the_api_reference_is_that_of_the_docstrings():
    written = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == written, "it is stale: run `python docs/make_api.py`"
