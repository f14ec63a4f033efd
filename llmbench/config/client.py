"""The `client` group: how the load is sent."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from llmbench.config.rules import Between, Positive, Rule, Section, require_range
from llmbench.core.errors import UserError

MAX_WORKERS = 1024
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~\w-]+", re.ASCII)


class _HeaderName(Rule):
    def allows(self, value: str) -> bool:
        return bool(HEADER_NAME.fullmatch(value))

    def __str__(self) -> str:
        return "the name of an HTTP header"


HEADER = _HeaderName()


@dataclass
class ClientConfig(Section):
    section = "client"

    workers: int | str = "auto"
    """How many processes send the load. `auto` chooses from the planned load and the free cores."""
    ray_address: str | None = None
    """The Ray cluster on which the workers run, for a load that one machine can't send."""
    headers: dict[str, str] = field(default_factory=dict)
    """Headers for every request, each given as `+client.headers.NAME=VALUE`. Their values are never saved."""
    session_header: Annotated[str | None, HEADER] = None
    """The header that carries each conversation's id, by which a router can keep it on one replica."""
    ca_file: str | None = None
    """A PEM file of the certificates to trust for HTTPS."""
    connect_timeout_s: Annotated[float, Positive()] = 10.0
    """How long a request waits for a connection."""
    idle_timeout_s: Annotated[float, Positive()] = 120.0
    """How long a request waits for the next byte of its reply."""
    total_timeout_s: Annotated[float, Positive()] = 3600.0
    """How long a whole reply may take."""
    max_failure_rate: Annotated[float, Between(0, 1)] = 0.05
    """The share of failed requests above which the run itself has failed."""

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
        if self.session_header and self.session_header.lower() in map(str.lower, self.headers):
            raise UserError(f"client.headers would give every conversation the same {self.session_header}")
        if self.ca_file is not None and not Path(self.ca_file).is_file():
            raise UserError(
                f"client.ca_file must be a PEM file of certificates: there is no file {self.ca_file}"
            )

    def session_headers(self, conversation_id: str) -> dict[str, str] | None:
        """A file's ids can be any text, so they are percent-encoded."""
        return (
            {self.session_header: quote(conversation_id, errors="replace")} if self.session_header else None
        )
