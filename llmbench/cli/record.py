"""The verb that records live traffic."""

from pathlib import Path

from llmbench.cli.arguments import Parser


def record(arguments: list[str]) -> int:
    """Run a proxy in front of a server until Ctrl-C, and write the traffic that passes through it as a trace."""
    parser = Parser("record", record.__doc__)
    parser.add_argument(
        "--upstream", required=True, metavar="URL", help="the server that requests are passed to"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="the trace to write")
    parser.add_argument("--port", type=int, default=8001, help="the port to listen on (default: %(default)s)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--text",
        action="store_true",
        help="keep the requests' text; by default only lengths and hashes are kept",
    )
    parser.add_argument(
        "--ca-file", type=Path, metavar="FILE", help="PEM certificates to trust for an https upstream"
    )
    options = parser.read(arguments)

    from llmbench.recorder import proxy

    return proxy.record(
        options.upstream,
        options.output,
        port=options.port,
        host=options.host,
        text=options.text,
        ca_file=options.ca_file,
    )
