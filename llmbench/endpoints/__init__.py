"""What is sent to each API and how its reply is read. A new API is one module and one entry here."""

from llmbench.endpoints import chat, completions, embeddings, messages, rerank, responses
from llmbench.endpoints.base import Asked, Batch, Endpoint, Prompt
from llmbench.endpoints.reply import Reply, error_message

__all__ = ["ENDPOINTS", "Asked", "Batch", "Endpoint", "Prompt", "Reply", "endpoint_at", "error_message"]

ENDPOINTS: dict[str, Endpoint] = {
    "chat": chat.ENDPOINT,
    "completions": completions.ENDPOINT,
    "responses": responses.ENDPOINT,
    "messages": messages.ENDPOINT,
    "embeddings": embeddings.ENDPOINT,
    "rerank": rerank.ENDPOINT,
}


def endpoint_at(url_path: str) -> str | None:
    """The name of the API that a URL's path ends in, whatever comes before it."""
    path = url_path.partition("?")[0].rstrip("/")
    matches = [name for name, endpoint in ENDPOINTS.items() if path.endswith(endpoint.path)]
    return max(matches, key=lambda name: len(ENDPOINTS[name].path), default=None)
