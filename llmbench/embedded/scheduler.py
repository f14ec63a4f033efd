"""Continuous batching: which sequences run in a step, and how many tokens of each."""

from collections import deque

from llmbench.embedded.sequence import Sequence


class Scheduler:
    """First come, first served. A sequence is admitted when its longest reply fits, so none is preempted."""

    def __init__(self, max_batch: int, cache_tokens: int, prefill_tokens: int) -> None:
        self.max_batch = max_batch
        self.cache_tokens = cache_tokens
        self.prefill_tokens = prefill_tokens
        self.waiting: deque[Sequence] = deque()  # the HTTP thread appends to it, so iterate over a copy
        self.running: list[Sequence] = []

    def drop_cancelled(self) -> list[Sequence]:
        """Forget the cancelled sequences that wait, and return those that run."""
        for seq in [seq for seq in self.waiting.copy() if seq.cancelled]:
            self.waiting.remove(seq)
        return [seq for seq in self.running if seq.cancelled]

    def admit(self) -> list[Sequence]:
        """Start the waiting sequences whose prefill can begin in this step."""
        admitted = []
        free = self.cache_tokens - sum(seq.max_len for seq in self.running)
        backlog = sum(seq.prompt_len - seq.computed for seq in self.running if not seq.decoding)
        while (
            self.waiting
            and len(self.running) < self.max_batch
            and backlog < self.prefill_tokens
            and self.waiting[0].max_len <= free
        ):
            seq = self.waiting.popleft()
            free -= seq.max_len
            backlog += seq.prompt_len
            self.running.append(seq)
            admitted.append(seq)
        return admitted

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Each sequence with the position to compute up to. Prompts share a budget of tokens."""
        work, budget = [], self.prefill_tokens
        for seq in self.running:
            if seq.decoding:
                work.append((seq, seq.length + seq.drafted))
            elif budget:
                count = min(budget, seq.prompt_len - seq.computed)
                budget -= count
                work.append((seq, seq.computed + count))
        return work

    def cache_usage(self) -> float:
        return sum(seq.computed for seq in self.running.copy()) / self.cache_tokens
