"""Checks the options, loads the model and warms the engine up."""

from typing import Any

import psutil
import torch
import transformers
from tokenizers import Tokenizer

from llmbench.embedded.checkpoints import find_file, loading
from llmbench.embedded.drafters import Drafter, ModelDrafter, NgramDrafter
from llmbench.embedded.eagle import EagleDrafter
from llmbench.embedded.engine import Engine
from llmbench.embedded.model import Model, read_config
from llmbench.embedded.options import Options, StartupError
from llmbench.embedded.scheduler import Scheduler
from llmbench.embedded.sequence import SamplingParams, Sequence

# Prompt tokens in a step: enough to fill the device, and no more, since running requests wait for them.
_PREFILL_TOKENS = {"cpu": 256, "cuda": 2048}


def load_engine(options: Options) -> Engine:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and every step has a new one
    device = _pick_device(options.device)
    with loading(f"model {options.model}"):
        config = read_config(options.model)
        if (options.max_model_len or 0) > config.max_position_embeddings:
            raise StartupError(
                f"its context is {config.max_position_embeddings} tokens; lower --max-model-len"
            )
        model = Model(options.model, config, device, _pick_dtype(options.dtype, device))
    tokenizer = _load_tokenizer(options.tokenizer or options.model)
    for name, source in options.adapters.items():
        model.adapters.load(name, source)
    drafter = _load_drafter(options, model, tokenizer)

    bytes_per_token = model.layout.bytes_per_token + drafter.cache_bytes_per_token
    room = max(0, _spare_bytes(device, options.memory_fraction) // bytes_per_token)
    context = options.max_model_len or min(config.max_position_embeddings, room)
    if room < max(context, 2):
        raise StartupError(
            f"memory is left for a KV cache of only {room} tokens; "
            "raise --memory-fraction or lower --max-model-len"
        )
    scheduler = Scheduler(
        options.max_batch, min(room, options.max_batch * context), _PREFILL_TOKENS[device.type]
    )
    return Engine(model, tokenizer, drafter, scheduler, context)


def warm_up(engine: Engine) -> None:
    """Pay for lazy initialisation now, so that no request does."""
    params = SamplingParams(
        max_tokens=4, temperature=1, top_k=5, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.1, seed=0
    )
    if (prompt_len := min(16, engine.max_model_len - params.max_tokens)) > 0:
        with loading("the engine, whose first step failed"):
            engine.generate([Sequence([0] * prompt_len, params)])


def _pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise StartupError(f"torch {torch.__version__} sees no CUDA device; use --device cpu or auto")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is a 16-bit type only where the hardware computes in it: emulated, it is slower than float32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _spare_bytes(device: torch.device, fraction: float) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        used = torch.cuda.memory_reserved()
    else:
        memory = psutil.virtual_memory()
        free, total, used = memory.available, memory.total, psutil.Process().memory_info().rss
    return int(min(free, fraction * total - used))


def _load_tokenizer(source: str) -> Any:
    with loading(f"tokenizer {source}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # Given a folder with no tokenizer files, transformers makes one of special tokens alone.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise StartupError("found no tokenizer.json there; name another with --tokenizer")
    return tokenizer


def _load_drafter(options: Options, target: Model, tokenizer: Any) -> Drafter:
    method, count, source = options.speculative_method, options.speculative_tokens, options.speculative_model
    if source is None:
        return NgramDrafter(count, options.ngram_min, options.ngram_max) if method else Drafter()
    if method == "eagle":
        with loading(f"EAGLE head {source}"):
            return EagleDrafter(count, source, target)
    with loading(f"draft model {source}"):
        config = read_config(source)
        if config.vocab_size != target.config.vocab_size:
            raise StartupError(
                f"its vocabulary has {config.vocab_size} tokens and the target's {target.config.vocab_size}; "
                "choose a draft model of the target's family"
            )
        if path := find_file(source, "tokenizer.json"):
            ids = tokenizer.get_vocab()
            vocabulary = Tokenizer.from_file(str(path)).get_vocab(with_added_tokens=False)
            if any(ids.get(token) != index for token, index in vocabulary.items()):
                raise StartupError("its vocabulary differs from the target's; choose one of the same family")
        return ModelDrafter(count, Model(source, config, target.device, target.dtype))
