"""`python -m llmbench.embedded.fit_eagle`: fit a small EAGLE-1 head to text that the model itself writes."""

import argparse
import random
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, smooth_l1_loss
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig

from llmbench.embedded.drafters import Drafter
from llmbench.embedded.eagle import EagleHead
from llmbench.embedded.engine import Engine
from llmbench.embedded.model import Model
from llmbench.embedded.options import Options, StartupError
from llmbench.embedded.sequence import SamplingParams, Sequence
from llmbench.embedded.startup import load_engine

# Model-written, and unrelated to any benchmark's questions.
_TASKS = (
    "Tell me about {}.",
    "What is the history of {}?",
    "Write a short story that involves {}.",
    "Give five facts about {}, as a list.",
    "Write a news report on {}.",
    "Explain to a child why people care about {}.",
    "Make up an arithmetic problem about {} and solve it step by step.",
    "Write a Python function that has to do with {}.",
    "Draft an email to a colleague about {}.",
    "Who is best known for work on {}, and when did they live?",
    "What are the arguments for and against spending money on {}?",
    "In one paragraph, sum up what is known about {}.",
)
_TOPICS = (
    "bridges", "bread", "volcanoes", "chess", "vaccines", "the Moon", "jazz", "railways", "elections", "football",
    "rivers", "banks", "wolves", "cinema", "electricity", "courts of law", "ancient Egypt", "farming", "sleep",
    "computers", "painting", "hurricanes", "schools", "shipping", "forests", "television", "the human heart",
    "taxes", "bicycles", "poetry", "the police", "telescopes", "coffee", "the Olympic Games", "maps", "housing",
    "bacteria", "aircraft", "libraries", "oil",
)  # fmt: skip
_BATCH_SIZE = 2
_LEARNING_RATE = 1e-3
_TOKEN_LOSS = 0.1  # its weight beside the loss on hidden states
_NOISE = 0.3  # on the input states, as a share of their spread: later drafts start from inexact ones


@dataclass
class Example:
    tokens: Tensor
    hidden: Tensor  # the target's state at every token but the last
    prompt_len: int


class _Recorder(Drafter):
    def __init__(self) -> None:
        super().__init__()
        self.states: dict[Sequence, list[Tensor]] = defaultdict(list)

    def observe(self, seq: Sequence, hidden: Tensor) -> None:
        self.states[seq].append(hidden)


def builtin_prompts(count: int, seed: int) -> list[str]:
    prompts = [task.format(topic) for task, topic in product(_TASKS, _TOPICS)]
    random.Random(seed).shuffle(prompts)
    return [prompts[index % len(prompts)] for index in range(count)]


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer.encode(text))
    messages = [{"role": "user", "content": text}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def write_examples(engine: Engine, sequences: list[Sequence]) -> list[Example]:
    """Let the model answer, and keep its hidden states."""
    recorder = _Recorder()
    Engine(engine.model, engine.tokenizer, recorder, engine.scheduler, engine.max_model_len).generate(
        sequences
    )
    device = engine.model.device
    return [
        Example(
            torch.tensor(seq.tokens[: seq.length], device=device),
            torch.cat(recorder.states.pop(seq)).float(),
            seq.prompt_len,
        )
        for seq in sequences
        if seq.length - seq.prompt_len > 1
    ]


def head_config(target: Any) -> Any:
    """One Llama layer of the target's width, whatever the target's own family."""
    heads = target.num_attention_heads
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=1,
        hidden_size=target.hidden_size,
        intermediate_size=getattr(target, "intermediate_size", 4 * target.hidden_size),
        num_attention_heads=heads,
        num_key_value_heads=getattr(target, "num_key_value_heads", heads),
        vocab_size=target.vocab_size,
        max_position_embeddings=target.max_position_embeddings,
    )


def fit_head(target: Model, examples: list[Example], epochs: int, seed: int) -> EagleHead:
    """EAGLE's two losses: the distance to the next hidden state, and to the next token's distribution."""
    torch.manual_seed(seed)
    head = EagleHead(head_config(target.config), "sdpa").to(target.device)
    embed = target.module.get_input_embeddings()
    # Scoring only the tokens that occur makes a step several times cheaper.
    vocabulary = torch.unique(torch.cat([example.tokens for example in examples]))
    identity = torch.eye(target.config.hidden_size, device=target.device, dtype=target.dtype)
    unembed = target.module.get_output_embeddings()(identity)[:, vocabulary].float()
    # The head learns on inputs of unit size. These scales are folded into its first layer afterwards.
    states = torch.cat([example.hidden for example in examples])
    state_scale, spread = states.square().mean(0).sqrt() + 1e-6, states.std(0)
    embed_scale = embed(vocabulary).float().square().mean().sqrt()

    batches = -(-len(examples) // _BATCH_SIZE)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, total_steps=epochs * batches, pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        agreed = total = 0
        for indices in torch.randperm(len(examples)).split(_BATCH_SIZE):  # type: ignore[no-untyped-call]
            batch = [examples[index] for index in indices]
            tokens = pad_sequence([example.tokens[1:-1] for example in batch], batch_first=True)
            hidden = pad_sequence([example.hidden[:-1] for example in batch], batch_first=True)
            hidden += torch.randn_like(hidden) * spread * _NOISE
            outputs = head(embed(tokens).float() / embed_scale, hidden / state_scale)
            predicted = torch.cat(
                [row[e.prompt_len - 1 : len(e.hidden) - 1] for row, e in zip(outputs, batch, strict=True)]
            )
            wanted = torch.cat([example.hidden[example.prompt_len :] for example in batch])
            logits, wanted_logits = predicted @ unembed, wanted @ unembed
            loss = smooth_l1_loss(predicted, wanted) / spread.mean()
            loss += _TOKEN_LOSS * cross_entropy(logits, wanted_logits.softmax(-1))
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            agreed += int((logits.argmax(-1) == wanted_logits.argmax(-1)).sum())
            total += len(wanted)
        print(
            f"Epoch {epoch + 1} of {epochs}: agrees on {agreed / total:.0%} of its training text", flush=True
        )
    head.fc.weight.data /= torch.cat((embed_scale.expand_as(state_scale), state_scale))
    return head


def save_head(head: EagleHead, target: Model, folder: Path) -> None:
    head_config(target.config).save_pretrained(folder)
    tensors = {name: tensor.half().cpu() for name, tensor in head.checkpoint().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m llmbench.embedded.fit_eagle", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="the target: a hub name or folder")
    add("--out", required=True, type=Path, help="a new or empty folder for the head")
    add("--prompts", type=Path, help="a text file with one prompt a line (default: built-in prompts)")
    add("--num-prompts", type=int, default=192, help="how many prompts to use (default: %(default)s)")
    add("--max-tokens", type=int, default=128, help="tokens in each answer (default: %(default)s)")
    add("--epochs", type=int, default=3, help="passes over the answers (default: %(default)s)")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.num_prompts, args.epochs, args.max_tokens - 1, args.seed + 1) < 1:
        parser.error("--num-prompts and --epochs must be at least 1, --max-tokens 2, and --seed 0")
    started = time.monotonic()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        if any(args.out.iterdir()):
            raise StartupError(f"{args.out} is not empty; choose another --out")
        texts = builtin_prompts(args.num_prompts, args.seed)
        if args.prompts:
            texts = [line for line in args.prompts.read_text("utf-8-sig").splitlines() if line.strip()]
        engine = load_engine(Options(args.model, max_batch=64))
        if (room := engine.max_model_len - args.max_tokens) < 1:
            raise StartupError(f"--max-tokens must be below the context of {engine.max_model_len}")
        sequences = [
            Sequence(
                encode_prompt(engine.tokenizer, text)[-room:],
                SamplingParams(args.max_tokens, temperature=0.6, seed=args.seed * 2**32 + index),
            )
            for index, text in enumerate(texts[: args.num_prompts])
        ]
        print(f"Answering {len(sequences)} prompts on the {engine.model.device.type.upper()}", flush=True)
        if not (examples := write_examples(engine, sequences)):
            raise StartupError("the prompts gave no text to fit to; name others with --prompts")
        save_head(fit_head(engine.model, examples, args.epochs, args.seed), engine.model, args.out)
    except (StartupError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    print(f"Saved the head in {args.out}, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
