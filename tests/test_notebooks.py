"""Every notebook runs as `nbdev_test` would run it, and experiment notebooks take their parameters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import TINY_VAP
from nbdev.test import test_nb as run_notebook

NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
EXPERIMENTS = [path for path in NOTEBOOKS if "default_exp" not in path.read_text()]


def name(path):
    return str(path.relative_to(NBS))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("IN_TEST", "1")
    monkeypatch.chdir(path.parent)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the notebook's shell replaces it
    passed, _ = run_notebook(path, skip_flags=["slow"])
    assert passed


@pytest.mark.parametrize("path", EXPERIMENTS, ids=name)
def test_experiment_has_one_parameters_cell(path):
    cells = json.loads(path.read_text())["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", []) for cell in cells) == 1


def papermill(*arguments, cwd):
    environment = {key: value for key, value in os.environ.items() if key not in ("MPLBACKEND", "IN_TEST")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    command = [sys.executable, "-m", "papermill", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_papermill_writes_a_report_to_redirected_output(calls, tmp_path):
    parameters = json.dumps({"overrides": TINY_VAP, "corpus": "calls", "name": "report", "pos_encoding": "none"})
    done = papermill(NBS / "train_vap.ipynb", "-p", "frontend", "mel", "-y", parameters, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "pos_encoding: none" in (tmp_path / "runs" / "report" / "settings.yaml").read_text()
    outputs = [
        output.get("data", {}) for cell in json.loads(done.stdout)["cells"] for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in output for output in outputs) == 2
    assert any("<audio" in "".join(output.get("text/html", "")) for output in outputs)
    assert "The run is in" in done.stderr


def test_papermill_refuses_a_misspelt_parameter(tmp_path):
    done = papermill(NBS / "train_vap.ipynb", "out.ipynb", "-p", "fronted", "mel", cwd=tmp_path)
    assert done.returncode and "Did you mean frontend?" in done.stderr
    assert not (tmp_path / "runs").exists()
