"""The argument parsing and the exit statuses that the verbs share."""

import argparse
import re
from typing import TYPE_CHECKING, NoReturn

from llmbench.core.errors import UserError

if TYPE_CHECKING:
    from llmbench.results import Result

EXIT_OK = 0
EXIT_BAD_RESULT = 1
EXIT_MISTAKE = 2
RUN_HELP = "a run folder, a sweep folder or an MLflow run id"


def exit_status(result: "Result") -> int:
    """A signal raises KeyboardInterrupt instead, which gives 128 and its number."""
    return EXIT_OK if result.status == "ok" else EXIT_BAD_RESULT


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, description: str | None, *, add_help: bool = True) -> None:
        super().__init__(
            f"llmbench {verb}".strip(), description=description, add_help=add_help, allow_abbrev=False
        )

    def add_overrides(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="options and keys, as for a run")
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="also look for options in this folder")

    def add_config_arguments(self) -> None:
        self.add_overrides()
        self.add_argument(
            "--config-name", "-cn", metavar="NAME", default="config", help="start from DIR/NAME.yaml"
        )

    def add_mlflow_arguments(self) -> None:
        self.add_argument(
            "--tracking-uri",
            metavar="URI",
            help="the MLflow store (default: MLFLOW_TRACKING_URI, or else outputs/mlflow.db)",
        )

    def read(self, arguments: list[str]) -> argparse.Namespace:
        """An error names unknown flags, but never quotes another unknown argument, because it may be a secret."""
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            names = (each.partition("=")[0] for each in unknown)
            flags = [name for name in names if re.fullmatch(r"--[a-z-]{1,30}|-[a-z]{1,2}", name)]
            self.error(f"Unknown flag: {', '.join(flags)}" if flags else "There are too many arguments")
        return options

    def error(self, message: str) -> NoReturn:
        from llmbench.config.compose.secrets import mask_override

        message = re.sub(
            r"(invalid choice|invalid \w+ value|ignored explicit argument):? '.*?'( |$)", r"\1\2", message
        )
        raise UserError(f"{' '.join(map(mask_override, message.split(' ')))}. See {self.prog} --help")
