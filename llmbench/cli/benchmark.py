"""The commands that take a config. Each returns whether it went well."""

import json
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.cli.arguments import Parser
from llmbench.config.job import Invocation, Job
from llmbench.errors import UserError
from llmbench.redaction import MASK

if TYPE_CHECKING:
    from llmbench.config.compose import CommandLine

SERVE_POLL_S = 0.2


def run(arguments: list[str]) -> bool:
    from llmbench.config.compose import compose, print_help

    parser = Parser("", None, add_help=False)
    parser.add_config_arguments()
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's habit; --cfg always resolves
    options = parser.parse_intermixed_args(arguments)
    line = replace(_command_line(options), multirun=options.multirun)
    if options.version:
        from importlib.metadata import version

        print(f"llmbench {version('llmbench')}")
    elif options.help:
        print_help(line)
    elif options.cfg:
        import yaml

        print(yaml.safe_dump_all([job.saved_config() for job in compose(line).jobs], sort_keys=False), end="")
    else:
        return _run(compose(line))
    return True


def rerun(arguments: list[str]) -> bool:
    """Run a saved run's config again, with any changes."""
    from llmbench.cli.saved import locate_run
    from llmbench.config.compose import CommandLine, compose, store_saved_config
    from llmbench.runner.preparation import Preparer

    parser = Parser("rerun", rerun.__doc__)
    parser.add_argument("run", metavar="RUN", help="a run folder or an MLflow run id")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over every KEY=A,B,...")
    parser.add_mlflow_arguments()
    options = parser.parse_intermixed_args(arguments)
    folder = locate_run(options.run, options.tracking_uri)
    name = store_saved_config(folder.read_config())
    again = compose(CommandLine(options.overrides, options.multirun, config_name=name))
    for job in again.jobs:
        if masked := _masked_keys(job):
            raise UserError(f"secrets are never saved, so give these again: {', '.join(masked)}")
    if not any(each.lstrip("+~").startswith(("workload", "seed")) for each in options.overrides):
        digest, saved = Preparer().plan(again.jobs[0].config).source.digest, folder.read_provenance().data
        if digest != saved.get("digest"):
            raise UserError(
                f"the data is no longer what that run read from {saved.get('location') or saved['name']}. To send "
                f"its very prompts, run with workload=trace workload.path={folder.path}"
            )
    return _run(
        replace(
            again, jobs=[replace(job, command=["rerun", options.run, *job.command]) for job in again.jobs]
        )
    )


def plan(arguments: list[str]) -> bool:
    """Describe or export a workload. It starts no engine and sends nothing."""
    parser = Parser("plan", plan.__doc__)
    parser.add_config_arguments()
    parser.add_argument("--json", action="store_true", help="print the description as JSON")
    parser.add_argument(
        "--export", type=Path, metavar="FILE", help="write the plan in llmbench's trace format"
    )
    options = parser.parse_intermixed_args(arguments)
    config = _one_job(options).config

    from llmbench.engines.engine import tokenizer_name
    from llmbench.report.terminal import print_plan
    from llmbench.workloads.adapter_mix import assign_adapters
    from llmbench.workloads.build import build_plan
    from llmbench.workloads.describe import describe_workload
    from llmbench.workloads.native import write_trace
    from llmbench.workloads.tokenizer import Tokenizer, load_tokenizer

    def tokenizer() -> Tokenizer:
        if (name := tokenizer_name(config.engine)) is None:
            raise UserError("counting the tokens of text needs a tokenizer: set engine.tokenizer")
        return load_tokenizer(name)

    description = describe_workload(config.workload, config.seed, tokenizer)
    if options.export:
        if options.export.exists():
            raise UserError(f"{options.export} exists already: choose another name, or delete it")
        exported = build_plan(config.workload, config.seed)
        if config.engine.lora.names:
            exported = assign_adapters(exported, config.workload, config.engine.lora.names, config.seed)
        write_trace(exported, options.export)
        description["exported_to"] = str(options.export)
    if options.json:
        print(json.dumps(description, indent=2))
    else:
        print_plan(description)
    return True


def serve(arguments: list[str]) -> bool:
    """Run the configured engine in the foreground, until Ctrl-C. engine.port chooses its port."""
    parser = Parser("serve", serve.__doc__)
    parser.add_config_arguments()
    job = _one_job(parser.parse_intermixed_args(arguments))
    if job.config.engine.url is not None:
        raise UserError("serve launches an engine, and engine.url attaches to one: drop engine.url")

    from llmbench.runner.engine_host import open_host
    from llmbench.runner.interrupts import Interrupts

    with Interrupts().caught(), open_host() as host, host.lend(job, Path("/dev/stderr")) as engine:
        print(f"Serving {engine.model} at {engine.target.url}")
        print(
            f"Attach with: llmbench engine={job.config.engine.name} engine.url={engine.target.url}",
            flush=True,
        )
        while (report := engine.exit_report()) is None:
            time.sleep(SERVE_POLL_S)
        raise UserError(report)


def _run(invocation: Invocation) -> bool:
    from llmbench.runner.interrupts import Interrupts
    from llmbench.runner.jobs import open_runner, run_single

    job, interrupts = invocation.jobs[0], Interrupts()
    with interrupts.caught(), open_runner(interrupts) as runner:
        if invocation.is_sweep:
            from llmbench.runner.sweep import run_sweep

            return run_sweep(invocation, runner)
        if job.config.search.name != "none":
            from llmbench.runner.search import run_search

            run_search(job, invocation.folder, invocation.name, runner)
            return True
        went_well = run_single(job, invocation.folder, runner)
        interrupts.raise_if_received()
        return went_well


def _command_line(options: Namespace) -> "CommandLine":
    from llmbench.config.compose import CommandLine

    return CommandLine(options.overrides, False, options.config_dir, options.config_name)


def _one_job(options: Namespace) -> Job:
    from llmbench.config.compose import compose

    jobs = compose(_command_line(options)).jobs
    if len(jobs) > 1:
        raise UserError(
            f"this verb takes one config, and that is a sweep of {len(jobs)}: give each axis one value"
        )
    return jobs[0]


def _masked_keys(job: Job) -> list[str]:
    config = job.config
    values = {
        "engine.url": config.engine.url,
        "engine.command": config.engine.command,
        "engine.args": config.engine.args,
        "mlflow.tracking_uri": config.mlflow.tracking_uri,
        "client.ray_address": config.client.ray_address,
        **{f"engine.env.{name}": value for name, value in config.engine.env.items()},
        **{f"client.headers.{name}": value for name, value in config.client.headers.items()},
    }
    return [key for key, value in values.items() if MASK in str(value)]
