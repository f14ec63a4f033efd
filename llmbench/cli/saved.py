"""The verbs on saved runs. Each returns its exit status."""

from pathlib import Path

from llmbench.api import commands
from llmbench.cli.arguments import EXIT_BAD_RESULT, EXIT_OK, RUN_HELP, Parser
from llmbench.config.run import MlflowConfig


def report(arguments: list[str]) -> int:
    """Print a saved result and rebuild its report, or judge its records under another SLO, price or target rate."""
    parser = Parser("report", report.__doc__)
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as slo.ttft_ms=500")
    parser.add_argument("--print-output", action="store_true", help="print every prompt and answer")
    parser.add_mlflow_arguments()
    options = parser.read(arguments)
    commands.report(options.run, options.overrides, options.tracking_uri, options.print_output)
    return EXIT_OK


def log(arguments: list[str]) -> int:
    """Log a saved run or sweep to MLflow."""
    parser = Parser("log", log.__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder or a sweep folder")
    parser.add_argument("--experiment", help="the MLflow experiment (default: the run's mlflow.experiment)")
    parser.add_mlflow_arguments()
    options = parser.read(arguments)
    return EXIT_OK if commands.log(options.run, options.tracking_uri, options.experiment) else EXIT_BAD_RESULT


def ui(arguments: list[str]) -> int:
    """Start MLflow's UI on this machine only, and print the link to the runs."""
    parser = Parser("ui", ui.__doc__)
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    parser.add_argument(
        "--experiment", default=MlflowConfig.experiment, help="the MLflow experiment that the link opens"
    )
    parser.add_mlflow_arguments()
    options = parser.read(arguments)

    from llmbench.tracking import serve_ui

    serve_ui(MlflowConfig(True, options.tracking_uri, options.experiment), options.port)
    return EXIT_OK
