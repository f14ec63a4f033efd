"""A model's tokenizer and chat template, without the seconds that importing transformers takes."""

import contextlib
import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from llmbench.core.errors import UserError
from llmbench.core.plan import Message
from llmbench.sources.messages import message_text

OPTIONAL_FILES = ["chat_template.jinja", "config.json", "tokenizer_config.json"]
"""The files to fetch beside tokenizer.json, in order. A cache that knows of the last one is complete."""
MAX_WORD_CANDIDATES = 8192


@dataclass(eq=False)
class Tokenizer:
    name: str
    backend: Any
    """A `tokenizers.Tokenizer`."""
    chat_template: str | None
    named_tokens: dict[str, str]
    """`bos_token` and the like, which templates refer to."""
    vocab_size: int
    """The model's vocabulary size if it is known, since some models pad theirs beyond the tokenizer's."""

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids of special tokens and of all added tokens, since some control tokens are not marked as special."""
        named = (self.backend.token_to_id(token) for token in self.named_tokens.values())
        return frozenset(self.backend.get_added_tokens_decoder()) | {
            each for each in named if each is not None
        }

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return sorted(set(range(self.backend.get_vocab_size(with_added_tokens=False))) - self.special_ids)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def count(self, text: str) -> int:
        return len(self.backend.encode(text, add_special_tokens=False))

    def count_prompt(self, prompt: str | list[Message], tools: list[Any] | None = None) -> int:
        """Counts as a server does: a text gains the tokenizer's special tokens, and messages gain the chat template."""
        if isinstance(prompt, str):
            return len(self.backend.encode(prompt))
        return self.count(self.render_chat(prompt, tools))

    def drop_start(self, text: str, tokens: int) -> str:
        offsets = self.backend.encode(text, add_special_tokens=False).offsets
        return text[offsets[tokens][0] :] if tokens < len(offsets) else ""

    def split(self, text: str) -> tuple[list[int], list[str]]:
        """Each token's id, and its part of the text. The parts joined are the text again."""
        encoded = self.backend.encode(text, add_special_tokens=False)
        ends = [end for _, end in encoded.offsets]
        return list(encoded.ids), [text[start:end] for start, end in pairwise([0, *ends])]

    @cached_property
    def single_token_words(self) -> list[str]:
        """Words that are one token each, first in a text or after a space."""
        tokens = map(self.backend.id_to_token, self.ordinary_ids)
        matches = (re.fullmatch("[Ġ▁ ]?([a-z]{2,})", token or "") for token in tokens)
        words = list(dict.fromkeys(match[1] for match in matches if match))[:MAX_WORD_CANDIDATES]
        pairs = self.backend.encode_batch_fast([f"{word} {word}" for word in words], add_special_tokens=False)
        return [word for word, pair in zip(words, pairs, strict=True) if len(pair) == 2]

    def render_chat(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The prompt up to the start of the assistant's answer. With no template, blank lines join the texts."""
        messages = [_for_template(message) for message in messages]
        if self.chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            template = _compile(self.chat_template)
            return str(
                template.render(
                    messages=messages, tools=tools, add_generation_prompt=True, **self.named_tokens
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"The chat template of {self.name} refuses a conversation: {error}") from None

    def chat_as_completion(self, messages: list[Message]) -> str:
        """The rendered chat, less the start token that the server's tokenizer will add again."""
        return self.render_chat(messages).removeprefix(self._added_start)

    @cached_property
    def _added_start(self) -> str:
        start = self.named_tokens.get("bos_token", "")
        return start if self.backend.encode("a").tokens[:1] == [start] else ""


def _for_template(message: Message) -> Message:
    """The message as servers give it to a template: its content is one text, and tool arguments are parsed."""
    message = message | {"content": message_text(message)}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message


def load_tokenizer(name_or_dir: str) -> Tokenizer:
    import tokenizers

    try:
        folder = _find_folder(name_or_dir)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        config, model = (_read_json(folder / name) for name in ("tokenizer_config.json", "config.json"))
    except Exception as error:  # tokenizers raises plain Exception
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load a tokenizer for {name_or_dir!r} ({cause}). "
            "Set engine.tokenizer to a Hugging Face name, or to a folder that has tokenizer.json"
        ) from None
    backend.no_truncation()
    backend.no_padding()
    template = config.get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    named_tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    vocab_size = max(backend.get_vocab_size(), model.get("vocab_size") or 0)
    return Tokenizer(name_or_dir, backend, template, named_tokens, vocab_size)


def _find_folder(name_or_dir: str) -> Path:
    local = Path(name_or_dir).expanduser()
    if local.exists():
        return local if local.is_dir() else local.parent

    if cached := _cached_folder(name_or_dir):
        return cached

    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()  # the files are small, and this bar is drawn even into a pipe
    # Each file is fetched by name, because some mirrors serve a model's files but cannot list them.
    folder = Path(huggingface_hub.hf_hub_download(name_or_dir, "tokenizer.json")).parent
    for name in OPTIONAL_FILES:
        try:
            huggingface_hub.hf_hub_download(name_or_dir, name)
        except Exception as error:
            if not _is_not_found(error):
                raise
    return folder


def _cached_folder(name: str) -> Path | None:
    """Reads the hub's documented cache layout, since importing its client takes longer than loading a tokenizer."""
    from huggingface_hub.constants import HF_HUB_CACHE

    model = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if not (model / "refs/main").is_file():
        return None
    folder, absent = (model / kind / (model / "refs/main").read_text() for kind in ("snapshots", ".no_exist"))
    is_complete = any((each / OPTIONAL_FILES[-1]).is_file() for each in (folder, absent))
    return folder if is_complete and (folder / "tokenizer.json").is_file() else None


def _is_not_found(error: BaseException | None) -> bool:
    """The hub's client wraps a mirror's plain 404 in the same error as a lost connection."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return error is not None and (status == 404 or _is_not_found(error.__cause__))


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


@cache
def _compile(template: str) -> Any:
    """Compiles a chat template in the same Jinja environment as transformers does."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals.update(
        raise_exception=raise_exception,
        strftime_now=lambda layout: datetime.now().strftime(layout),
        documents=None,
    )
    # A generation block only marks the assistant's text for training.
    template = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: f"{tag[1]}{tag[2] or ''}with", template)
    return environment.from_string(template)
