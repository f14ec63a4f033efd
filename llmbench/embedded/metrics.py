"""Prometheus series, under vLLM's names."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge

from llmbench.embedded.engine import Engine
from llmbench.embedded.sequence import Sequence, Update


class Metrics:
    def __init__(self, engine: Engine, model_name: str) -> None:
        self.registry = CollectorRegistry()
        labels = {"engine": "0", "model_name": model_name}
        scheduler, positions = engine.scheduler, range(engine.drafter.num_tokens)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"vllm:{name}", meaning, labels, registry=self.registry).labels(**labels).set_function(read)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"vllm:{name}", meaning, labels, registry=self.registry).labels(**labels)

        gauge("num_requests_running", "Requests in the batch.", lambda: len(scheduler.running))
        gauge("num_requests_waiting", "Requests in the queue.", lambda: len(scheduler.waiting))
        gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", scheduler.cache_usage)
        self._prompt = counter("prompt_tokens", "Prompt tokens processed.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        if positions:
            self._drafts = counter("spec_decode_num_drafts", "Drafts verified.")
            self._drafted = counter("spec_decode_num_draft_tokens", "Tokens drafted.")
            self._accepted = counter("spec_decode_num_accepted_tokens", "Drafted tokens accepted.")
            by_position = Counter(
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "Drafted tokens accepted at each position.",
                [*labels, "position"],
                registry=self.registry,
            )
            self._accepted_at = [by_position.labels(**labels, position=position) for position in positions]

    def record(self, seq: Sequence, update: Update) -> None:
        if update.tokens and seq.length - len(update.tokens) == seq.prompt_len:
            self._prompt.inc(seq.prompt_len)
        self._generated.inc(len(update.tokens))
        if update.drafted:
            self._drafts.inc()
            self._drafted.inc(update.drafted)
            self._accepted.inc(update.accepted)
            for counter in self._accepted_at[: update.accepted]:
                counter.inc()
