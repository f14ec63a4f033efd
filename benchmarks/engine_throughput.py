"""The embedded engine over HTTP, beside `transformers.generate` in this process, on Spec-Bench's first turns.

LLMBENCH_DATA_DIR=FOLDER_WITH_QUESTION_JSONL python benchmarks/engine_throughput.py
"""

import argparse
import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmbench.embedded.fit_eagle import encode_prompt

TARGETS = {1: 0.9, 8: 1.5}  # by batch size
Tokens = list[int]


def read_questions(path: Path) -> list[str]:
    """Seeded, and taking the six groups in turn."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    groups = defaultdict(list)
    for row in rows:
        groups["mt_bench" if len(row["turns"]) > 1 else row["category"]].append(row["turns"][0])
    return [text for texts in zip(*groups.values(), strict=False) for text in texts]


@contextmanager
def serve(model: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The engine's address and its /version."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    url, version = f"http://127.0.0.1:{port}", None
    with subprocess.Popen(
        [sys.executable, "-m", "llmbench.embedded", "--model", model, f"--port={port}"]
    ) as engine:
        try:
            while version is None:
                if engine.poll() is not None:
                    sys.exit("The engine did not start.")
                time.sleep(0.2)
                with suppress(OSError), urllib.request.urlopen(f"{url}/version") as response:
                    version = json.load(response)
            yield url, version
        finally:
            engine.terminate()


async def ask_engine(url: str, prompts: list[Tokens], batch: int, max_tokens: int) -> list[Tokens]:
    async def ask(session: aiohttp.ClientSession, prompt: Tokens) -> Tokens:
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "return_token_ids": True,
        }
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        return [token for event in events for token in event["choices"][0]["token_ids"]]

    connector = aiohttp.TCPConnector(limit=batch)  # as many in flight as transformers has in a batch
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        return await asyncio.gather(*(ask(session, prompt) for prompt in prompts))


def ask_transformers(
    model: Any, tokenizer: Any, prompts: list[Tokens], batch: int, max_tokens: int
) -> list[Tokens]:
    replies, eos = [], tokenizer.eos_token_id
    for start in range(0, len(prompts), batch):
        inputs = tokenizer.pad(
            {"input_ids": prompts[start : start + batch]}, padding_side="left", return_tensors="pt"
        )
        rows = model.generate(**inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False)
        for row in rows[:, inputs.input_ids.shape[1] :].tolist():
            replies.append(row[: row.index(eos) + 1] if eos in row else row)
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--single-prompts", type=int, default=6, help="prompts at batch 1")
    parser.add_argument("--batched-prompts", type=int, default=8, help="prompts at batch 8")
    args = parser.parse_args()
    path = Path(os.environ.get("LLMBENCH_DATA_DIR", ""), "question.jsonl")
    if not path.is_file():
        sys.exit("Set LLMBENCH_DATA_DIR to a folder that holds Spec-Bench's question.jsonl.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    questions = [encode_prompt(tokenizer, text) for text in read_questions(path)]

    ratios = {}
    with serve(args.model) as (url, version):
        print(f"{args.model} on {version['device']} in {version['dtype']}, {torch.get_num_threads()} threads")
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=version["dtype"]).to(version["device"])
        ask_transformers(model, tokenizer, [questions[-1][:16]], 1, 4)  # the engine has warmed itself
        for batch, count in ((1, args.single_prompts), (8, args.batched_prompts)):
            prompts = questions[:count]
            started = time.perf_counter()
            theirs = ask_transformers(model, tokenizer, prompts, batch, args.max_tokens)
            halfway = time.perf_counter()
            ours = asyncio.run(ask_engine(url, prompts, batch, args.max_tokens))
            our_rate = sum(map(len, ours)) / (time.perf_counter() - halfway)
            their_rate = sum(map(len, theirs)) / (halfway - started)
            ratios[batch] = our_rate / their_rate
            print(
                f"Batch {batch}: transformers {their_rate:.1f} tok/s, engine {our_rate:.1f} tok/s; "
                f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(prompts)} replies are the same"
            )
    for batch, target in TARGETS.items():
        verdict = "met" if ratios[batch] >= target else "MISSED"
        print(f"{verdict:6} Batch {batch}: {ratios[batch]:.2f}× transformers (target: at least {target}×)")
    sys.exit(0 if all(ratios[batch] >= target for batch, target in TARGETS.items()) else 1)


if __name__ == "__main__":
    main()
