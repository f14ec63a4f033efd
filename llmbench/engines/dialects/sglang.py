"""SGLang."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from llmbench.config.engine import EngineConfig, LimitsConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.endpoints.base import Fields, same_names
from llmbench.engines.adapters import Adapter, read_model_json
from llmbench.engines.control import Control
from llmbench.engines.dialects.base import PENALTIES, Dialect, Launcher, ServerInfo, flags, is_scalar
from llmbench.engines.process import HOST

ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3", "mtp": "NEXTN"}
DETERMINISTIC_FLAG = "--enable-deterministic-inference"
FLUSH_WAIT_S = 5
LOADS_PATH = "/v1/loads"
INPUT_MARGIN_TOKENS = 6
# The common name of each setting, and its key in /server_info.
SETTINGS = {
    **same_names("dtype", "device", "quantization", "kv_cache_dtype", "attention_backend", "schedule_policy"),
    "max_batch": "max_running_requests",
    "tensor_parallel": "tp_size",
    "data_parallel": "dp_size",
    "kv_cache_tokens": "max_total_num_tokens",
    "prefill_chunk_tokens": "chunked_prefill_size",
}
OPT_OUTS = {"prefix_caching": "disable_radix_cache", "overlap_scheduling": "disable_overlap_schedule"}


class _Load(Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    token_usage: float | None = None


class _Loads(Struct):
    loads: list[_Load]


def launch_flags(config: EngineConfig, adapters: list[Adapter], port: int) -> list[str]:
    options: dict[str, object] = {
        "--model-path": config.model,
        "--host": HOST,
        "--port": port,
        "--tokenizer-path": config.tokenizer,
        "--dtype": config.dtype,
        "--context-length": config.max_model_len,
        "--max-running-requests": config.max_batch,
        "--device": "cpu" if config.gpu.name == "cpu" else None,
        "--tp-size": config.gpu.tensor_parallel,
        "--mem-fraction-static": config.gpu.memory_fraction,
        "--enable-metrics": True,
        "--enable-cache-report": True,
    }
    if adapters:
        options |= {
            "--enable-lora": True,
            "--lora-paths": [f"{adapter.name}={adapter.path}" for adapter in adapters],
            # Version 1.0 calls it --max-device-loras, and takes this name too. The base model takes a slot.
            "--max-loras-per-batch": len(adapters) + 1,
        }
    if (speculative := config.speculative).method != "none":
        # A breadth of 1 makes the draft a chain, as on the other engines, and not a tree.
        breadth = "ngram-max-bfs-breadth" if speculative.method == "ngram" else "eagle-topk"
        options |= {
            "--speculative-algorithm": ALGORITHMS[speculative.method],
            "--speculative-draft-model-path": speculative.model if speculative.needs_model else None,
            "--speculative-num-steps": speculative.num_tokens,
            f"--speculative-{breadth}": 1,
            "--speculative-num-draft-tokens": speculative.num_tokens + 1,  # it counts the target's own token
        }
    return flags(options)


def objections(config: EngineConfig, sampling: SamplingConfig) -> Iterator[str]:
    for name, value in sampling.extra_args.items():
        values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        if not all(each is None or is_scalar(each) for each in values):
            yield f"sampling.extra_args.{name} must be a plain value, or a list or mapping of plain values"
    if config.logits_processors:
        yield (
            "engine.logits_processors is not loaded at launch. Pass --enable-custom-logit-processor in "
            "engine.args, and send the processor as sampling.extra_body.custom_logit_processor"
        )
    speculative = config.speculative
    if speculative.method == "draft" and config.lora.names:
        yield "it cannot serve adapters together with a draft model. Use engine/speculative=ngram or eagle"
    window = (speculative.ngram_min, speculative.ngram_max)
    if speculative.method == "ngram" and window != (SpeculativeConfig.ngram_min, SpeculativeConfig.ngram_max):
        yield "it has no ngram_min or ngram_max. Pass --speculative-ngram-max-trie-depth in engine.args"
    seeded = sampling.seed is not None and sampling.temperature > 0
    if seeded and speculative.method != "none" and DETERMINISTIC_FLAG not in config.args:
        yield f"sampling.seed is ignored under speculation, unless engine.args has {DETERMINISTIC_FLAG}"


def prepare(config: EngineConfig) -> dict[str, str]:
    method, head = config.speculative.method, str(config.speculative.model)
    if method not in ("eagle", "eagle3"):
        return {}
    if method == "eagle":
        head_config = read_model_json("engine.speculative.model", head, "config.json")
        if head_config.get("architectures") in (["LlamaForCausalLM"], ["EagleLlamaForCausalLM"]):
            raise UserError(
                f"engine=sglang would load the EAGLE head {head} as a whole Llama model. Copy the head to a "
                'folder, set "architectures" to ["LlamaForCausalLMEagle"] in its config.json, and name that '
                "folder in engine.speculative.model"
            )
    # Published heads declare a shorter context than their model's, and SGLang refuses that unless told.
    return {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}


def endpoint_flags(config: EngineConfig, endpoints: Collection[str]) -> list[str]:
    return ["--is-embedding"] if "embeddings" in endpoints else []


def discover(control: Control, server: ServerInfo, config: EngineConfig) -> None:
    about = control.optional_json("/server_info", dict[str, Any]) or {}
    facts = ("version", "dtype", "device", "tp_size", "max_running_requests", "speculative_algorithm")
    server.facts |= {name: about[name] for name in facts if about.get(name) is not None}
    server.speculates = "speculative_algorithm" in server.facts
    server.tokenizer = about.get("tokenizer_path") or server.tokenizer
    looks_up = about.get("speculative_algorithm") == "NGRAM" or config.speculative.method == "ngram"
    server.drafter_remembers = server.pads_drafts = looks_up
    server.note_settings(**{name: about.get(key) for name, key in SETTINGS.items()})
    server.note_settings(**{name: not about[key] for name, key in OPT_OUTS.items() if key in about})
    with suppress(LookupError, TypeError):  # the limit that the server chose, if the user set none
        limits = [state["effective_max_running_requests_per_dp"] for state in about["internal_states"]]
        server.note_settings(max_batch=sum(limits) or None)
    if context := server.max_model_len:
        _note_length_limits(server, context, about)


def _note_length_limits(server: ServerInfo, context: int, about: dict[str, Any]) -> None:
    """SGLang takes fewer tokens than its context: EAGLE and MTP reserve positions, and a prompt must leave a margin."""
    reserved = 0
    if about.get("speculative_algorithm") in ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP"):
        tree = (about.get("speculative_eagle_topk") or 1) * (about.get("speculative_num_steps") or 0)
        reserved = max(tree, about.get("speculative_num_draft_tokens") or 0)
    server.max_request_tokens = min(context, about.get("max_total_num_tokens") or context) - reserved
    server.max_input_tokens = (
        about.get("max_req_input_len") or server.max_request_tokens - INPUT_MARGIN_TOKENS
    )


def flush_cache(control: Control, server: ServerInfo) -> str | None:
    """Empties the prefix cache and the n-gram drafter's memory, once the server is idle."""
    if control.optional(f"/flush_cache?timeout={FLUSH_WAIT_S}", b"", 2 * FLUSH_WAIT_S) is not None:
        return None
    return "Its /flush_cache failed: it needs an idle server, and the admin key if there is one."


def read_loads(body: bytes) -> dict[str, float]:
    """The gauges on the page at `LOADS_PATH`, which has an entry for each data-parallel rank."""
    try:
        loads = msgspec.json.decode(body, type=_Loads).loads
    except (ValueError, RecursionError):
        return {}
    usages = [load.token_usage for load in loads if load.token_usage is not None]
    return {
        "running": sum(load.num_running_reqs for load in loads),
        "queued": sum(load.num_waiting_reqs for load in loads),
        **({"kv_cache_usage": fmean(usages)} if usages else {}),
    }


def count_requests(control: Control) -> int | None:
    state = read_loads(control.optional(LOADS_PATH) or b"")
    return int(state["running"] + state["queued"]) if state else None


def select_adapter(server: ServerInfo, adapter: str | None) -> Fields:
    """The Messages API reads only the name in `model`."""
    return (
        {"model": f"{server.model}:{adapter}", "lora_path": adapter} if adapter else {"model": server.model}
    )


DIALECT = Dialect(
    owner="sglang",
    cache="salt",
    unsalted_endpoints=("embeddings", "rerank", "messages"),  # messages has a salt only since version 1.0
    fields={
        **same_names("top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens"),
        "extra_args": "custom_params",
    },
    keys_by_api={"responses": (*PENALTIES, "top_k", "min_p", "stop"), "messages": ()},
    endpoints_without_adapters=("responses", "rerank"),
    adapter_endpoints=("chat", "completions", "messages"),
    select_adapter=select_adapter,
    constants={"return_spec_tokens_details": True},
    top_k_off=-1,
    limits=LimitsConfig(repetition_penalty=2),
    metrics={
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "queued",
        # A server that only prefills or only decodes also holds requests that wait for the other pool.
        "sglang:num_prefill_bootstrap_queue_reqs": "queued",
        "sglang:num_decode_prealloc_queue_reqs": "queued",
        "sglang:token_usage": "kv_cache_usage",
        "sglang:cached_tokens_total": "prefix_cache_hits",
        "sglang:prompt_tokens_total": "prefix_cache_queries",
        "sglang:num_retracted_requests_total": "preemptions",
        "sglang:spec_verify_calls_total": "drafts",
    },
    objections=objections,
    discover=discover,
    clear_cache=flush_cache,
    clear_drafter=flush_cache,
    count_requests=count_requests,
    launcher=Launcher(
        ("sglang", "serve"),
        launch_flags,
        install="pip install sglang, version 0.5.23 or later",
        env={"SGLANG_HOST_IP": HOST},
        rendezvous_variable="SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
        ready_path="/ready",  # its /health generates a token
        flag_aliases={"--tp": "--tp-size", "--tensor-parallel-size": "--tp-size"},
        prepare=prepare,
        endpoint_flags=endpoint_flags,
    ),
)
