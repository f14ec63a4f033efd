from pathlib import Path

import pytest

from tests.commands import attached
from tests.queueing import Model, Queueing

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example_runs_a_paired_sweep_in_jupyter_and_plots_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples/paired_sweep.ipynb", as_version=4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    with Queueing(Model(slots=8, step_s=0.002, per_sequence_s=0, prefill_s=0)) as server:
        parameters.source = f"server = {attached(server)!r}\nbudget_s = 2"
        nbclient.execute(notebook, cwd=tmp_path, timeout=200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.data for output in outputs if "data" in output]
    assert "output_throughput" in shown[0]["text/plain"]
    assert ["image/png" in each for each in shown] == [False, True, True, False]
    assert shown[-1]["text/html"].startswith("<iframe")
    assert len(list(tmp_path.glob("outputs/*/*/[01]/requests.jsonl"))) == 2
