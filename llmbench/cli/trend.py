"""The verbs on a history of results: `trend` follows it, and `import` adds other tools' results to it."""

from pathlib import Path

from llmbench.cli.arguments import EXIT_OK, Parser
from llmbench.cli.outputs import add_output_arguments, comma_list, print_json, read_with_outputs


def trend(arguments: list[str]) -> int:
    """Follow nightly results in the order of their times, and find where a metric stepped or crept."""
    parser = Parser("trend", trend.__doc__)
    add = parser.add_argument
    add(
        "runs", nargs="*", metavar="RUN", help="a run, a sweep, a folder that holds some, or an MLflow run id"
    )
    add("--experiment", metavar="NAME", help="follow the runs of this MLflow experiment")
    add(
        "--metrics",
        metavar="METRIC,...",
        help="follow these metrics of the summary, in place of the main ones",
    )
    add(
        "--gate",
        metavar="METRIC:PCT,...",
        help="exit with 1 while a metric is worse than its best level by more than its margin, with 3 if the runs "
        "cannot tell, and with 2 if there is nothing to compare",
    )
    add(
        "--accept",
        action="append",
        default=[],
        metavar="RUN",
        help="accept the level at this run, so that the gate no longer looks at the levels before it",
    )
    add_output_arguments(parser)
    parser.add_mlflow_arguments()
    options, outputs = read_with_outputs(parser, arguments, "trend")

    from llmbench.api import trending
    from llmbench.comparison.trend.standing import trend_status
    from llmbench.report.terminal import print_page

    asked = trending.TrendArguments(
        options.runs,
        options.experiment,
        comma_list(options.metrics),
        options.gate,
        options.accept,
        options.tracking_uri,
    )
    found, page = trending.trend(asked, outputs)
    if options.json:
        print_json(found)
    else:
        print_page(page)
    return EXIT_OK if found.gate is None else int(trend_status(found.gate))


def import_results(arguments: list[str]) -> int:
    """Turn the result files of vllm bench serve, SGLang's benchmark, GuideLLM or AIPerf into run folders."""
    parser = Parser("import", import_results.__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a result file, or AIPerf's folder of artifacts")
    add(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="a new folder (default: outputs/imported/ and the file's name)",
    )
    add(
        "--time",
        metavar="TIME",
        help="when it was measured, as in 2026-12-19T03:00, in place of the file's time",
    )
    add(
        "--tag",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="add an entry to the runs' mlflow.tags",
    )
    options = parser.read(arguments)
    if not all(each.partition("=")[0] and "=" in each for each in options.tag):
        parser.error("--tag takes NAME=VALUE, as in --tag commit=1a2b3c4")

    from llmbench.api import importing

    tags = dict(each.split("=", 1) for each in options.tag)
    importing.import_results(options.files, options.output, options.time, tags)
    return EXIT_OK
