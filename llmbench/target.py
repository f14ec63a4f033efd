"""Where requests go, and how to reach it."""

import ssl
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    url: str
    """The server's root: no trailing slash, no `/v1`, no credentials and no query."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """Credentials included."""
    query: str = field(default="", repr=False)
    ca_pem: str | None = field(default=None, repr=False)
    """The certificates themselves, since a worker on another host has no such file."""
    api_prefix: str = "/v1"
    """What stands between `url` and an API's path. It is empty when `url` is the API's whole base."""

    def address(self, path: str) -> str:
        return f"{self.url}{path}?{self.query}" if self.query else self.url + path

    def api_address(self, path: str) -> str:
        """The address of an API's path, such as `/chat/completions`."""
        return self.address(self.api_prefix + path)

    def ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self.ca_pem)
