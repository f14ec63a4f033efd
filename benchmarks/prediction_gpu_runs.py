"""How well a profile of the first third of a real GPU run predicts the rest of it.

LLMBENCH_DATA_DIR=DIR python benchmarks/prediction_gpu_runs.py

DIR/gpu-runs holds runs from `bench/examples` of casys-kaist/LLMServingSim (MIT), as tables with the columns at_s,
input_tokens, output_tokens, ttft_ms and e2el_ms.
"""

import os
import tempfile
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import numpy as np

import llmbench
from llmbench.core.run_folder import RunFolder

HEADER = "at_s,input_tokens,output_tokens,ttft_ms,e2el_ms"
TWO = "rtxpro6000-qwen3-30b-two-replicas"
LIMITS = {
    "rtx4090-llama-8b": {"requests": 256, "budget": 2048, "kv": 41_408},
    "rtxpro6000-llama-8b": {"requests": 128, "budget": 2048},
    TWO: {"requests": 128, "budget": 2048},
}


def errors(name: str, replicas: int, limits: dict[str, int], keeps_first_tokens: bool, scratch: Path) -> str:
    """With `keeps_first_tokens`, a request that was still running keeps its TTFT, if that was known by then."""
    whole = Path(os.environ["LLMBENCH_DATA_DIR"], "gpu-runs", f"{name}.csv")
    rows = np.loadtxt(whole, delimiter=",", skiprows=1)
    at_s, _, outputs, ttft_ms, e2el_ms = rows.T.copy()
    cut_s = np.sort(at_s + e2el_ms / 1000)[len(rows) // 3 - 1]
    rest = at_s + e2el_ms / 1000 > cut_s
    rows[rest, 4] = rows[at_s + ttft_ms / 1000 > cut_s if keeps_first_tokens else rest, 3] = np.nan
    lines = (",".join("" if np.isnan(cell) else f"{cell:.10g}" for cell in row) for row in rows)
    (known := scratch / "known.csv").write_text("\n".join([HEADER, *lines]))
    profile = llmbench.profile(
        saved=known, replicas=replicas, limits=limits, output=scratch / "p.json", quiet=True
    )
    if not profile.ok:
        return "refused | |"
    run = llmbench.run(
        *("engine=predicted", f"engine.profile={profile}", f"engine.replicas={replicas}"),
        *("workload=trace", f"workload.path={whole}", "mlflow.enabled=false", f"hydra.run.dir={scratch}/run"),
        quiet=True,
    )
    if "beyond_profile" in run.checks:
        return "beyond its range | |"
    records = sorted(RunFolder(run.folder).read_records(), key=lambda each: each.scheduled_s or 0)
    first_ms, last_ms = np.array([(each.ttft_ms, each.e2el_ms) for each in records]).T
    pairs = (
        (first_ms, ttft_ms),
        ((last_ms - first_ms) / (outputs - 1), (e2el_ms - ttft_ms) / (outputs - 1)),
        (last_ms, e2el_ms),
    )
    return " | ".join(f"{ours[rest].mean() / real[rest].mean() - 1:+.1%}" for ours, real in pairs)


def main() -> None:
    for keeps_first_tokens in (True, False):
        print(f"\nThe TTFT of a running request is {'kept' if keeps_first_tokens else 'left out'}.\n")
        print(
            "| Run | Replicas | Limits | Mean TTFT | Mean TPOT | Mean end-to-end |\n|---|--:|---|--:|--:|--:|"
        )
        for name, replicas in [*((each, 1 + (each == TWO)) for each in LIMITS), (TWO, 1)]:
            for limits in (LIMITS[name], {}):
                with tempfile.TemporaryDirectory() as scratch, redirect_stderr(StringIO()):
                    cells = errors(name, replicas, limits, keeps_first_tokens, Path(scratch))
                print(f"| {name} | {replicas} | {'given' if limits else 'found'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
