"""The step: schedule, draft, run the model, sample, verify."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from llmbench.embedded.attention import KVCache, Span
from llmbench.embedded.detokenizer import Detokenizer
from llmbench.embedded.drafters import Drafter
from llmbench.embedded.model import Model
from llmbench.embedded.sampler import FAILED, Row, SamplingState, sample_with_logprobs
from llmbench.embedded.scheduler import Scheduler
from llmbench.embedded.sequence import Logprobs, Sequence, Update

log = logging.getLogger(__name__)


@dataclass
class _Slot:
    """What a sequence holds while it runs."""

    cache: KVCache
    sampling: SamplingState
    text: Detokenizer


class Engine:
    """Only one thread may call `step`. Any thread may add a sequence or cancel one."""

    def __init__(
        self, model: Model, tokenizer: Any, drafter: Drafter, scheduler: Scheduler, max_model_len: int
    ) -> None:
        self.model, self.tokenizer, self.drafter, self.scheduler = model, tokenizer, drafter, scheduler
        self.max_model_len = max_model_len
        self.vocab_size: int = model.config.vocab_size
        configured = model.module.generation_config.eos_token_id
        eos_ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
        self.eos_ids = frozenset(i for i in eos_ids if i is not None and i < self.vocab_size)
        self._slots: dict[Sequence, _Slot] = {}

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, seq: Sequence) -> None:
        self.scheduler.waiting.append(seq)

    def generate(self, sequences: list[Sequence]) -> list[list[Update]]:
        """Run sequences to their end, without a server. Returns the updates of each."""
        updates: dict[Sequence, list[Update]] = {seq: [] for seq in sequences}
        for seq in sequences:
            self.add(seq)
        while self.busy:
            for seq, update in self.step():
                if update.error:
                    raise RuntimeError(update.error)
                updates[seq].append(update)
        return list(updates.values())

    @torch.inference_mode()
    def step(self) -> list[tuple[Sequence, Update]]:
        for seq in self.scheduler.drop_cancelled():
            self._release(seq)
        try:
            for seq in self.scheduler.admit():
                self._slots[seq] = _Slot(
                    self.model.layout.new_cache(seq.max_len),
                    SamplingState(seq, self.eos_ids, self.vocab_size, self.model.device),
                    Detokenizer(self.tokenizer.backend_tokenizer, seq),
                )
            self.drafter.propose(self.scheduler.running)
            updates = self._run(self.scheduler.schedule()) if self.scheduler.running else []
        except Exception as error:  # such as running out of memory; only this batch fails, not the queue
            log.exception("A step failed")
            updates = [(seq, Update(error=f"the engine failed: {error!r}")) for seq in self.scheduler.running]
        for seq, update in updates:
            if update.finish_reason or update.error:
                self._release(seq)
        return updates

    def _run(self, work: list[tuple[Sequence, int]]) -> list[tuple[Sequence, Update]]:
        work.sort(key=lambda item: item[0].adapter or "")
        tokens: list[int] = []
        spans, logit_rows = [], []
        rows: list[Row] = []
        for seq, stop in work:
            slot = self._slots[seq]
            for position in range(seq.length, stop + 1):  # none until the prompt's last chunk
                logit_rows.append(len(tokens) + position - 1 - seq.computed)
                rows.append((slot.sampling, position))
            tokens += seq.tokens[seq.computed : stop].tolist()
            spans.append(Span(slot.cache, seq.computed, stop, seq.adapter))
        logits, hidden = self.model.forward(tokens, spans, logit_rows)
        choices = iter(sample_with_logprobs(logits, rows))

        updates = []
        states_by_span = hidden.split_with_sizes([span.stop - span.start for span in spans])
        for (seq, stop), span, states in zip(work, spans, states_by_span, strict=True):
            if stop >= seq.length:
                updates.append((seq, self._verify(seq, [next(choices) for _ in range(seq.drafted + 1)])))
            seq.computed = min(stop, seq.length - 1)
            self.drafter.observe(seq, states[: seq.computed - span.start])
        return updates

    def _verify(self, seq: Sequence, choices: list[tuple[int, Logprobs | None]]) -> Update:
        """Keep the target's own choices up to and including the first that differs from the draft.

        This is rejection sampling for a deterministic draft: a drafted token is accepted with the target's
        probability for it, and otherwise replaced by a draw from the rest of the target's distribution.
        """
        slot = self._slots[seq]
        update = Update(drafted=seq.drafted)
        seq.drafted = 0
        for index, (token, logprobs) in enumerate(choices):
            if token == FAILED:
                return Update(error=slot.sampling.error)
            accepted = index < update.drafted and token == int(seq.tokens[seq.length])
            update.accepted += accepted
            update.tokens.append(token)
            if logprobs:
                update.logprobs.append(logprobs)
            seq.tokens[seq.length] = token
            seq.length += 1
            update.finish_reason, update.stop_reason = self._check_end(seq, token)
            if update.finish_reason or not accepted:
                break
        update.text = slot.text.release(finished=update.finish_reason is not None)
        return update

    def _check_end(self, seq: Sequence, token: int) -> tuple[str | None, str | int | None]:
        if token in self.eos_ids and not seq.params.ignore_eos:
            return "stop", None
        if token in seq.params.stop_token_ids:
            return "stop", token
        may_stop = seq.length - seq.prompt_len > seq.params.min_tokens
        if stop := self._slots[seq].text.add(token, may_stop):
            return "stop", stop
        return "length" if seq.length == seq.max_len else None, None

    def _release(self, seq: Sequence) -> None:
        self.scheduler.running.remove(seq)
        self._slots.pop(seq, None)
        self.drafter.release(seq)
