"""Tiny random models, references from transformers and PEFT, and a server in a child process."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import peft
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from llmbench.embedded.engine import Engine
from llmbench.embedded.fit_eagle import fit_head, save_head, write_examples
from llmbench.embedded.options import Options
from llmbench.embedded.scheduler import Scheduler
from llmbench.embedded.sequence import SamplingParams, Sequence
from llmbench.embedded.startup import load_engine
from tests.ports import free_port

REPOSITORY = Path(__file__).parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB_SIZE = 256, 257, 258
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=CHAT_TEMPLATE,
    )


def save_model(folder, family="llama", noise=0.0, **settings):
    """A seeded two-layer model. With `noise`, a near copy, which makes a draft model that is often right."""
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,  # large enough for the context to decide the next token
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{k: v for k, v in (shape | settings).items() if v != "omit"})
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data += torch.randn_like(weight) * (0.1 if name.endswith("bias") else noise)
        weight.data = weight.data.bfloat16().float()  # as published weights are
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_adapter(folder, model, seed, spread=0.05, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = peft.get_peft_model(reference_model(model), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


def save_eagle_head(folder, engine, prompts, max_tokens, epochs):
    examples = write_examples(engine, [request(prompt, max_tokens) for prompt in prompts])
    save_head(fit_head(engine.model, examples, epochs, seed=0), engine.model, folder)
    return str(folder)


def reference_model(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def reference_greedy(model, prompt, max_tokens, **settings):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        pad_token_id=0,
        **settings,
    )
    return output[0, len(prompt) :].tolist()


def start_engine(model, **options):
    return load_engine(Options(model, **{"device": "cpu", "dtype": "float32"} | options))


def variant(engine, drafter=None, max_batch=32, cache_tokens=10**6, prefill_tokens=256):
    """Another engine on the same loaded model."""
    scheduler = Scheduler(max_batch, cache_tokens, prefill_tokens)
    return Engine(engine.model, engine.tokenizer, drafter or engine.drafter, scheduler, engine.max_model_len)


def random_prompts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, length).tolist() for length in lengths]


def request(prompt, max_tokens=16, adapter=None, logit_bias=None, **settings):
    bias = logit_bias and (np.array(list(logit_bias)), np.array(list(logit_bias.values()), np.float32))
    return Sequence(prompt, SamplingParams(max_tokens, logit_bias=bias, **settings), adapter)


def outputs(engine, sequences):
    engine.generate(sequences)
    return [seq.output for seq in sequences]


def acceptance(updates):
    """Accepted and drafted tokens, over what Engine.generate returned."""
    steps = [update for sequence in updates for update in sequence]
    return sum(step.accepted for step in steps), sum(step.drafted for step in steps)


def prompt_of_each_group():
    lines = (REPOSITORY / "traces" / "spec_bench_sample.jsonl").read_text("utf-8").splitlines()
    by_label = {row["category"]: row["turns"][0] for row in map(json.loads, lines)}
    return [by_label[x] for x in ("writing", "translation", "summarization", "qa", "math_reasoning", "rag")]


def engine_command(port, *flags):
    return [sys.executable, "-m", "llmbench.embedded", "--port", str(port), *flags]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def call(url, body=None):
    """The status and text of a GET, or of a POST of JSON or bytes. The status is None if nothing listens."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(url, data, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except (urllib.error.URLError, ConnectionError):
        return None, ""


@contextmanager
def running_server(*flags, launcher=()):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command, env = [*launcher, *engine_command(port, *flags)], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=REPOSITORY, env=env) as process:
        try:
            wait_until(lambda: process.poll() is not None or call(f"{url}/health")[0] == 200)
            assert process.poll() is None, "the engine did not start"
            yield url, process
        finally:
            process.kill()
