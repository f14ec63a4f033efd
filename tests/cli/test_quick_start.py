import subprocess
import sys

from tests.commands import FEW, attached

NOT_YET_NEEDED = (
    *("mlflow", "matplotlib", "torch", "transformers", "huggingface_hub.file_download"),
    *("llmbench.tracking", "llmbench.capacity", "llmbench.predict", "llmbench.comparison.comparison"),
)


def test_a_single_run_prints_its_answer_before_it_imports_what_the_answer_does_not_need(serve, tmp_path):
    command = [sys.executable, "-u", "-X", "importtime", "-m", "llmbench", *attached(serve()), *FEW]
    imported = set()
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        while (line := process.stdout.readline()) and not line.startswith("The server"):
            imported.add(line.rpartition("|")[2].strip())
        process.kill()
    assert line
    assert "llmbench.runner.executor" in imported
    assert imported.isdisjoint(NOT_YET_NEEDED), imported.intersection(NOT_YET_NEEDED)
