"""Asks a running server what it serves."""

from pathlib import Path

import msgspec
from msgspec import Struct

from llmbench.config.engine import EngineConfig
from llmbench.engines.control import Control, NoReplyError
from llmbench.engines.dialects import DIALECTS
from llmbench.engines.dialects.base import Dialect, Server
from llmbench.errors import UserError
from llmbench.load.stream import error_message
from llmbench.records import Check

MAX_NAMES_SHOWN = 10


class _Meta(Struct):
    n_vocab: int | None = None


class _Card(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: _Meta | None = None


class _Listing(Struct):
    data: list[_Card]


def discover(
    control: Control, dialect: Dialect, config: EngineConfig, timeout_s: float
) -> tuple[Server, list[Check]]:
    cards = _list_models(control, config, timeout_s)
    card, checks = _choose_model(cards, config)
    server = Server(
        model=card.id,
        owner=card.owned_by,
        tokenizer=card.root or card.id,
        max_model_len=card.max_model_len,
        vocab_size=card.meta.n_vocab if card.meta else None,
        adapters=[each.id for each in cards if each.parent and each.id != card.id],
    )
    if dialect.discover:
        dialect.discover(control, server)
    if server.tokenizer and server.tokenizer.startswith("/") and not Path(server.tokenizer).exists():
        server.tokenizer = card.id  # the folder is on the server's machine
    proper = next((name for name, each in DIALECTS.items() if each.owner == server.owner), config.name)
    if proper != config.name and (config.name, proper) != ("vllm", "embedded"):
        message = (
            f"This server has its own dialect, and engine={config.name} does not speak it. Use engine={proper}, "
            "or lengths, sampling defaults, adapters and the prefix cache may not be what the config says."
        )
        checks.append(Check("dialect", message))
    return server, checks


def _list_models(control: Control, config: EngineConfig, timeout_s: float) -> list[_Card]:
    url = control.target.url
    try:
        status, body = control.request("/v1/models", timeout_s=timeout_s)
    except NoReplyError as error:
        hint = "Set client.ca_file" if "CERTIFICATE_VERIFY" in str(error) else "Is a server running there?"
        raise UserError(f"engine.url: {url} did not answer ({error}). {hint}") from None
    if status == 200:
        try:
            return msgspec.json.decode(body, type=_Listing).data
        except (ValueError, RecursionError):
            pass
    words = f"HTTP {status}: {control.secrets.mask(error_message(body))[:300]}"
    if status == 401 or (status == 403 and not config.model):
        raise UserError(f"{url} refused access ({words}). Name the key's variable in engine.api_key_env")
    if not config.model:
        raise UserError(f"{url}/v1/models lists no models ({words}). Check engine.url, or set engine.model")
    return []


def _choose_model(cards: list[_Card], config: EngineConfig) -> tuple[_Card, list[Check]]:
    bases = [card for card in cards if not card.parent]
    names = ", ".join(card.id for card in bases[:MAX_NAMES_SHOWN]) or "none"
    if not config.url:
        return (bases[0] if bases else _Card(str(config.model))), []
    if not config.model:
        if len({card.root or card.id for card in bases}) != 1:
            raise UserError(f"Set engine.model: the server lists {len(bases)} models ({names})")
        return bases[0], []
    named = [card for card in cards if card.id == config.model]
    if named and named[0].parent and config.name != "openai":
        raise UserError(f"engine.model={config.model} is an adapter: choose it with workload.adapter_mix")
    if matches := named or [card for card in bases if card.root == config.model]:
        return matches[0], []
    if not bases:
        return _Card(config.model), []
    message = f"The server does not list engine.model={config.model}, and may run another. It lists: {names}."
    return _Card(config.model, bases[0].owned_by), [Check("unlisted_model", message)]
