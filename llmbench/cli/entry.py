"""Picks the verb, and turns whatever ends a command into its exit status."""

import os
import re
import signal
import sys
from collections.abc import Callable

from llmbench.api.guest import as_guest
from llmbench.cli import benchmark, compare, gate, profile, record, saved, trend
from llmbench.cli.arguments import EXIT_MISTAKE
from llmbench.config.rules import suggest
from llmbench.core.errors import UserError

VERBS: dict[str, Callable[[list[str]], int]] = {
    "plan": benchmark.plan,
    "serve": benchmark.serve,
    "rerun": benchmark.rerun,
    "resume": benchmark.resume,
    "report": saved.report,
    "compare": compare.compare,
    "gate": gate.gate,
    "trend": trend.trend,
    "import": trend.import_results,
    "log": saved.log,
    "ui": saved.ui,
    "profile": profile.profile,
    "record": record.record,
}


def execute(arguments: list[str]) -> int:
    try:
        with as_guest():
            return _dispatch(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    except UserError as fault:
        from llmbench.report.grid import plain

        print(f"Error: {plain(str(fault))}", file=sys.stderr)
        return EXIT_MISTAKE
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "="
    if first in VERBS:
        return VERBS[first](arguments[1:])
    if "=" not in first and not first.startswith(("-", "~")):
        # Anything but a plain word may be a secret, so it is not quoted.
        shown = repr(first) if re.fullmatch(r"[a-z_./]{1,20}", first) else "The first argument"
        raise UserError(
            f"{shown} is neither KEY=VALUE nor a verb.{suggest(first, VERBS)} Verbs: {', '.join(VERBS)}"
        )
    return benchmark.run(arguments, VERBS)
