"""Picks the verb, and turns what ends a command into its exit status. Imports are late, so mistakes are quick."""

import os
import signal
import sys
from typing import NoReturn

from llmbench.cli import benchmark, saved
from llmbench.config.rules import suggest
from llmbench.errors import UserError
from llmbench.redaction import mask_override

EXIT_BAD_RUN = 1
EXIT_MISTAKE = 2

VERBS = {
    "plan": benchmark.plan,
    "serve": benchmark.serve,
    "rerun": benchmark.rerun,
    "report": saved.report,
    "compare": saved.compare,
    "log": saved.log,
    "ui": saved.ui,
}


def main() -> NoReturn:
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: list[str]) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return 0 if _dispatch(arguments) else EXIT_BAD_RUN
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as fault:
        from llmbench.report.grid import plain

        print(f"Error: {plain(str(fault))}", file=sys.stderr)
        return EXIT_MISTAKE
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)


def _dispatch(arguments: list[str]) -> bool:
    first = arguments[0] if arguments else "="
    if first in VERBS:
        return VERBS[first](arguments[1:])
    if "=" not in first and not first.startswith(("-", "~")):
        hints = f"{suggest(first, VERBS)} Verbs: {', '.join(VERBS)}"
        raise UserError(f"{mask_override(first)!r} is neither KEY=VALUE nor a verb.{hints}")
    return benchmark.run(arguments)
