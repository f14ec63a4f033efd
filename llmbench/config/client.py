"""The `client` group: how the load is sent."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from llmbench.config.rules import require_positive, require_range
from llmbench.core.errors import UserError

MAX_WORKERS = 1024
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~\w-]+", re.ASCII)


@dataclass
class ClientConfig:
    workers: int | str = "auto"
    ray_address: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    ca_file: str | None = None
    connect_timeout_s: float = 10.0
    idle_timeout_s: float = 120.0
    total_timeout_s: float = 3600.0
    max_failure_rate: float = 0.05

    def __post_init__(self) -> None:
        # A number arrives as text if it was quoted, or came from an environment variable.
        if isinstance(self.workers, str) and self.workers.isdecimal():
            self.workers = int(self.workers)
        if isinstance(self.workers, int):
            require_range("client.workers", self.workers, 1, MAX_WORKERS)
        elif self.workers != "auto":
            raise UserError(f"client.workers must be auto or a number of processes, not {self.workers!r}")
        require_positive("client.connect_timeout_s", self.connect_timeout_s)
        require_positive("client.idle_timeout_s", self.idle_timeout_s)
        require_positive("client.total_timeout_s", self.total_timeout_s)
        require_range("client.max_failure_rate", self.max_failure_rate, 0, 1)
        for name, value in self.headers.items():
            if not HEADER_NAME.fullmatch(name) or not value.isprintable():
                raise UserError(f"client.headers: {name!r} needs a plain name and a value on one line")
        if self.ca_file is not None and not Path(self.ca_file).is_file():
            raise UserError(
                f"client.ca_file must be a PEM file of certificates: there is no file {self.ca_file}"
            )
