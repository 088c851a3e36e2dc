import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/fitting.md", "docs/models.md", "docs/chains.md"])
@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")  # it announces its next version on import
def test_the_pages_code_runs_and_prints(page, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)), {})
    plt.close("all")
    assert "summed out" in capsys.readouterr().out
