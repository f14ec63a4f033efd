"""Joins a plan's prompts to a server's dialect."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmbench.config.sampling import SamplingConfig
from llmbench.engines.engine import Engine
from llmbench.engines.request_format import RequestFormat
from llmbench.plan import Conversation, Plan, Synthetic, Turn
from llmbench.workloads.prompts import PromptBuilder
from llmbench.workloads.tokenizer import Tokenizer


@dataclass(frozen=True)
class RequestBodies:
    prompts: PromptBuilder
    request_format: RequestFormat
    tokenizer: Tokenizer | None
    ignore_eos: bool
    truncate_prompt_tokens: int | None

    @classmethod
    def of(
        cls, plan: Plan, engine: Engine, sampling: SamplingConfig, tokenizer: Tokenizer | None
    ) -> "RequestBodies":
        prompts = PromptBuilder(plan, tokenizer, engine.takes_token_ids)
        request_format = engine.request_format(sampling, plan.endpoint)
        return cls(prompts, request_format, tokenizer, sampling.ignore_eos, sampling.truncate_prompt_tokens)

    @property
    def path(self) -> str:
        return self.request_format.path

    def encode(self, conversation: Conversation, turn: int, answers: Sequence[str]) -> bytes:
        planned = conversation.turns[turn]
        return self.request_format.encode(
            self.prompts.build(conversation, turn, answers),
            planned.max_tokens,
            exact_output=planned.exact_output,
            adapter=conversation.adapter,
            overrides=planned.sampling,
        )

    def asked_tokens(self, turn: Turn) -> tuple[int | None, int | None]:
        own = turn.sampling or {}
        prompt_tokens = None
        if isinstance(turn.prompt, Synthetic):
            cut_at = own.get("truncate_prompt_tokens", self.truncate_prompt_tokens)
            prompt_tokens = min(turn.prompt.length, cut_at or turn.prompt.length)
        is_forced = turn.exact_output or own.get("ignore_eos", self.ignore_eos)
        return prompt_tokens, turn.max_tokens if is_forced else None

    def count_tokens(self, text: str) -> int | None:
        return None if self.tokenizer is None else self.tokenizer.count(text)
