"""The commands that take a config. Each returns its exit status."""

import json
import time
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.api import commands
from llmbench.cli.arguments import EXIT_OK, RUN_HELP, Parser, exit_status
from llmbench.config.job import Job
from llmbench.config.run import RunConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import installed_version

if TYPE_CHECKING:
    from llmbench.config.compose import CommandLine

SERVE_POLL_S = 0.2
VERBS_WITH_OVERRIDES = ("plan", "serve")


def run(arguments: list[str], verbs: Collection[str]) -> int:
    from llmbench.config.compose import describe

    parser = Parser("", None, add_help=False)
    parser.add_config_arguments()
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")  # accepted as in Hydra; --cfg always resolves
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    options = parser.read(arguments)
    if options.package and not options.cfg:
        parser.error("--package selects a part of what --cfg prints, so it needs --cfg")
    if options.info and "=" in options.info:  # argparse took an override for the optional topic
        options.overrides, options.info = [options.info, *options.overrides], "all"
    line = _command_line(options, options.multirun)
    if options.version:
        print(f"llmbench {installed_version()}")
    elif options.help:
        print(describe.help_text(line), end="")
    elif options.shell_completion:
        print(describe.completion_text(line, verbs, VERBS_WITH_OVERRIDES), end="")
    elif options.info:
        print(describe.info_text(line, options.info), end="")
    elif options.cfg:
        print(describe.config_text(line, options.cfg, options.package), end="")
    else:
        return exit_status(commands.execute(commands.compose_to_measure(line)))
    return EXIT_OK


def rerun(arguments: list[str]) -> int:
    """Measure a saved run, sweep or search afresh, with any changes."""
    parser = Parser("rerun", rerun.__doc__)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_overrides()
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over every KEY=A,B,...")
    parser.add_mlflow_arguments()
    options = parser.read(arguments)

    from llmbench.api.again import compose_rerun

    saved = commands.open_saved(options.run, options.tracking_uri)
    again = compose_rerun(
        saved, options.run, options.overrides, multirun=options.multirun, config_dir=options.config_dir
    )
    return exit_status(commands.execute(again))


def resume(arguments: list[str]) -> int:
    """Go on with a sweep or a search in its own folder. It refuses if the data, a setting or the server has changed."""
    parser = Parser("resume", resume.__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the folder of a sweep or a search")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="a secret that was masked, or a larger budget"
    )
    options = parser.read(arguments)

    from llmbench.api.again import compose_resume

    return exit_status(commands.execute(compose_resume(options.folder, options.overrides)))


def plan(arguments: list[str]) -> int:
    """Describe or export a workload. It starts no engine and sends nothing."""
    parser = Parser("plan", plan.__doc__)
    parser.add_config_arguments()
    parser.add_argument("--json", action="store_true", help="print the description as JSON")
    parser.add_argument(
        "--export", type=Path, metavar="FILE", help="write the plan in llmbench's trace format"
    )
    options = parser.read(arguments)
    job = _one_job(options)
    with job.environment():
        _describe_plan(job.config, options.export, options.json)
    return EXIT_OK


def _describe_plan(config: RunConfig, export: Path | None, as_json: bool) -> None:
    from llmbench.report.terminal import print_plan
    from llmbench.runner.preparation import JobPlanner
    from llmbench.runner.privacy import reads_private_file
    from llmbench.sources.saved import write_trace

    description = commands.describe_plan(config).figures()
    if export:
        if export.exists():
            raise UserError(f"{export} exists already: choose another name, or delete it")
        if reads_private_file(config):
            export.parent.mkdir(parents=True, exist_ok=True)
            export.touch(0o600)
        write_trace(JobPlanner().plan_to_export(config), export)
        description["exported_to"] = str(export)
    if as_json:
        print(json.dumps(description, indent=2))
    else:
        print_plan(description)


def serve(arguments: list[str]) -> int:
    """Run the configured engine in the foreground, until Ctrl-C. engine.port chooses its port."""
    parser = Parser("serve", serve.__doc__)
    parser.add_config_arguments()
    job = _one_job(parser.read(arguments))
    if job.config.engine.url is not None:
        raise UserError(
            "serve launches an engine, but engine.url attaches to a running one: remove engine.url"
        )

    from llmbench.runner.engine_host import open_host
    from llmbench.runner.interrupts import Interrupts

    endpoints = [job.config.workload.endpoint] if job.config.workload.endpoint else []
    with (
        job.environment(),
        Interrupts().caught(),
        open_host() as host,
        host.lend(job, Path("/dev/stderr"), endpoints) as engine,
    ):
        print(f"Serving {engine.model} at {engine.target.url}")
        print(
            f"Attach with: llmbench engine={job.config.engine.name} engine.url={engine.target.url}",
            flush=True,
        )
        while (report := engine.exit_report()) is None:
            time.sleep(SERVE_POLL_S)
        raise UserError(report)


def _command_line(options: Namespace, multirun: bool = False) -> "CommandLine":
    from llmbench.config.compose import CommandLine

    return CommandLine(options.overrides, multirun, options.config_dir, options.config_name)


def _one_job(options: Namespace) -> Job:
    return commands.one_job(_command_line(options))
