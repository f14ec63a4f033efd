"""Searches for the highest load that meets the SLO. Each probe is a child run on one engine."""

from dataclasses import replace
from pathlib import Path

from llmbench.analysis.capacity import Capacity, Probe, conclude, next_load
from llmbench.config.job import Job
from llmbench.config.workload import RecordingConfig
from llmbench.report.progress import say
from llmbench.run_folder import write_json
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner
from llmbench.runner.sweep_run import open_sweep
from llmbench.sweep_folder import Listing, SweepFolder


def run_search(job: Job, path: Path, name: str, runner: JobRunner) -> Capacity:
    search, probes = job.config.search, list[Probe]()
    runner.preparer.validate(_at_load(job, next_load(search, probes) or search.start).config)
    folder = SweepFolder(path)
    with open_sweep(folder, Listing([f"workload.{search.name}"]), name, job.config.mlflow, runner) as sweep:
        while (load := next_load(search, probes)) is not None:
            probe = _at_load(job, load)
            say(f"\nProbe {len(probes) + 1}: {probe.name}")
            probes.append(Probe.of(load, sweep.run_job(len(probes), probe).summary))
        capacity = conclude(search, job.config.slo, probes)
        write_json(folder.capacity_path, capacity)
        conclude_sweep(folder)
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
