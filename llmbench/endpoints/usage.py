"""Token counts, which every provider spells and adds up in its own way."""

from msgspec import Struct

from llmbench.endpoints.reply import Reply


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    # The Responses and Messages APIs
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    # DeepSeek, Moonshot and SGLang
    prompt_cache_hit_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def output(self) -> int | None:
        return _first_count(self.completion_tokens, self.output_tokens)

    @property
    def has_input_counts(self) -> bool:
        through_cache = self.cache_read_input_tokens or self.cache_creation_input_tokens
        return bool(self.prompt_tokens or self.input_tokens or through_cache)

    @property
    def has_counts(self) -> bool:
        """Some servers send a usage of zeros on the events that have none to report."""
        return bool(self.has_input_counts or self.output or self.total_tokens)


def read_usage(usage: Usage, reply: Reply) -> None:
    """Sets the reply's counts so that the prompt includes its cached part, and the output its reasoning."""
    before = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
    after = usage.completion_tokens_details or usage.output_tokens_details or _Details()
    prompt, output = _first_count(usage.prompt_tokens, usage.input_tokens), usage.output
    cached = _first_count(
        before.cached_tokens,
        usage.cache_read_input_tokens,
        usage.prompt_cache_hit_tokens,
        usage.cached_tokens,
    )
    reasoning = _first_count(after.reasoning_tokens, after.thinking_tokens, usage.reasoning_tokens)
    # A total above prompt plus output shows that the server left cached or reasoning tokens out of those two.
    surplus = None
    if usage.total_tokens and prompt is not None and output is not None:
        surplus = usage.total_tokens - prompt - output

    through_cache = (cached or 0) + (usage.cache_creation_input_tokens or 0)
    is_anthropic = usage.prompt_tokens is None and usage.input_tokens_details is None and surplus is None
    surplus_has_cache = surplus != reasoning and surplus in (through_cache, through_cache + (reasoning or 0))
    if prompt is not None and (is_anthropic or through_cache > prompt or surplus_has_cache):
        prompt += through_cache
        surplus = surplus and max(surplus - through_cache, 0)

    if output is not None:
        if reasoning is None and surplus and surplus > 0:  # Gemini counts its thinking in the total alone
            reasoning = surplus
        more_events_than_tokens = bool(reply.reasoning) and len(reply.chunk_ends) > output and surplus is None
        if reasoning and (reasoning == surplus or reasoning > output or more_events_than_tokens):
            output += reasoning

    reply.prompt_tokens = _first_count(prompt, reply.prompt_tokens)
    reply.output_tokens = _first_count(output, reply.output_tokens)
    reply.cached_tokens = _first_count(cached, reply.cached_tokens)
    reply.reasoning_tokens = _first_count(reasoning, reply.reasoning_tokens)


def _first_count(*counts: int | None) -> int | None:
    """Returns the first count above zero. Failing that, it returns 0 if a count is 0, and otherwise None."""
    for count in counts:
        if count and count > 0:
            return count
    return 0 if 0 in counts else None
