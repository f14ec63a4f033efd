"""Asks a running server where its API is and what it serves."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from llmbench.config.engine import EngineConfig
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.redaction import quoted
from llmbench.endpoints import ENDPOINTS, error_message
from llmbench.endpoints.advice import KEY_HINT
from llmbench.endpoints.target import Target
from llmbench.engines.control import AZURE_DEPLOYMENTS, Control, NoReplyError, Response
from llmbench.engines.dialects import DIALECTS
from llmbench.engines.dialects.base import Dialect, ServerInfo
from llmbench.engines.process import READY_POLL_S

API_PATHS = sorted((endpoint.path for endpoint in ENDPOINTS.values()), key=len, reverse=True)
MAX_NAMES_SHOWN = 10
STILL_STARTING = (502, 503, 504)  # from a server that is loading its model, or from the proxy before it
NO_SUCH_ROUTE = (403, 404, 405, 501)  # some gateways answer 403 for an unknown path
WAIT_HINT = "To wait for a server that is still starting, set engine.startup_timeout_s=600"
TLS_HINTS = {
    "CERTIFICATE_VERIFY": "Set client.ca_file",
    "WRONG_VERSION_NUMBER": "It may not speak TLS: try http://",
    "record layer failure": "It may not speak TLS: try http://",
}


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


@dataclass(frozen=True)
class Replica:
    """One running server."""

    control: Control
    server: ServerInfo
    checks: list[Check]


def wait_for_servers(targets: list[Target], dialect: Dialect, timeout_s: float) -> None:
    """Waits for attached servers that may still be starting."""
    deadline_s = time.monotonic() + timeout_s
    path = dialect.launcher.ready_path if dialect.launcher else "/v1/models"
    for target in targets:
        control = Control(replace(target, url=_without_api_path(target.url)))
        while reason := _why_not_ready(control, path):
            if time.monotonic() > deadline_s:
                raise UserError(
                    f"engine.url: {control.target.name} was not ready within "
                    f"engine.startup_timeout_s={timeout_s:g} ({reason})"
                )
            time.sleep(READY_POLL_S)


def _why_not_ready(control: Control, path: str) -> str | None:
    try:
        status = control.request(path).status
    except NoReplyError as error:
        # Waiting mends no TLS error, and discovery explains it.
        return None if _tls_hint(error) else str(error)
    return f"HTTP {status}" if status in STILL_STARTING else None


def _tls_hint(error: NoReplyError) -> str | None:
    return next((hint for sign, hint in TLS_HINTS.items() if sign in str(error)), None)


def discover(target: Target, dialect: Dialect, config: EngineConfig, timeout_s: float) -> Replica:
    target = replace(target, url=_server_root(target))
    if AZURE_DEPLOYMENTS in target.url and not config.model:
        deployment = target.url.partition(AZURE_DEPLOYMENTS)[2].partition("/")[0]
        config = replace(config, model=unquote(deployment))
    api_prefix, cards = _find_api(Control(target), config, timeout_s)
    control = Control(replace(target, api_prefix=api_prefix))
    card, checks = _choose_model(cards, config)
    server = ServerInfo(
        model=card.id,
        owner=card.owned_by,
        tokenizer=card.root or card.id,
        max_model_len=card.max_model_len,
        vocab_size=card.meta.n_vocab if card.meta else None,
        adapters=[each.id for each in cards if each.parent and each.id != card.id],
    )
    if dialect.discover:
        dialect.discover(control, server, config)
    if server.tokenizer and server.tokenizer.startswith("/") and not Path(server.tokenizer).exists():
        server.tokenizer = card.id  # the folder is on the server's machine
    # llama.cpp knows adapters by their order alone, and the user's come first.
    server.adapters = list(dict.fromkeys(config.lora.names + server.adapters[len(config.lora.names) :]))
    proper = next((name for name, each in DIALECTS.items() if each.owner == server.owner), config.name)
    if proper != config.name and (config.name, proper) != ("vllm", "embedded"):
        message = (
            f"The config has engine={config.name}, but the server calls itself {server.owner}. Use engine={proper}, "
            "or output lengths, sampling defaults, adapters and the prefix cache may differ from the config."
        )
        checks.append(Check("dialect", message))
    return Replica(control, server, checks)


def compare_replicas(replicas: list[Replica]) -> list[Check]:
    """Refuses replicas whose model name or adapters differ, because all get the same request bodies.

    Any other difference is a warning.
    """
    if len({each.control.target.api_address("") for each in replicas}) < len(replicas):
        raise UserError("Two addresses in engine.url lead to the same API. Name each replica once")
    first = replicas[0]
    differences = []
    for other in replicas[1:]:
        ours, theirs = _traits(first.server), _traits(other.server)
        for name in [name for name in ours if name in theirs and ours[name] != theirs[name]]:
            difference = (
                f"{name} is {ours[name]} at {first.control.target.name} "
                f"and {theirs[name]} at {other.control.target.name}"
            )
            if name in ("model", "adapters"):
                raise UserError(
                    f"The replicas in engine.url must serve the same thing, but {difference}. "
                    "To compare two servers, sweep over them: -m engine.url=A,B"
                )
            differences.append(difference)
    shown = "; ".join(differences[:MAX_NAMES_SHOWN])
    message = f"The replicas are not alike: {shown}. The preflight tested only the first."
    return [Check("replicas_differ", message)] if differences else []


def _traits(server: ServerInfo) -> dict[str, object]:
    # llama.cpp selects an adapter by its position, so there the order must match too.
    adapters = server.adapters if server.owner == "llamacpp" else sorted(server.adapters)
    traits = {"model": server.model, "adapters": adapters, "version": server.facts.get("version")}
    traits |= {"max_model_len": server.max_model_len, "speculation": server.speculates, **server.settings}
    traits.pop("kv_cache_tokens", None)  # it differs a little from one launch to the next
    return {name: value for name, value in traits.items() if value is not None}


def _server_root(target: Target) -> str:
    """`http://host/embeddings` may be one API's URL, or the root of a server that a gateway has mounted there."""
    root = _without_api_path(target.url)
    is_ambiguous = target.url.removeprefix(root) in ("/responses", "/messages", "/embeddings", "/rerank")
    return target.url if is_ambiguous and Control(target).optional_json("/v1/models", _Listing) else root


def _without_api_path(url: str) -> str:
    """`http://host/v1/chat/completions` and `http://host/v1` both become `http://host`."""
    parts = urlsplit(url)
    if f"{parts.path.rpartition('/')[0]}/".endswith(AZURE_DEPLOYMENTS):
        return url  # it ends in a deployment's name, which may well be `chat` or `embeddings`
    path = parts.path.removesuffix(next(filter(parts.path.endswith, API_PATHS), "/chat"))
    return parts._replace(path=path.removesuffix("/v1")).geturl()


def _find_api(control: Control, config: EngineConfig, timeout_s: float) -> tuple[str, list[_Card]]:
    """The prefix of the API's paths, and the models that it lists.

    The URL may be a server's root, with the API under `/v1`, or the API's whole base, as the OpenAI SDK takes it.
    """
    url = control.target.name
    try:
        answers = []
        for prefix in ("/v1", ""):
            answers.append(_ask_for_models(control, f"{prefix}/models", timeout_s))
            with suppress(ValueError, RecursionError):
                if answers[-1].status == 200:
                    listing = msgspec.json.decode(answers[-1].body, type=_Listing | list[_Card])
                    return prefix, listing if isinstance(listing, list) else listing.data
    except NoReplyError as error:
        if not answers:
            hint = _tls_hint(error) or f"Is a server running there? {WAIT_HINT}"
            raise UserError(f"engine.url: {url} did not answer ({error}). {hint}") from None
    # Report the answer from /v1/models, unless that was a 404 and the one from /models gives a better reason.
    answer = answers[-1] if answers[0].status == 404 and not config.model else answers[0]
    answer = answers[0] if answer.status in (200, 404) else answer
    words = quoted(f"HTTP {answer.status}: {control.secrets.mask(error_message(answer.body))[:300]}")
    if answer.status == 401 or (answer.status == 403 and not config.model):
        remedy = "Check the key in the variable that engine.api_key_env names"
        remedy = remedy if config.api_key_env else "Name the key's variable in engine.api_key_env"
        raise UserError(f"{url} refused access ({words}). {remedy}")
    if config.model:
        return _probe_prefix(control), []
    if answer.status in STILL_STARTING:
        raise UserError(f"{url} is not ready ({words}). {WAIT_HINT}")
    if answer.location:
        raise UserError(f"{url} redirects to {answer.location}. Set engine.url to the new address")
    # LiteLLM answers 500 to a request without a key, and 400 to one with a wrong key.
    key = f" {KEY_HINT}." * (answer.status in (400, 500))
    raise UserError(f"{url}/v1/models lists no models ({words}).{key} Check engine.url, or set engine.model")


def _ask_for_models(control: Control, path: str, timeout_s: float) -> Response:
    answer = control.request(path, timeout_s=timeout_s)
    if answer.status not in (400, 401):
        return answer
    # Anthropic's API wants its version named, and takes the key in a header of its own.
    headers = ENDPOINTS["messages"].headers(control.target.api_key)
    retried = control.request(path, timeout_s=timeout_s, headers=headers)
    return retried if retried.status in (200, 404) else answer


def _probe_prefix(control: Control) -> str:
    """Finds the prefix of a server that lists no models. A route that exists complains about an empty body."""

    def exists(path: str) -> bool:
        answer = control.request(path, b"{}")
        return answer.status not in NO_SUCH_ROUTE and not answer.location and not answer.body.startswith(b"<")

    with suppress(NoReplyError):
        if path := next(filter(exists, API_PATHS), None):
            return "/v1" if exists(f"/v1{path}") else ""
    return "/v1"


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
    named = named or [card for card in cards if card.id == f"{config.model}:latest"]  # Ollama's default tag
    if named and named[0].parent and config.name != "openai":
        raise UserError(f"engine.model={config.model} is an adapter: choose it with workload.adapter_mix")
    if matches := named or [card for card in bases if card.root == config.model]:
        return matches[0], []
    # Gemini lists `models/NAME` and takes `NAME`.
    if not bases or any(card.id == f"models/{config.model}" for card in bases):
        return _Card(config.model), []
    message = f"The server does not list engine.model={config.model}, and may run another. It lists: {names}."
    return _Card(config.model, bases[0].owned_by), [Check("unlisted_model", message)]
