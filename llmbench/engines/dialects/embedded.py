"""llmbench's own server, which takes vLLM's fields and has its counters."""

import sys
from collections.abc import Iterator
from dataclasses import replace

from llmbench.config.engine import EngineConfig, LimitsConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import require_package
from llmbench.engines.adapters import Adapter
from llmbench.engines.dialects import vllm
from llmbench.engines.dialects.base import Launcher, flags

DTYPES = ("auto", "float32", "bfloat16", "float16")


def launch_flags(config: EngineConfig, adapters: list[Adapter], port: int) -> list[str]:
    gpu, speculative = config.gpu, config.speculative
    options: dict[str, object] = {
        "--model": config.model,
        "--port": port,
        "--tokenizer": config.tokenizer,
        "--device": "cpu" if gpu.name == "cpu" else "cuda" if gpu.name != "auto" or gpu.devices else "auto",
        "--dtype": config.dtype,
        "--max-model-len": config.max_model_len,
        "--max-batch": config.max_batch,
        "--memory-fraction": gpu.memory_fraction,
    }
    if speculative.method != "none":
        options |= {
            "--speculative-method": speculative.method,
            "--speculative-tokens": speculative.num_tokens,
            "--speculative-model": speculative.model if speculative.needs_model else None,
        }
    if speculative.method == "ngram":
        options |= {"--ngram-min": speculative.ngram_min, "--ngram-max": speculative.ngram_max}
    return [
        *flags(options),
        *(f"--lora={adapter.name}={adapter.path}" for adapter in adapters),
        *(f"--logits-processor={processor}" for processor in config.logits_processors),
    ]


def objections(config: EngineConfig, sampling: SamplingConfig) -> Iterator[str]:
    yield from vllm.objections(config, sampling)
    if not config.urls and not config.command:
        require_package("torch", "engine=embedded")
    if max(config.gpu.tensor_parallel, len(config.gpu.devices)) > 1:
        yield "it uses one GPU at most. For several, use engine=vllm or engine=sglang"
    if config.dtype not in (None, *DTYPES):
        yield f"engine.dtype cannot be {config.dtype!r}. Valid: {', '.join(DTYPES)}"
    if sampling.json_schema is not None or sampling.tools:
        yield "it has no constrained decoding, so no sampling.json_schema or tools. Use engine=llamacpp or vllm"
    if sampling.extra_args and not (config.url or config.logits_processors or config.args):
        yield "nothing would read sampling.extra_args. Name a processor in engine.logits_processors"


DIALECT = replace(
    vllm.DIALECT,
    owner="llmbench",
    cache="absent",
    endpoints=("chat", "completions"),
    limits=LimitsConfig(stop_strings=64, temperature=100),
    objections=objections,
    launcher=Launcher((sys.executable, "-m", "llmbench.embedded"), launch_flags, "it is part of llmbench"),
)
