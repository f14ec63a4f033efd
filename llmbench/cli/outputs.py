"""The flags of the verbs whose answer a CI job reads or posts."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from llmbench.cli.arguments import Parser
from llmbench.core.errors import UserError

if TYPE_CHECKING:
    from llmbench.api.outputs import Outputs

FILES = {"markdown": "Markdown", "junit": "JUnit XML, which needs a gate", "html": "a report"}


def add_output_arguments(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    for name, form in FILES.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"also write it as {form}")


def read_with_outputs(parser: Parser, arguments: list[str], verb: str) -> tuple[Namespace, "Outputs"]:
    """Even after a mistake in the flags, the files hold that mistake, and not an earlier command's answer."""
    try:
        options = parser.read(arguments)
    except UserError:
        lenient = Parser(verb, None, add_help=False)
        for name in FILES:
            lenient.add_argument(f"--{name}", nargs="?")
        with _outputs(lenient.parse_known_args(arguments)[0], verb).answering():
            raise
    return options, _outputs(options, verb)


def print_json(answer: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(answer)).decode())


def comma_list(text: str | None) -> list[str]:
    return [] if text is None else [each.strip() for each in text.split(",")]


def _outputs(options: Namespace, verb: str) -> "Outputs":
    from llmbench.api.outputs import Outputs

    return Outputs(verb, options.markdown, options.junit, options.html)
