import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("inference", ["em", "vae"])
def test_the_heights_script(inference, tmp_path):
    command = [sys.executable, EXAMPLES / "heights.py", "--inference", inference]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Warning" not in done.stderr
    assert float(re.search(r"mean\[men\] +([\d.]+)", done.stdout)[1]) == pytest.approx(69.654 * 2.54, abs=0.5)
    assert float(re.search(r"170 cm counts ([\d.]+) as a woman", done.stdout)[1]) == pytest.approx(0.55, abs=0.1)
    assert float(re.search(r"([\d.]+)% of 934", done.stdout)[1]) > 80
    assert (tmp_path / "heights.png").read_bytes().startswith(b"\x89PNG")


def test_the_geyser_script(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "geyser.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "Warning" not in done.stderr
    assert int(re.search(r"by a long one (\d+)%", done.stdout)[1]) > 85
    assert re.search(r"chain +-99\d\..*\nmixture +-1034\.0", done.stdout)
    assert (tmp_path / "geyser.png").read_bytes().startswith(b"\x89PNG")


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@pytest.mark.parametrize("name", ["heights", "em_and_vae", "survey_classes", "linear_and_network"])
def test_a_notebook_runs_and_draws_the_pictures_that_it_was_committed_with(name, tmp_path):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    committed = pictures(notebook)
    environment = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=environment)
    assert pictures(notebook) == committed > 0
    assert not [output.text for output in outputs(notebook) if "FitWarning" in output.get("text", "")]
