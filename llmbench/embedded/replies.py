"""Reply bodies and stream events, in vLLM's shapes."""

import time
import uuid
from collections.abc import Callable
from http import HTTPStatus
from itertools import accumulate
from typing import Any

from llmbench.embedded.protocol import Body, StreamOptions
from llmbench.embedded.sequence import Sequence, Update

Json = dict[str, Any]


def error_body(message: str, status: int, param: str | None = None) -> Json:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


class Reply:
    """Gathers one request's updates, and renders them as events or as a whole."""

    def __init__(
        self,
        body: Body,
        seq: Sequence,
        model: str,
        chat: bool,
        speculative_tokens: int,
        spell: Callable[[int], str],
    ) -> None:
        """`spell` gives a token's text."""
        self._chat, self._spell = chat, spell
        self._text_offset = 0
        self._options = body.stream_options or StreamOptions()
        self._prompt_len = seq.prompt_len
        self._prompt_ids = seq.tokens[: seq.prompt_len].tolist() if body.return_token_ids else None
        self._total = Update()
        self._histogram = [0] * (speculative_tokens + 1)  # steps by the number of drafted tokens accepted
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex[:16]}",
            "object": f"chat.completion{'.chunk' if body.stream else ''}" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def add(self, update: Update) -> None:
        total = self._total
        total.tokens += update.tokens
        total.logprobs += update.logprobs
        total.text += update.text
        total.drafted += update.drafted
        total.accepted += update.accepted
        total.finish_reason, total.stop_reason = update.finish_reason, update.stop_reason
        if update.drafted:
            self._histogram[update.accepted] += 1

    def events(self, update: Update) -> list[Json]:
        """Add an update, and give its one event, with the role before the first and usage after the last."""
        events = []
        first = not self._total.tokens
        if first and self._chat:
            role = self._choice(Update(), delta={"role": "assistant", "content": ""})
            events.append(self._event(role) | {"prompt_token_ids": self._prompt_ids})
        self.add(update)
        if self._chat:
            choice = self._choice(update, delta={"content": update.text})
        else:
            choice = self._choice(
                update, text=update.text, prompt_token_ids=self._prompt_ids if first else None
            )
        events.append(self._event(choice))
        if update.finish_reason and self._options.include_usage:
            events.append(self._head | {"choices": []} | self._totals())
        return events

    def whole(self) -> Json:
        total, prompt = self._total, {"prompt_token_ids": self._prompt_ids}
        if self._chat:
            choice = self._choice(total, message={"role": "assistant", "content": total.text})
            return self._head | {"choices": [choice]} | prompt | self._totals()
        return self._head | {"choices": [self._choice(total, text=total.text, **prompt)]} | self._totals()

    def _choice(self, update: Update, **content: Any) -> Json:
        return {
            "index": 0,
            **content,
            "logprobs": self._logprobs(update) if update.logprobs else None,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason,
            "token_ids": update.tokens if self._prompt_ids and update.tokens else None,
        }

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._spell(token)
            is_whole = "\ufffd" not in text  # a token may be part of a character
            return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

        content = [
            entry(token, each.chosen) | {"top_logprobs": [entry(*other) for other in each.top]}
            for token, each in zip(update.tokens, update.logprobs, strict=True)
        ]
        if self._chat:
            return {"content": content}
        *offsets, self._text_offset = accumulate(
            (len(each["token"]) for each in content), initial=self._text_offset
        )
        return {
            "text_offset": offsets,
            "tokens": [each["token"] for each in content],
            "token_logprobs": [each["logprob"] for each in content],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in (*each["top_logprobs"], each)}
                for each in content
            ],
        }

    def _event(self, choice: Json) -> Json:
        event: Json = self._head | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            event["usage"] = self._totals()["usage"]
        return event

    def _totals(self) -> Json:
        total = self._total
        totals: Json = {
            "usage": {
                "prompt_tokens": self._prompt_len,
                "total_tokens": self._prompt_len + len(total.tokens),
                "completion_tokens": len(total.tokens),
                "prompt_tokens_details": {"cached_tokens": 0},
            }
        }
        if len(self._histogram) > 1:
            steps = sum(self._histogram)
            speculation = {
                "mean_acceptance_length": 1 + total.accepted / steps if steps else 1.0,
                "draft_acceptance_rate": total.accepted / total.drafted if steps else 0.0,
                "acceptance_histogram": self._histogram,
                "num_spec_steps": steps,
                "num_accepted_draft_tokens": total.accepted,
                "num_draft_tokens": total.drafted,
                "num_spec_tokens": len(self._histogram) - 1,
            }
            totals["metrics"] = {"speculative_decoding": speculation}
        return totals
