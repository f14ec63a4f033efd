"""The verb that profiles a server."""

from pathlib import Path

from llmbench.cli.arguments import EXIT_BAD_RESULT, EXIT_OK, Parser
from llmbench.core.errors import UserError


def profile(arguments: list[str]) -> int:
    """Profile a server once, so that engine=predicted can answer for it. It exits with 1 if no model fits."""
    parser = Parser("profile", profile.__doc__)
    parser.add_config_arguments()
    add = parser.add_argument
    add("--output", type=Path, default="profile.json", metavar="FILE", help="default: %(default)s")
    add("--budget-s", type=float, metavar="S", help="about how long the probes take (default: 180)")
    add(
        "--from",
        dest="recordings",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="fit these recordings, logs or saved runs, and send nothing",
    )
    add("--replicas", type=int, metavar="N", help="with --from: how many replicas took the requests in turn")
    add(
        "--limits",
        metavar="requests=N,budget=N,kv=N",
        help="one replica's running requests, tokens in a step and tokens of KV cache, or those that you know",
    )
    options = parser.read(arguments)

    from llmbench.api.profiles import ProfileArguments, make_profile

    asked = ProfileArguments(
        [*options.overrides, *(each for each in options.recordings if _is_override(each))],
        options.output,
        [each for each in options.recordings if not _is_override(each)],
        options.replicas,
        _limits(options.limits),
        options.budget_s,
        options.config_dir,
        options.config_name,
    )
    return EXIT_OK if make_profile(asked).ok else EXIT_BAD_RESULT


def _is_override(word: str) -> bool:
    """`--from` takes all the words that follow it."""
    return "=" in word and not Path(word).exists()


def _limits(text: str | None) -> dict[str, int]:
    pairs = [item.partition("=") for item in text.split(",")] if text else []
    try:
        return {name.strip().lower(): int(value) for name, _, value in pairs}
    except ValueError:
        raise UserError("--limits takes whole numbers, as in requests=256,budget=2048,kv=41408") from None
