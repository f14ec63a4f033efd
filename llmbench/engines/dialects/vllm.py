"""vLLM."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from llmbench.config.engine import EngineConfig, LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.endpoints.base import same_names
from llmbench.engines import gpus
from llmbench.engines.adapters import Adapter
from llmbench.engines.control import Control
from llmbench.engines.dialects.base import (
    PENALTIES,
    Dialect,
    Launcher,
    ServerInfo,
    flag_value,
    flags,
    is_scalar,
)
from llmbench.engines.process import HOST
from llmbench.engines.prometheus import read_series

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # --max-lora-rank takes these only


def launch_flags(config: EngineConfig, adapters: list[Adapter], port: int) -> list[str]:
    options: dict[str, object] = {
        "--host": HOST,
        "--port": port,
        "--tokenizer": config.tokenizer,
        "--dtype": config.dtype,
        "--max-model-len": config.max_model_len,
        "--max-num-seqs": config.max_batch,
        "--tensor-parallel-size": config.gpu.tensor_parallel,
        "--gpu-memory-utilization": config.gpu.memory_fraction,
        "--logits-processors": config.logits_processors,
        "--enable-prompt-tokens-details": True,
    }
    if adapters:
        rank = max(adapter.rank or 1 for adapter in adapters)
        options |= {
            "--enable-lora": True,
            "--lora-modules": [f"{adapter.name}={adapter.path}" for adapter in adapters],
            "--max-loras": len(adapters),  # its default of 1 would run the adapters in turns
            "--max-lora-rank": next((allowed for allowed in LORA_RANKS if allowed >= rank), rank),
        }
    if (speculative := config.speculative).method != "none":
        method = "draft_model" if speculative.method == "draft" else speculative.method
        settings: dict[str, object] = {"method": method, "num_speculative_tokens": speculative.num_tokens}
        if speculative.needs_model:
            settings["model"] = speculative.model
        if method == "ngram":
            settings |= {
                "prompt_lookup_min": speculative.ngram_min,
                "prompt_lookup_max": speculative.ngram_max,
            }
        options |= {
            "--speculative-config": json.dumps(settings),
            "--per-request-spec-decode-metrics": "summary",
        }
    return [str(config.model), *flags(options)]


def objections(config: EngineConfig, sampling: SamplingConfig) -> Iterator[str]:
    for name, value in sampling.extra_args.items():
        if not all(map(is_scalar, value if isinstance(value, list) else [value])):
            yield f"sampling.extra_args.{name} must be text, a number or a flat list of them"


def endpoint_flags(config: EngineConfig, endpoints: Collection[str]) -> list[str]:
    pooling = {"embeddings", "rerank"}.intersection(endpoints)
    if pooling and len(pooling) < len(endpoints):
        raise UserError(
            "One vLLM server either generates text or serves embeddings and rerank, and this workload has both. "
            "Attach to a gateway in front of two servers with engine.url"
        )
    return ["--runner", "pooling"] if pooling else []


def discover(control: Control, server: ServerInfo, config: EngineConfig) -> None:
    about = control.optional_json("/version", dict[str, Any]) or {}
    server.facts |= {name: about[name] for name in ("version", "dtype", "device") if name in about}
    # Only the embedded engine has these on its /version.
    server.note_settings(**{name: about.get(name) for name in ("dtype", "device", "max_batch", "threads")})
    page = control.optional("/metrics") or b""
    server.speculates = any(read_series(page, "vllm:spec_decode_num_drafts_total"))
    for cache, _ in read_series(page, "vllm:cache_config_info"):
        server.note_settings(
            prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
            kv_cache_dtype=cache.get("cache_dtype"),
            kv_cache_tokens=_integer(cache.get("kv_cache_size_tokens", "")),
        )
    if config.name == "vllm" and not config.urls:  # vLLM does not report these, so only a launch knows them
        batch = flag_value(config.args, "--max-num-seqs") or str(config.max_batch)
        ranks = flag_value(config.args, "--tensor-parallel-size", "-tp") or str(config.gpu.tensor_parallel)
        server.note_settings(max_batch=_integer(batch), tensor_parallel=_integer(ranks))
        server.drafter_remembers = bool(re.search(r"method\W+suffix\b", " ".join(config.args)))
        server.pads_drafts = config.speculative.method == "ngram" and bool(gpus.devices_for(config))


def _integer(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


DIALECT = Dialect(
    owner="vllm",
    cache="salt",
    fields={
        **same_names("top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens"),
        **same_names("truncate_prompt_tokens"),
        "extra_args": "vllm_xargs",
    },
    keys_by_api={
        "responses": (
            *PENALTIES,
            *("top_k", "min_p", "seed", "stop", "ignore_eos", "min_tokens", "logit_bias", "extra_args"),
        ),
        "messages": ("min_tokens", "extra_args"),
    },
    adapter_endpoints=("chat", "completions", "responses", "messages"),
    # Past 1,024 entries, a bias raises an exception inside the GPU worker.
    limits=LimitsConfig(logit_bias_entries=1024, stop_strings=4, temperature=2),
    metrics={
        "vllm:num_requests_running": "running",
        "vllm:num_requests_waiting": "queued",
        "vllm:kv_cache_usage_perc": "kv_cache_usage",
        "vllm:prefix_cache_hits_total": "prefix_cache_hits",
        "vllm:prefix_cache_queries_total": "prefix_cache_queries",
        "vllm:num_preemptions_total": "preemptions",
        "vllm:spec_decode_num_drafts_total": "drafts",
        "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
        "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": "accepted_per_position",
    },
    objections=objections,
    discover=discover,
    launcher=Launcher(
        ("vllm", "serve"),
        launch_flags,
        install="pip install vllm",
        env={"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST},
        flag_aliases={"-tp": "--tensor-parallel-size"},
        endpoint_flags=endpoint_flags,
    ),
)
