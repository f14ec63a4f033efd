"""The folders that release 0655691 saved, with the command that made each, and ways to compare their JSON."""

import re
import shutil
from pathlib import Path

from tests.queueing import Model

FOLDERS = Path(__file__).parents[1] / "saved/0655691"

# Every command ran against this server, after the arguments of `tests.commands.attached`.
# A request takes 0.3 s, or twice that with a frequency penalty, and two are served at once.
MODEL = Model(slots=2, step_s=0.1, per_sequence_s=0, prefill_s=0, penalty_cost=1)

_SHORT = ["workload=poisson", "workload.input_len=8", "workload.output_len=3"]
_CLOSED = [*_SHORT, "workload.concurrency=2"]
_GRID = ["-m", *_CLOSED, "workload.num_prompts=4", "repeat=0,1", "sampling.frequency_penalty=0,0.5"]
_PAIRED = ["-m", *_CLOSED, "verdict=paired", "sampling.frequency_penalty=0,0.5"]
_SEARCH = [*_SHORT, "search=rate", "search.start=2", "search.max=8", "search.precision=1", "slo.e2el_ms=1500"]
_SEARCH += ["engine.usd_per_hour=2", "search.target_rate=20"]
_TENANTS = (
    "{chat:{workload:{name:dataset,path:traces/prompts.jsonl,rate:4,output_len:3},slo:{ttft_ms:2000}},"
    "batch:{workload:{name:poisson,concurrency:1,num_prompts:3,input_len:8,output_len:3}}}"
)

COMMANDS = {
    "run": [
        *_SHORT,
        "workload.rate=4",
        "workload.num_prompts=6",
        "slo.ttft_ms=2000",
        "engine.usd_per_hour=2",
    ],
    "mix": ["workload=mix", f"+workload.tenants={_TENANTS}"],
    "grid": _GRID,
    "grid-interrupted": _GRID,
    "curve": ["-m", *_SHORT, "workload.num_prompts=8", "slo.e2el_ms=450", "workload.concurrency=1,2,4"],
    "paired": _PAIRED,
    "paired-interrupted": _PAIRED,
    "search": _SEARCH,
    "search-interrupted": _SEARCH,
    "searches": ["-m", *_SEARCH, "sampling.frequency_penalty=0,0.5"],
    "trials": [
        *["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=1", "hydra.sweeper.n_trials=3"],
        *[
            *_SHORT,
            "workload.num_prompts=4",
            "objective=output_throughput",
            "workload.concurrency=range(1,4)",
        ],
    ],
}


def copy_of(name, folder, server=None):
    """With a server, the copy reads as if it had been measured there."""
    shutil.copytree(FOLDERS / name, folder)
    if server:
        for path in [*folder.rglob("*.yaml"), *folder.rglob("*.json")]:
            path.write_text(re.sub(r"http://127.0.0.1:\d+", server.url, path.read_text()))
    return folder


def leaves(value, path=()):
    """Every plain value of a JSON document, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, each in items for key, leaf in leaves(each, (*path, name)).items()}
