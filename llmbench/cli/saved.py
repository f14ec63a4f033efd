"""The verbs on saved runs. Each returns whether it went well."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.cli.arguments import Parser
from llmbench.config.rules import require_range
from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError

if TYPE_CHECKING:
    from llmbench.run_folder import RunFolder

FETCHED_DIR = Path("outputs/fetched")
RUN_HELP = "a run folder, a sweep folder or an MLflow run id"


def report(arguments: list[str]) -> bool:
    """Print a saved run or sweep, and rebuild its summary and report from its records."""
    parser = Parser("report", report.__doc__)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--print-output", action="store_true", help="print every prompt and answer")
    parser.add_mlflow_arguments()
    options = parser.parse_args(arguments)

    from llmbench.analysis.comparison import find_runs
    from llmbench.report import terminal
    from llmbench.report.progress import print_whereabouts
    from llmbench.run_folder import RunFolder
    from llmbench.runner.conclusion import conclude_sweep
    from llmbench.runner.jobs import rebuild
    from llmbench.sweep_folder import SweepFolder

    path = _locate(options.run, options.tracking_uri)
    runs = find_runs([path])
    for run in runs:
        analysis = rebuild(run)
        if options.print_output:
            terminal.print_outputs(run.read_records())
    if RunFolder(path).holds_run():
        terminal.print_run(analysis)
    else:
        conclude_sweep(SweepFolder(path))
    print_whereabouts(path, None)
    return True


def compare(arguments: list[str]) -> bool:
    """Compare runs. The first is the baseline, and runs with equal configs are its repeats."""
    parser = Parser("compare", compare.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write it as Markdown")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write it as CSV")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as a report")
    parser.add_argument(
        "--fail-on-regression",
        type=float,
        metavar="PCT",
        help="exit with 1 if a metric is worse by more than this",
    )
    parser.add_mlflow_arguments()
    options = parser.parse_intermixed_args(arguments)
    require_range("--fail-on-regression", options.fail_on_regression, 0)

    import msgspec

    from llmbench.analysis import comparison as comparing
    from llmbench.report import export, terminal

    runs = comparing.find_runs([_locate(each, options.tracking_uri) for each in options.runs])
    comparison = comparing.compare(runs)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(comparison)).decode())
    else:
        terminal.print_comparison(comparison)
    if options.markdown:
        export.write_markdown(options.markdown, comparison)
    if options.csv:
        export.write_csv(options.csv, comparison)
    if options.html:
        from llmbench.report.html import write_sweep_report

        write_sweep_report(options.html, comparison)
    if options.fail_on_regression is None:
        return True
    regressions = comparing.regressions(comparison, options.fail_on_regression)
    for each in regressions:
        line = f"Regression: {each.metric} {each.change_pct:+.1f}% in {each.variant} ({each.verdict})"
        print(terminal.plain(line), file=sys.stderr)
    return not regressions


def log(arguments: list[str]) -> bool:
    """Log a saved run or sweep to MLflow."""
    parser = Parser("log", log.__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder or a sweep folder")
    parser.add_argument("--experiment", help="default: the run's mlflow.experiment")
    parser.add_mlflow_arguments()
    options = parser.parse_args(arguments)

    from llmbench import tracking
    from llmbench.analysis.comparison import find_runs
    from llmbench.analysis.summary import analyse
    from llmbench.report.progress import print_whereabouts
    from llmbench.run_folder import RunFolder, read_json
    from llmbench.runner.jobs import rebuild

    runs = find_runs([options.run])
    config = MlflowConfig(
        True, options.tracking_uri, options.experiment or runs[0].read_config()["mlflow"]["experiment"]
    )
    analyses = (analyse(run) if run.read_summary() else rebuild(run) for run in runs)
    if RunFolder(options.run).holds_run():
        logged = tracking.log_run(next(analyses), config)
    elif logged := tracking.open_parent(options.run, config, options.run.resolve().name):
        listing = options.run / "sweep.json"
        names = (
            dict(enumerate(read_json(listing, dict[str, list[str]]).get("jobs", [])))
            if listing.exists()
            else {}
        )
        for each in analyses:
            number = each.folder.path.name
            tracking.log_run(
                each, config, names.get(int(number)) if number.isdecimal() else None, logged.run_id
            )
        logged = tracking.close_parent(options.run, config, "FINISHED")
    if logged is not None:
        print_whereabouts(options.run, logged)
    return logged is not None


def ui(arguments: list[str]) -> bool:
    """Start MLflow's UI on loopback, and print the link to the runs."""
    parser = Parser("ui", ui.__doc__)
    parser.add_argument("--port", type=int, default=5000)
    parser.add_argument("--experiment", default=MlflowConfig.experiment)
    parser.add_mlflow_arguments()
    options = parser.parse_args(arguments)

    from llmbench.tracking import serve_ui

    serve_ui(MlflowConfig(True, options.tracking_uri, options.experiment), options.port)
    return True


def locate_run(name: str, tracking_uri: str | None) -> "RunFolder":
    from llmbench.run_folder import RunFolder

    path = _locate(name, tracking_uri)
    if RunFolder(path / "0").holds_run():
        raise UserError(f"{name} is a sweep: name one of its jobs, such as {path / '0'}")
    return RunFolder.open(path)


def _locate(name: str, tracking_uri: str | None) -> Path:
    if Path(name).exists():
        return Path(name)
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise UserError(f"{name} is neither a folder nor an MLflow run id (32 hexadecimal digits)")

    from llmbench.tracking import fetch_runs

    fetch_runs(name, MlflowConfig(tracking_uri=tracking_uri), FETCHED_DIR)
    return FETCHED_DIR / name
