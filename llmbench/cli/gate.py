"""The verb that gates a change in one command."""

import sys
import time
from contextlib import nullcontext, redirect_stdout

from llmbench.cli.arguments import Parser
from llmbench.cli.outputs import add_output_arguments, comma_list, print_json, read_with_outputs


def gate(arguments: list[str]) -> int:
    """Measure variants in paired rounds until each metric is shown to be no worse than its margin, or one is worse.

    The first variant is the baseline. Saved results may take the place of the overrides. The exit status is 0 for
    a pass, 1 for a regression, 2 if there is nothing to compare, and 3 if the gate can't tell.
    """
    started_s = time.monotonic()
    options, outputs = read_with_outputs(_parser(), arguments, "gate")

    from llmbench.api import gating
    from llmbench.comparison.gate import gate_status

    asked = gating.GateArguments(
        options.overrides,
        options.margins,
        comma_list(options.labels),
        options.config_dir,
        options.config_name,
        options.drift_pct,
        options.tracking_uri,
    )
    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        comparison, _ = gating.gate(asked, outputs, started_s)
    if options.json:
        print_json(comparison)
    return int(gate_status(comparison))


def _parser() -> Parser:
    parser = Parser("gate", gate.__doc__)
    parser.add_config_arguments()
    add = parser.add_argument
    add(
        "--margins",
        metavar="METRIC:PCT,...",
        help="the metrics that decide, each with its margin (default: those of verdict.metrics and verdict.margin_pct)",
    )
    add("--labels", metavar="NAME,...", help="a name for each variant, the baseline's first")
    add(
        "--drift-pct",
        type=float,
        metavar="PCT",
        help="how far the machine may have drifted between saved results",
    )
    add("--multirun", "-m", action="store_true", help="accepted as for a sweep; a gate always is one")
    add_output_arguments(parser)
    parser.add_mlflow_arguments()
    return parser
