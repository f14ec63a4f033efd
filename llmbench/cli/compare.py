"""The verb that compares saved runs, and gates a change on the comparison."""

from pathlib import Path

import msgspec

from llmbench.api import commands
from llmbench.cli.arguments import EXIT_OK, RUN_HELP, Parser


def compare(arguments: list[str]) -> int:
    """Compare saved runs or sweeps. The first is the baseline, and runs with equal configs count as repeats."""
    options = _parser().read(arguments)
    asked = commands.CompareArguments(
        options.runs,
        options.baseline,
        options.gate,
        [each.strip() for each in options.metrics.split(",")] if options.metrics is not None else [],
        options.drift_pct,
        options.tracking_uri,
    )
    compared = commands.compare(asked)

    from llmbench.capacity.choice import Choice
    from llmbench.comparison.gate import gate_status
    from llmbench.report.html import write_html
    from llmbench.report.markdown import write_markdown
    from llmbench.report.spreadsheet import write_csv
    from llmbench.report.terminal import print_page
    from llmbench.report.views import page_of

    page = page_of(compared, as_gate=options.gate is not None)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(compared)).decode())
    else:
        print_page(page)
    if options.markdown:
        write_markdown(page, options.markdown)
    if options.csv:
        write_csv(compared, options.csv)
    if options.html:
        write_html(page, options.html)
    if isinstance(compared, Choice):
        return EXIT_OK
    return EXIT_OK if options.gate is None else int(gate_status(compared))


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
    add("--json", action="store_true", help="print the comparison as JSON")
    add("--markdown", type=Path, metavar="FILE", help="also write it as Markdown")
    add("--csv", type=Path, metavar="FILE", help="also write it as CSV")
    add("--html", type=Path, metavar="FILE", help="also write it as a report")
    parser.add_mlflow_arguments()
    return parser
