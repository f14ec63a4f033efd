"""Spec-Bench's table on the embedded engine: acceptance and speed-up in each group, greedy and one at a time.

    python -m llmbench.embedded.fit_eagle --model HuggingFaceTB/SmolLM2-135M-Instruct --out HEAD
    python benchmarks/speculation.py --eagle HEAD [ngram] [eagle] [draft]

Each method runs in one sweep with its model's baseline.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from llmbench.config.workload import SPEC_BENCH_GROUPS
from llmbench.core.run_folder import RunFolder

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TARGETS = {"ngram": SMALL, "eagle": SMALL, "draft": LARGE}
GROUPS = list(dict.fromkeys(SPEC_BENCH_GROUPS.values()))
NGRAM_TARGET = 1.3


def sweep(model: str, methods: list[str], options: argparse.Namespace, folder: Path) -> list[dict]:
    settings = {
        "repeat": f"range({options.repeats})",
        "engine/speculative": ",".join(["none", *methods]),
        "engine.model": model,
        "engine.speculative.model": SMALL if model == LARGE else options.eagle or "null",
        "workload.require_official": "true",
        "workload.num_prompts": options.questions,
        "workload.output_len": options.max_tokens,
        "workload.concurrency": 1,
        "mlflow.enabled": "false",
        "hydra.sweep.dir": folder,
    }
    overrides = [f"{key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "llmbench", "-m", *overrides], stdout=sys.stderr, check=True)
    return json.loads((folder / "comparison.json").read_text())["speedups"]


def acceptance_lengths(run: RunFolder) -> dict[str, float]:
    accepted, drafts = Counter(), Counter()
    for record in run.read_records():
        if record.acceptance:
            accepted[SPEC_BENCH_GROUPS[record.category]] += record.acceptance.accepted_tokens
            drafts[SPEC_BENCH_GROUPS[record.category]] += record.acceptance.drafts
    return {group: 1 + accepted[group] / drafts[group] for group in drafts if drafts[group]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(TARGETS))
    parser.add_argument("--eagle", metavar="HEAD")
    parser.add_argument("--questions", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved, so that a drift falls on all")
    options = parser.parse_args()
    lines, best = [], {}
    for model in dict.fromkeys(TARGETS[method] for method in options.methods):
        methods = [method for method in options.methods if TARGETS[method] == model]
        with tempfile.TemporaryDirectory() as scratch:
            speedups = sweep(model, methods, options, Path(scratch))
            for job, (method, found) in enumerate(zip(methods, speedups, strict=True), 1):
                lengths = acceptance_lengths(RunFolder(Path(scratch, str(job))))
                cells = [f"{found['groups'][each]:.2f}× ({lengths.get(each, 1):.2f})" for each in GROUPS]
                overall = f"{found['overall']:.2f}× ({found['acceptance_length']:.2f})"
                lines.append([method, *cells, overall, f"{found['equal_output_share']:.0%}"])
                best[method] = max(found["groups"].values())
    print("Speed-up (acceptance length)\n")
    for cells in (["Method", *GROUPS, "Overall", "Same output"], ["---"] * (len(GROUPS) + 3), *lines):
        print(f"| {' | '.join(cells)} |")
    if "ngram" in best:
        verdict = "met" if best["ngram"] >= NGRAM_TARGET else "MISSED"
        print(
            f"\n{verdict:6} n-gram on its best group: {best['ngram']:.2f}× (target: {NGRAM_TARGET}× or more)"
        )


if __name__ == "__main__":
    main()
