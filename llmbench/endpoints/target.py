"""A server's address and credentials, and a request that is ready to be sent there."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from llmbench.core.redaction import mask_config
from llmbench.endpoints.constraint import Constraint

USUAL_REPLICA_HEADERS = (
    # nginx and HAProxy, as they are usually configured
    *("X-Upstream", "X-Upstream-Addr", "X-Upstream-Host", "X-Backend", "X-Backend-Server"),
    # Kubernetes' inference gateway, llm-d and AIBrix
    *("x-gateway-destination-endpoint", "x-inference-pod", "target-pod"),
    # LiteLLM
    *("x-litellm-model-api-base", "x-litellm-model-id"),
)
MAX_NAMED_REPLICAS = 256
MAX_REPLICA_NAME_CHARS = 100
OTHER_REPLICAS = "other"


@dataclass(frozen=True)
class Target:
    url: str
    """The server's root: no trailing slash, no `/v1`, no credentials and no query."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """Every request carries these headers, which include the credentials."""
    query: str = field(default="", repr=False)
    ca_pem: str | None = field(default=None, repr=False)
    """The certificates themselves, since a worker on another host has no such file."""
    api_prefix: str = "/v1"
    """The path between `url` and an API's own path. It is empty when `url` is the API's whole base."""
    replica_headers: tuple[str, ...] = ()
    """The headers of a reply in which a router may name the replica that served it."""
    _replica_names: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        """The URL as it is shown. A gateway's path may hold a key."""
        return str(mask_config(self.url, ("url",)))

    def replica_in(self, headers: Mapping[str, str]) -> str | None:
        """The number of names is limited, in case the header differs for every request."""
        value = next(filter(None, map(headers.get, self.replica_headers)), None)
        if value is not None and value not in self._replica_names:
            if len(self._replica_names) == MAX_NAMED_REPLICAS:
                return OTHER_REPLICAS
            # After a retry, nginx lists every server that it tried, and the last one answered.
            name = mask_config(re.split(", | : ", value)[-1], ("url",))
            self._replica_names[value] = re.sub(r"[^ -~]", "?", name[:MAX_REPLICA_NAME_CHARS])
        return value and self._replica_names[value]

    def address(self, path: str) -> str:
        return f"{self.url}{path}?{self.query}" if self.query else self.url + path

    def api_address(self, path: str) -> str:
        """The address of an API's path, such as `/chat/completions`."""
        return self.address(self.api_prefix + path)

    @property
    def api_key(self) -> str | None:
        return bearer_token(self.headers)

    def ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self.ca_pem)


@dataclass(frozen=True)
class Route:
    """The path and the headers that all of one tenant's requests to one API share."""

    path: str
    """The API's path, which follows the target's `api_prefix`."""
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """These headers replace the target's headers of the same names, in any letter case."""


@dataclass(slots=True)
class Request:
    """One encoded request. The driver reads the first three fields, and the rest are for judging the reply."""

    route: Route
    body: bytes
    max_tokens: int
    """The limit on the reply's bytes is computed from this. A batch gives its expected size in tokens' worth."""
    least_prompt_tokens: int | None = None
    results: int | None = None
    """How many embeddings or scores the reply must hold."""
    constraint: Constraint | None = None
    optional_fields: tuple[str, ...] = ()
    """The body's fields that `sampling.omit` can leave out."""
    prompt_digest: str | None = None
    keeps_positions: bool = False
    """Whether the record keeps the token probabilities that the body asks for."""
    headers: dict[str, str] | None = None
    """The headers of this request alone."""
    size_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.size_bytes = len(self.body)


def bearer_token(headers: Mapping[str, str]) -> str | None:
    value = next((value for name, value in headers.items() if name.lower() == "authorization"), "")
    scheme, _, token = value.partition(" ")
    return token if scheme.lower() == "bearer" else None
