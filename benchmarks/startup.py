"""The time from the command to the printed answer of one request to a running server, on one core.

    python benchmarks/startup.py [--baseline CHECKOUT] [--vllm-rs PATH]

`--baseline` names another checkout of llmbench, and the two take turns. Building the server needs a C compiler and
OpenSSL's headers.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from clients import Load, vllm_command
from huggingface_hub import snapshot_download
from metronome import CLIENT_CORE, NO_TELEMETRY, TOKENIZER, metronome

TTFT_MS, ITL_MS = 5, 0.1
MAX_TIME_OVER_BASELINE = 0.5
ONE_REQUEST = ["engine=vllm", "workload=poisson", "workload.num_prompts=1", "workload.input_len=128"]
CASES = {
    "One request, with MLflow": [],
    "One request, without MLflow": ["mlflow.enabled=false"],
}


def seconds_until(words: str, command: list[str]) -> tuple[float, float]:
    """Until the command prints a line with these words, and until it ends."""
    with tempfile.TemporaryDirectory() as scratch:
        began_s, printed_s, output = time.monotonic(), None, ""
        pinned = ["taskset", "-c", str(CLIENT_CORE), *command]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(pinned, cwd=scratch, env=os.environ | NO_TELEMETRY, **pipes) as process:  # type: ignore[call-overload]
            for line in process.stdout:
                output += line
                printed_s = printed_s or (time.monotonic() if words in line else None)
        if process.returncode or printed_s is None:
            raise SystemExit(f"{' '.join(command)} failed:\n{output[-3000:]}")
        return printed_s - began_s, time.monotonic() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--baseline", metavar="CHECKOUT")
    parser.add_argument("--vllm-rs", metavar="PATH")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    checkouts = {"llmbench": Path(__file__).absolute().parents[1]}
    checkouts |= {"baseline": Path(options.baseline).absolute()} if options.baseline else {}
    tokenizer = snapshot_download(TOKENIZER, allow_patterns=["*token*", "config.json"])
    times: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    with metronome(TTFT_MS, ITL_MS) as server:
        commands = {}
        for name, checkout in checkouts.items():
            program = [
                "env",
                f"PYTHONPATH={checkout}",
                "PYTHONUNBUFFERED=1",
                sys.executable,
                "-m",
                "llmbench",
            ]
            request = [*program, *ONE_REQUEST, f"engine.url={server.url}", f"engine.tokenizer={TOKENIZER}"]
            commands |= {(case, name): ("The server", [*request, *more]) for case, more in CASES.items()}
            commands["`--help`", name] = ("llmbench", [*program, "--help"])
        if options.vllm_rs:
            one_request = vllm_command(options.vllm_rs, Load(server.url, tokenizer, 1000, 1, 0))
            commands["One request, without MLflow", "vllm-rs"] = ("Median TTFT", one_request)
        for _ in range(1 + options.rounds):
            for key, (words, command) in commands.items():
                times[key].append(seconds_until(words, command))
    # The first round fills the caches of files and of bytecode.
    medians = {key: [median(column) for column in zip(*rows[1:], strict=True)] for key, rows in times.items()}
    print("| Command | Client | Until the answer (s) | Until the end (s) |\n|---|---|---|---|")
    for (case, name), (answer_s, end_s) in sorted(medians.items()):
        print(f"| {case} | {name} | {answer_s:.2f} | {end_s:.2f} |")
    for case in CASES if options.baseline else ():
        ratio = medians[case, "llmbench"][0] / medians[case, "baseline"][0]
        outcome = "met   " if ratio <= MAX_TIME_OVER_BASELINE else "MISSED"
        print(f"{outcome} {case}: time over the baseline's, at most {MAX_TIME_OVER_BASELINE}: {ratio:.2f}")


if __name__ == "__main__":
    main()
