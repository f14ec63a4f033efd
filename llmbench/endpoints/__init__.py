"""Writes each API's requests and reads its replies. To add an API, write a module and list it in `ENDPOINTS`."""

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
    """Names the API that a URL's path ends in: `/openai/v1/embeddings` gives `embeddings`."""
    path = url_path.partition("?")[0].rstrip("/")
    matches = [name for name, endpoint in ENDPOINTS.items() if path.endswith(endpoint.path)]
    return max(matches, key=lambda name: len(ENDPOINTS[name].path), default=None)
