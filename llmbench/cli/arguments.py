"""The argument parsing that verbs share."""

import argparse
from typing import NoReturn

from llmbench.errors import UserError
from llmbench.redaction import mask_override


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, description: str | None, *, add_help: bool = True) -> None:
        super().__init__(
            f"llmbench {verb}".strip(), description=description, add_help=add_help, allow_abbrev=False
        )

    def add_config_arguments(self) -> None:
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
        self.add_argument("--config-dir", "-cd", metavar="DIR", help="also take options from this folder")
        self.add_argument(
            "--config-name", "-cn", metavar="NAME", default="config", help="start from DIR/NAME.yaml"
        )

    def add_mlflow_arguments(self) -> None:
        self.add_argument(
            "--tracking-uri", metavar="URI", help="default: MLFLOW_TRACKING_URI, or outputs/mlflow.db"
        )

    def error(self, message: str) -> NoReturn:
        masked = " ".join(map(mask_override, message.split(" ")))
        raise UserError(f"{masked}. See {self.prog} --help")
