"""SGLang."""

from collections.abc import Iterator
from typing import Any

from llmbench.config.engine import EngineConfig, LimitsConfig, SpeculativeConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.adapters import Adapter
from llmbench.engines.control import Control
from llmbench.engines.dialects.base import Dialect, Launcher, Server, flags, is_scalar, same_names
from llmbench.engines.process import HOST

ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3", "mtp": "NEXTN"}
DETERMINISTIC_FLAG = "--enable-deterministic-inference"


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
            "--max-device-loras": len(adapters) + 1,  # the base model takes a slot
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
    window = (speculative.ngram_min, speculative.ngram_max)
    if speculative.method == "ngram" and window != (SpeculativeConfig.ngram_min, SpeculativeConfig.ngram_max):
        yield "it has no ngram_min or ngram_max. Pass --speculative-ngram-max-trie-depth in engine.args"
    seeded = sampling.seed is not None and sampling.temperature > 0
    if seeded and speculative.method != "none" and DETERMINISTIC_FLAG not in config.args:
        yield f"sampling.seed is ignored under speculation, unless engine.args has {DETERMINISTIC_FLAG}"


def discover(control: Control, server: Server) -> None:
    about = control.optional_json("/server_info", dict[str, Any]) or {}
    facts = ("version", "dtype", "device", "tp_size", "max_running_requests", "speculative_algorithm")
    server.facts |= {name: about[name] for name in facts if about.get(name) is not None}
    server.speculates = "speculative_algorithm" in server.facts
    server.tokenizer = about.get("tokenizer_path") or server.tokenizer


DIALECT = Dialect(
    owner="sglang",
    cache="salt",
    fields={
        **same_names("top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens"),
        "extra_args": "custom_params",
    },
    constants={"return_spec_tokens_details": True},
    top_k_off=-1,
    limits=LimitsConfig(repetition_penalty=2),
    metrics={
        "sglang:num_running_reqs": "running",
        "sglang:num_queue_reqs": "queued",
        "sglang:token_usage": "kv_cache_usage",
        "sglang:cached_tokens_total": "prefix_cache_hits",
        "sglang:prompt_tokens_total": "prefix_cache_queries",
        "sglang:num_retracted_requests_total": "preemptions",
        "sglang:spec_verify_calls_total": "drafts",
    },
    objections=objections,
    discover=discover,
    # Its /health generates a token, and /ready does not.
    launcher=Launcher(("sglang", "serve"), launch_flags, install="pip install sglang", ready_path="/ready"),
)
