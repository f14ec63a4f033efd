"""How long a prediction takes, as a share of the time that it predicts, on the hour of Azure's conversation trace.

LLMBENCH_DATA_DIR=DIR python benchmarks/prediction_speed.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np

import llmbench
from tests.predict.scripted_servers import profiled
from tests.queueing import Model

HOUR_S = 3600
# About the speed of an 8B model on one consumer GPU.
SERVER = Model(
    slots=128, step_s=0.017, per_sequence_s=5e-5, prefill_s=1e-4, context_s=1.4e-7, kv_tokens=120_000
)
SLO = ["slo.ttft_ms=1000", "slo.tpot_ms=60", "engine.usd_per_hour=2.5", "engine.gpus=1"]
CASES = {
    "run, 1×": ["workload.multiply=1", "engine.replicas=2"],
    "run, 3×": ["workload.multiply=3", "engine.replicas=6"],
    "run, 9×": ["workload.multiply=9", "engine.replicas=18"],
    "replicas, 3×": ["workload.multiply=3", "search=replicas"],
}


def timed(arguments: list[str], folder: Path) -> tuple[float, float, float]:
    """The whole command's seconds by the clock and of CPU, and its peak memory in MB."""
    began_s = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "llmbench", *arguments], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"llmbench {' '.join(arguments)} failed")
    return time.monotonic() - began_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    trace = Path(os.environ["LLMBENCH_DATA_DIR"], "AzureLLMInferenceTrace_conv.csv").absolute()
    prompts, outputs = np.loadtxt(trace, np.int64, delimiter=",", skiprows=1, usecols=(1, 2)).T
    print("| Command | Requests | Seconds | Of the hour | CPU seconds | Peak memory (MB) | Answer |")
    print("|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        profiled([SERVER], prompts, outputs)[0].write(profile := Path(scratch, "profile.json"))
        common = [
            "engine=predicted",
            f"engine.profile={profile}",
            "workload=trace",
            f"workload.path={trace}",
            *SLO,
        ]
        for number, name in enumerate(options.case or CASES):
            folder = Path(scratch, str(number))
            took_s, cpu_s, peak_mb = timed([*common, *CASES[name], f"hydra.run.dir={folder}"], Path(scratch))
            found = llmbench.open_sweep(folder).capacity if "replicas," in name else None
            summary = llmbench.open_run(folder / "0" if found else folder).summary
            answer = f"{summary['slo_attainment']:.1%} within the SLO"
            answer = f"{found['replicas']} replicas, {answer}" if found else answer
            print(
                f"| {name} | {summary['completed']:,} | {took_s:.1f} | 1/{HOUR_S / took_s:.0f} | {cpu_s:.1f} "
                f"| {peak_mb:.0f} | {answer} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
