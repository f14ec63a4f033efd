"""Real streams of SGLang 1.0.1, which stand in for it where it is not installed."""

from pathlib import Path

import pytest

from llmbench.endpoints import ENDPOINTS

CAPTURES = Path(__file__).parent / "sglang_cpu/captures"


@pytest.mark.parametrize(
    ("api", "prompt_tokens", "cached_tokens"),
    [("chat", 31, 30), ("completions", 1, 0), ("messages", 31, 30), ("responses", 31, 24)],
)
def test_each_apis_stream_gives_the_servers_own_counts(api, prompt_tokens, cached_tokens):
    reply = ENDPOINTS[api].decode((CAPTURES / f"{api}.sse").read_bytes())
    assert (reply.status, reply.finish_reason, reply.reasoning) == ("ok", "length", "")
    assert (reply.prompt_tokens, reply.cached_tokens) == (prompt_tokens, cached_tokens)
    assert (reply.output_tokens, len(reply.chunk_ends)) == (3, 3)
