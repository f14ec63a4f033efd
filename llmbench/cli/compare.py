"""The verb that compares saved runs, and gates a change on the comparison."""

from pathlib import Path

from llmbench.api import commands
from llmbench.cli.arguments import EXIT_OK, RUN_HELP, Parser
from llmbench.cli.outputs import add_output_arguments, comma_list, print_json, read_with_outputs
from llmbench.core.errors import UserError


def compare(arguments: list[str]) -> int:
    """Compare saved runs or sweeps. The first is the baseline, and runs with equal configs count as repeats."""
    options, outputs = read_with_outputs(_parser(), arguments, "compare")
    asked = commands.CompareArguments(
        options.runs,
        options.baseline,
        options.gate,
        comma_list(options.metrics),
        options.drift_pct,
        options.tracking_uri,
        comma_list(options.labels),
    )

    from llmbench.comparison.comparison import Comparison
    from llmbench.comparison.gate import gate_status
    from llmbench.report.gate_view import gate_cases
    from llmbench.report.spreadsheet import write_csv
    from llmbench.report.terminal import print_page
    from llmbench.report.views import page_of

    with outputs.answering():
        if options.junit and options.gate is None:
            raise UserError("A JUnit file holds a gate's outcome, so --junit needs --gate")
        compared = commands.compare(asked)
        gated = compared if options.gate is not None and isinstance(compared, Comparison) else None
        page = page_of(compared, as_gate=gated is not None)
        if options.csv:
            write_csv(compared, options.csv)
        outputs.write(page, gate_cases(gated) if gated else ())
    if options.json:
        print_json(compared)
    else:
        print_page(page)
    return int(gate_status(gated)) if gated else EXIT_OK


def _parser() -> Parser:
    parser = Parser("compare", compare.__doc__)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    add(
        "--gate",
        metavar="METRIC:PCT,...",
        help="exit with 0 if each metric is shown to be worse by no more than its margin, with 1 on a regression, "
        "with 3 if the runs cannot tell, and with 2 if there is nothing to compare",
    )
    add(
        "--metrics",
        metavar="METRIC,...",
        help="compare these metrics of the summary, in place of the main ones",
    )
    add(
        "--baseline",
        nargs="+",
        action="extend",
        default=[],
        metavar="RUN",
        help="earlier runs of the same command. They become the baseline, and show how far results drift over time",
    )
    add(
        "--drift-pct",
        type=float,
        metavar="PCT",
        help="how far the machine may have drifted between runs that were made at different times",
    )
    add("--labels", metavar="NAME,...", help="a name for each variant, the baseline's first")
    add("--csv", type=Path, metavar="FILE", help="also write it as CSV")
    add_output_arguments(parser)
    parser.add_mlflow_arguments()
    return parser
