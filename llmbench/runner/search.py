"""Searches for the highest load that meets the SLO. Each probe is a child run on one engine."""

from dataclasses import replace
from pathlib import Path

from llmbench.analysis.capacity import Capacity, Probe, conclude, next_load
from llmbench.config.job import Job
from llmbench.config.workload import RecordingConfig
from llmbench.report.progress import say
from llmbench.run_folder import RunFolder, write_json
from llmbench.runner.bench import Bench
from llmbench.runner.children import CAPACITY_NAME, conclude_parent, open_parent


def run_search(job: Job, path: Path, name: str, bench: Bench) -> Capacity:
    search, probes = job.config.search, list[Probe]()
    bench.preparer.validate(_at_load(job, next_load(search, probes) or search.start).config)
    with open_parent(path, name, job.config.mlflow, bench) as parent:
        write_json(path / "sweep.json", {"swept": [f"workload.{search.name}"]})
        while (load := next_load(search, probes)) is not None:
            probe = _at_load(job, load)
            say(f"\nProbe {len(probes) + 1}: {probe.name}")
            probes.append(Probe.of(load, parent.run_child(len(probes), probe)))
        capacity = conclude(search, job.config.slo, probes)
        write_json(path / CAPACITY_NAME, capacity)
        conclude_parent(path, [RunFolder(path / str(number)) for number in range(len(probes))])
    return capacity


def _at_load(job: Job, load: float) -> Job:
    """An ordinary job, so that a probe can be run again by itself."""
    workload, search = job.config.workload, job.config.search
    changes: dict[str, object] = {"rate": load}
    if search.name == "concurrency":
        changes = {"concurrency": int(load), "rate": None}
        changes |= {"keep_times": False} if isinstance(workload, RecordingConfig) else {}
    overrides = [f"workload.{key}={'null' if value is None else value}" for key, value in changes.items()]
    config = replace(job.config, workload=replace(workload, **changes), search=replace(search, name="none"))  # type: ignore[arg-type]
    return Job(config, [*job.command, *overrides, "search.name=none"], overrides[0])
