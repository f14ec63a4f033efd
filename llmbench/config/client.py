"""The `client` group: how the load is sent."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from llmbench.config.rules import (
    Between,
    Positive,
    Section,
    require_range,
)
from llmbench.core.errors import UserError

MAX_WORKERS = 1024
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~\w-]+", re.ASCII)


@dataclass
class ClientConfig(Section):
    section = "client"

    workers: int | str = "auto"
    ray_address: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    ca_file: str | None = None
    connect_timeout_s: Annotated[float, Positive()] = 10.0
    idle_timeout_s: Annotated[float, Positive()] = 120.0
    total_timeout_s: Annotated[float, Positive()] = 3600.0
    max_failure_rate: Annotated[float, Between(0, 1)] = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        # A number arrives as text if it was quoted, or came from an environment variable.
        if isinstance(self.workers, str) and self.workers.isdecimal():
            self.workers = int(self.workers)
        if isinstance(self.workers, int):
            require_range("client.workers", self.workers, 1, MAX_WORKERS)
        elif self.workers != "auto":
            raise UserError(f"client.workers must be auto or a number of processes, not {self.workers!r}")
        for name, value in self.headers.items():
            if not HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise UserError(f"client.headers: {name!r} needs a plain name and a value on one line")
        if self.ca_file is not None and not Path(self.ca_file).is_file():
            raise UserError(
                f"client.ca_file must be a PEM file of certificates: there is no file {self.ca_file}"
            )
