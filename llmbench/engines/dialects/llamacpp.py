"""llama.cpp's `llama-server`."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import gettempdir

from msgspec import Struct

from llmbench.config.engine import EngineConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.endpoints.base import Fields, same_names
from llmbench.engines.adapters import Adapter
from llmbench.engines.control import Control
from llmbench.engines.dialects.base import PENALTIES, Dialect, Launcher, ServerInfo, flag_value, flags
from llmbench.engines.process import HOST

SPECULATION_TYPES = {
    "ngram": "ngram-simple",
    "draft": "draft-simple",
    "eagle3": "draft-eagle3",
    "mtp": "draft-mtp",
}
DEFAULT_SLOTS = 4  # the server's own
REMEMBERING_DRAFTERS = ("ngram-mod", "ngram-cache")  # they draft from earlier requests too


class _Slot(Struct):
    n_ctx: int | None = None


class _Properties(Struct):
    build_info: str | None = None
    total_slots: int | None = None
    default_generation_settings: _Slot | None = None


class _SlotState(Struct):
    id: int
    speculative: bool = False
    is_processing: bool = False


class _LoadedAdapter(Struct):
    path: str


def _is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def launch_flags(config: EngineConfig, adapters: list[Adapter], port: int) -> list[str]:
    model, gpu, speculative = str(config.model), config.gpu, config.speculative
    slots = config.max_batch or (config.max_model_len and DEFAULT_SLOTS)
    options: dict[str, object] = {
        "--model" if _is_gguf(model) else "--hf-repo": Path(model).expanduser(),
        "--alias": Path(model).stem if _is_gguf(model) else model,
        "--host": HOST,
        "--port": port,
        "--parallel": slots,
        "--ctx-size": config.max_model_len and slots and config.max_model_len * slots,  # the slots divide it
        "--lora": ",".join(adapter.path for adapter in adapters) or None,
        "--device": "none" if gpu.name == "cpu" else None,
        "--split-mode": "none" if gpu.name == "single" else None,
        "--metrics": True,
        # The server erases slots only if it has a folder to save slots in. llmbench never saves one.
        "--slot-save-path": gettempdir() if flag_value(config.args, "--cache-ram", "-cram") == "0" else None,
    }
    if gpu.tensor_parallel > 1:
        options |= {"--split-mode": "tensor", "--tensor-split": ",".join("1" * gpu.tensor_parallel)}
    if speculative.method != "none":
        options |= {
            "--spec-type": SPECULATION_TYPES[speculative.method],
            "--spec-draft-n-max": speculative.num_tokens,
        }
    if speculative.method == "ngram":
        options |= {
            "--spec-ngram-simple-size-n": speculative.ngram_min,
            "--spec-ngram-simple-size-m": speculative.num_tokens,
        }
    if speculative.needs_model:
        draft = str(speculative.model)
        options["--spec-draft-model" if _is_gguf(draft) else "--spec-draft-hf"] = Path(draft).expanduser()
    return flags(options)


def endpoint_flags(config: EngineConfig, endpoints: Collection[str]) -> list[str]:
    if {"embeddings", "rerank"}.issubset(endpoints):
        raise UserError("One llama.cpp server cannot serve both embeddings and rerank. Measure them apart")
    options: dict[str, object] = {
        "--embeddings": "embeddings" in endpoints,
        "--reranking": "rerank" in endpoints,
    }
    # An encoder needs each input whole in one batch, which has 512 tokens by default.
    if any(options.values()):
        options |= {"--batch-size": config.max_model_len, "--ubatch-size": config.max_model_len}
    return flags(options)


def objections(config: EngineConfig, sampling: SamplingConfig) -> Iterator[str]:
    if config.url:
        return
    speculative = config.speculative
    models = {"engine.model": config.model or ""}
    if speculative.needs_model:
        models["engine.speculative.model"] = speculative.model or ""
    adapters = config.lora.adapters if config.lora.name == "adapters" else {}
    for key, path in (models | {f"engine.lora.adapters.{name}": adapters[name] for name in adapters}).items():
        if _is_gguf(path):
            if not Path(path).expanduser().is_file():
                yield f"{key} must be a GGUF file, and there is none at {path}"
        elif key not in models:
            yield f"{key} must be a .gguf file. Convert a PEFT adapter with llama.cpp's convert_lora_to_gguf.py"
        elif "gguf" not in path.lower() or Path(path).is_dir():
            yield (
                f"{key} must be a .gguf file or a Hugging Face GGUF repository. "
                "Convert any other model with llama.cpp's convert_hf_to_gguf.py"
            )
    if config.lora.name == "random":
        yield "it takes GGUF adapters only, and engine/lora=random writes PEFT's. Use engine/lora=adapters"
    if speculative.method not in ("none", *SPECULATION_TYPES):
        yield f"it has no engine/speculative={speculative.method}. Valid: {', '.join(SPECULATION_TYPES)}"
    if speculative.method == "ngram":
        if speculative.ngram_max not in (speculative.ngram_min, SpeculativeConfig.ngram_max):
            yield "it looks up n-grams of one length, engine.speculative.ngram_min. Set ngram_max to the same"
        if speculative.num_tokens < speculative.ngram_min:
            yield "it drafts nothing when engine.speculative.num_tokens is below ngram_min. Lower ngram_min"
    if config.dtype:
        yield "engine.dtype is fixed by the GGUF file. Choose another file"
    if config.gpu.memory_fraction:
        yield "it has no engine.gpu.memory_fraction. Pass --fit-target or --gpu-layers in engine.args"
    if config.logits_processors:
        yield "it has no engine.logits_processors"


def select_adapter(server: ServerInfo, adapter: str | None) -> Fields:
    """Every adapter is listed with its scale: a request that lists none gets them all."""
    if adapter and adapter not in server.adapters:
        raise UserError(
            f"llama.cpp has no adapter {adapter!r}. It has: {', '.join(server.adapters) or 'none'}"
        )
    scales = [{"id": index, "scale": float(name == adapter)} for index, name in enumerate(server.adapters)]
    return {"model": server.model, "lora": scales} if scales else {"model": server.model}


def discover(control: Control, server: ServerInfo, config: EngineConfig) -> None:
    server.tokenizer = None  # it is inside the GGUF file
    if properties := control.optional_json("/props", _Properties):
        server.facts |= {"version": properties.build_info, "slots": properties.total_slots}
        server.max_model_len = (properties.default_generation_settings or _Slot()).n_ctx
        server.note_settings(max_batch=properties.total_slots)
    if not config.urls:  # the server does not report these, so they are known only from its launch
        drafters = flag_value(config.args, "--spec-type") or ""
        server.drafter_remembers = any(name in drafters for name in REMEMBERING_DRAFTERS)
        server.note_settings(
            prefix_caching="--no-cache-prompt" not in config.args,
            host_prompt_cache=flag_value(config.args, "--cache-ram", "-cram") != "0",
        )
    server.speculates = any(slot.speculative for slot in _slots(control))
    stems = [
        Path(each.path).stem for each in control.optional_json("/lora-adapters", list[_LoadedAdapter]) or []
    ]
    uses = Counter(stems)
    server.adapters = [stem if uses[stem] == 1 else f"{stem}-{index}" for index, stem in enumerate(stems)]


def _slots(control: Control) -> list[_SlotState]:
    return control.optional_json("/slots", list[_SlotState]) or []


def count_requests(control: Control) -> int | None:
    """Reads /slots, because /metrics needs a launch flag. Nothing is queued while every slot is idle."""
    slots = _slots(control)
    return sum(slot.is_processing for slot in slots) if slots else None


def is_unused(control: Control) -> bool:
    return b"\nllamacpp:prompt_tokens_total 0\n" in (control.optional("/metrics") or b"")


def clear_cache(control: Control, server: ServerInfo) -> str | None:
    slots = _slots(control)
    if not slots or not all(control.optional(f"/slots/{slot.id}?action=erase", b"{}") for slot in slots):
        return (
            "Restart it between runs, let llmbench launch it, or set +sampling.extra_body.cache_prompt=false."
        )
    if server.settings.get("host_prompt_cache", True):
        return "Its slots were erased, but it also keeps earlier prompts in host memory. Start it with --cache-ram 0."
    return None


DIALECT = Dialect(
    owner="llamacpp",
    cache="restart",
    fields={**same_names("top_k", "min_p", "ignore_eos"), "repetition_penalty": "repeat_penalty"},
    keys_by_api={
        "responses": (*PENALTIES, "top_k", "min_p", "seed", "stop", "ignore_eos", "logit_bias"),
        "messages": (),
    },
    endpoints_without_adapters=("messages",),
    applies_all_adapters=True,
    adapter_endpoints=("chat", "completions", "responses"),
    # Launch flags and a model's metadata can change these defaults, so every request fixes the penalties' window
    # and turns the other samplers off.
    constants={
        "repeat_last_n": 64,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "dynatemp_range": 0.0,
        "dry_multiplier": 0.0,
        "xtc_probability": 0.0,
        "mirostat": 0,
    },
    chat_cap_field="max_tokens",
    metrics={
        "llamacpp:requests_processing": "running",
        "llamacpp:requests_deferred": "queued",
        "llamacpp:spec_decode_num_drafts_total": "drafts",
        "llamacpp:spec_decode_num_draft_tokens_total": "draft_tokens",
        "llamacpp:spec_decode_num_accepted_tokens_total": "accepted_tokens",
        "llamacpp:spec_decode_num_accepted_tokens_per_pos_total": "accepted_per_position",
    },
    select_adapter=select_adapter,
    objections=objections,
    discover=discover,
    clear_cache=clear_cache,
    count_requests=count_requests,
    is_unused=is_unused,
    launcher=Launcher(
        ("llama-server",),
        launch_flags,
        install="conda install -c conda-forge llama.cpp, or brew install llama.cpp",
        flag_aliases={"-c": "--ctx-size", "-np": "--parallel"},
        endpoint_flags=endpoint_flags,
    ),
)
