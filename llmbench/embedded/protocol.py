"""Request bodies, in vLLM's dialect of the OpenAI API: decoded, checked and turned into sequences."""

import logging
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from llmbench.embedded.processors import LogitsProcessor
from llmbench.embedded.sequence import Processor, SamplingParams, Sequence, Tokens

log = logging.getLogger(__name__)

_RANGES = {  # the low end, whether it is allowed itself, and the high end
    "temperature": (0, True, 100),
    "top_p": (0, False, 1),
    "min_p": (0, True, 1),
    "frequency_penalty": (-2, True, 2),
    "presence_penalty": (-2, True, 2),
    "repetition_penalty": (0, False, 1e6),
}
# Fields of OpenAI and vLLM that would change the reply, with the value at which each is off.
_UNSUPPORTED: dict[str, Any] = {
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "chat_template": None,
    "continue_final_message": False,
    "echo": False,
    "include_stop_str_in_output": False,
    "logits_processors": [],
    "n": 1,
    "prompt_logprobs": None,
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "suffix": "",
    "tools": [],
    "use_beam_search": False,
}
_Scalar = str | int | float | bool
_TopCount = Annotated[int, Meta(ge=0, le=20)]
_StopString = Annotated[str, Meta(min_length=1, max_length=1000)]


class RequestError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: str
    content: str | list[TextPart]


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(Struct):
    model: str | None = None
    lora_path: str | None = None
    prompt: str | list[int | str | list[int]] | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: float = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = -1
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Raw = Raw(b"{}")  # kept as bytes: a queued request must not hold 40,000 Python objects
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=64)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    vllm_xargs: dict[str, _Scalar | list[_Scalar]] = {}
    logprobs: bool | _TopCount = False  # chat takes a switch, and completions a count
    top_logprobs: _TopCount = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: str | None = None  # nothing to salt: there is no prefix cache
    user: str | None = None


def decode_body(data: bytes) -> Body:
    """A null is an omitted field. An unknown field is logged and ignored, as clients of vLLM expect."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        fields = {name: raw for name, raw in fields.items() if raw != Raw(b"null")}
        unknown = fields.keys() - set(Body.__struct_fields__)
        for name in unknown & _UNSUPPORTED.keys():
            value, off = msgspec.json.decode(fields[name]), _UNSUPPORTED[name]
            if value != off or type(value) is not type(off):
                raise RequestError(f"The embedded engine doesn't support `{name}`; leave it out.", name)
        body = msgspec.json.decode(msgspec.json.encode(fields), type=Body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"Invalid request body: {error}") from error
    if ignored := unknown - _UNSUPPORTED.keys():
        log.warning("Ignoring unknown request fields: %.200r", sorted(ignored))
    for name, (low, closed, high) in _RANGES.items():
        value = getattr(body, name)
        if not low <= value <= high or (value == low and not closed):
            raise RequestError(
                f"{name} must be in {'[' if closed else '('}{low}, {high:g}], got {value}.", name
            )
    if body.stream_options and not body.stream:
        raise RequestError("stream_options needs stream=true.", "stream_options")
    return body


def _top_logprobs(body: Body, chat: bool) -> int | None:
    if body.top_logprobs and not (chat and body.logprobs):
        message = "top_logprobs needs logprobs=true and the chat API. Completions take the count in logprobs."
        raise RequestError(message, "top_logprobs")
    if chat:
        return body.top_logprobs if body.logprobs else None
    return None if body.logprobs is False else int(body.logprobs)


@dataclass(frozen=True)
class RequestReader:
    """Checks a body against what is being served."""

    name: str
    adapters: tuple[str, ...]
    tokenizer: Any
    vocab_size: int
    max_model_len: int
    processors: tuple[type[LogitsProcessor], ...]

    def sequence(self, body: Body, chat: bool) -> Sequence:
        adapter = self.adapter(body)
        prompt = self._truncate(self.prompt(body, chat), body)
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        self._check_ids(prompt, "prompt")
        self._check_ids(body.stop_token_ids, "stop_token_ids")
        room = self.max_model_len - len(prompt)
        max_tokens = body.max_completion_tokens or body.max_tokens or max(1, room if chat else min(room, 16))
        if max_tokens > room:
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has "
                f"{len(prompt)} and the reply may have {max_tokens}. "
                "Shorten one, or set truncate_prompt_tokens.",
                "max_tokens" if room > 0 else "prompt",
            )
        if body.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens ({max_tokens}).", "min_tokens")
        params = SamplingParams(
            max_tokens=max_tokens,
            min_tokens=body.min_tokens,
            top_k=body.top_k,
            seed=None if body.seed == -1 else body.seed % 2**64,
            logit_bias=self._bias(body.logit_bias),
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop),
            stop_token_ids=frozenset(body.stop_token_ids),
            ignore_eos=body.ignore_eos,
            skip_special_tokens=body.skip_special_tokens,
            processors=self._processors(body.vllm_xargs),
            top_logprobs=_top_logprobs(body, chat),
            **{name: getattr(body, name) for name in _RANGES},
        )
        return Sequence(prompt, params, adapter)

    def adapter(self, body: Body) -> str | None:
        model = body.model or self.name
        if model != self.name and model not in self.adapters:
            served = ", ".join((self.name, *self.adapters))
            raise RequestError(f"The model `{model}` does not exist. Served: {served}.", "model", 404)
        if body.lora_path not in (None, model):
            raise RequestError(
                f"lora_path must equal model (`{model}`), which selects the adapter.", "lora_path"
            )
        return None if model == self.name else model

    def prompt(self, body: Body, chat: bool) -> list[int]:
        prompt: Any = self._render(body) if chat else body.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int):
            prompt = prompt[0]
        if isinstance(prompt, str):
            if len(prompt) > (limit := max(2_000_000, 16 * self.max_model_len)):
                raise RequestError(
                    f"The prompt has {len(prompt)} characters; the limit is {limit}.", "prompt"
                )
            # A chat template writes its own special tokens.
            special = not chat if body.add_special_tokens is None else body.add_special_tokens
            return list(self.tokenizer.encode(prompt, add_special_tokens=special, verbose=False))
        if prompt is None or not all(isinstance(token, int) for token in prompt):
            raise RequestError("prompt must be one text or one list of token ids.", "prompt")
        return list(prompt)

    def _render(self, body: Body) -> str:
        if not body.messages:
            raise RequestError("messages must hold at least one message.", "messages")
        if not self.tokenizer.chat_template:
            raise RequestError("This model has no chat template; use /v1/completions.", "messages")
        if "chat_template" in body.chat_template_kwargs:
            raise RequestError("A request can't bring its own chat template.", "chat_template_kwargs")
        messages = [
            {
                "role": m.role,
                "content": m.content if isinstance(m.content, str) else "\n".join(p.text for p in m.content),
            }
            for m in body.messages
        ]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=body.add_generation_prompt,
                    **body.chat_template_kwargs,
                )
            )
        except Exception as error:  # a template raises what it likes
            raise RequestError(f"The chat template refused the messages: {error}", "messages") from error

    def _truncate(self, prompt: list[int], body: Body) -> list[int]:
        keep = body.truncate_prompt_tokens
        if keep is None:
            return prompt
        if keep == -1:
            keep = max(1, self.max_model_len - (body.max_completion_tokens or body.max_tokens or 1))
        if not 0 < keep <= self.max_model_len:
            raise RequestError(
                f"truncate_prompt_tokens must be -1 or in [1, {self.max_model_len}].",
                "truncate_prompt_tokens",
            )
        return prompt[-keep:] if body.truncation_side == "left" else prompt[:keep]

    def _check_ids(self, ids: list[int], param: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{param} has token id {token}, outside [0, {self.vocab_size}).", param)

    def _bias(self, raw: Raw) -> tuple[Tokens, NDArray[np.float32]] | None:
        try:
            bias = msgspec.json.decode(raw, type=dict[int, Annotated[float, Meta(ge=-100, le=100)]])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            message = f"logit_bias must map token ids to numbers in [-100, 100]: {error}"
            raise RequestError(message, "logit_bias") from error
        self._check_ids(list(bias), "logit_bias")
        return (np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)) if bias else None

    def _processors(self, xargs: dict[str, Any]) -> tuple[Processor, ...]:
        known = {name for processor in self.processors for name in processor.arguments}
        if unused := xargs.keys() - known:
            raise RequestError(
                f"No loaded logits processor takes the vllm_xargs {sorted(unused)}. "
                f"Those taken are {sorted(known)}; start the engine with a processor for the others.",
                "vllm_xargs",
            )
        try:
            return tuple(p(xargs, self.tokenizer) for p in self.processors if xargs.keys() & set(p.arguments))
        except Exception as error:  # a user's code
            raise RequestError(f"A logits processor refused vllm_xargs: {error!r}", "vllm_xargs") from error
