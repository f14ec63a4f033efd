"""Records the `openai` SDK's traffic to llama.cpp, and compares replays with and without text to the original.

python benchmarks/recording_fidelity.py MODEL.gguf

Each of the three passes gets a newly started server, so that none profits from another's cache.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import openai
from metronome import TOKENIZER
from recorder_overhead import recorder

from llmbench.workloads.tokenizer import load_tokenizer

MAX_TOKEN_ERROR, MAX_CACHE_ERROR = 0.05, 0.10
SYSTEM_PROMPT = " ".join(
    f"Ferry {n} leaves pier {n % 4 + 1} at {n + 5}:15 and takes bicycles." for n in range(1, 13)
)
CHATS = [
    ["Describe the first crossing of the day.", "What should I pack for it?", "And in winter?"],
    ["Write a notice that pier 2 is closed for repairs.", "Make it friendlier.", "Now add an apology."],
    ["Explain how tides affect a harbour.", "Why twice a day?"],
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bergen"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's weather", "parameters": CITY},
    }
]
CALL = {"id": "c0", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bergen"}'}}
EXAMPLE_CALL = [  # a small model calls a tool only after seeing how
    {"role": "user", "content": "What is the weather in Bergen?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c0", "content": "Sun"},
    {"role": "assistant", "content": "It is sunny."},
]
# The small model's own template leaves tools out. This one adds them, and is otherwise the same, because
# llmbench sizes random prompts with the tokenizer's template.
DEFAULT_SYSTEM = load_tokenizer(TOKENIZER).render_chat([{"role": "user"}]).partition("<|im_start|>user")[0]
TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ " + json.dumps(DEFAULT_SYSTEM) + " }}{% endif %}"
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@contextmanager
def llama_server(model: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--alias ferry --host 127.0.0.1 --port {port} -c 8192 -np 2 -t 1 --offline --no-ui --metrics --jinja"
    )
    command = ["llama-server", "-m", model, *flags.split(), "--chat-template", TEMPLATE]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def use_the_sdk(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="a-secret-key", max_retries=0)

    def ask(messages: list[Any], **fields: Any) -> Any:
        return client.chat.completions.create(model="ferry", messages=messages, temperature=0, **fields)

    for questions in CHATS:
        messages: list[Any] = [{"role": "system", "content": SYSTEM_PROMPT}]
        for question in questions:
            messages.append({"role": "user", "content": question})
            events = ask(messages, stream=True, max_tokens=40)
            answer = "".join(each.choices[0].delta.content or "" for each in events if each.choices)
            messages.append({"role": "assistant", "content": answer})

    messages = [*EXAMPLE_CALL, {"role": "user", "content": "What is the weather in Oslo?"}]
    called = ask(messages, tools=TOOLS, tool_choice="required", max_tokens=60).choices[0].message
    time.sleep(0.3)
    results = [
        {"role": "tool", "tool_call_id": each.id, "content": "Rain, 7 degrees"} for each in called.tool_calls
    ]
    ask([*messages, called, *results], tools=TOOLS, max_tokens=30)

    with ask([{"role": "user", "content": "Tell a long story about a lighthouse."}], stream=True) as events:
        for _ in zip(range(8), events, strict=False):
            pass


def replay(model: str, trace: Path) -> list[dict[str, Any]]:
    """Through a second recorder, whose rows show what the server got and how it counted it."""
    seen = trace.with_suffix(".seen.jsonl")
    with llama_server(model) as upstream, recorder(upstream, seen, "--text") as (url, _):
        engine = ["engine=llamacpp", f"engine.url={url}", f"engine.tokenizer={TOKENIZER}"]
        load = [
            "workload=trace",
            f"workload.path={trace}",
            "workload.keep_times=false",
            "workload.concurrency=1",
        ]
        quiet = [
            "mlflow.enabled=false",
            "warmup=0",
            "preflight=false",
            f"hydra.run.dir={trace}.run",
        ]
        subprocess.run([sys.executable, "-m", "llmbench", *engine, *load, *quiet], check=True)
    return turns_in(seen)


def turns_in(trace: Path) -> list[dict[str, Any]]:
    return [json.loads(line)["turns"][0] for line in trace.read_text().splitlines()[1:]]


def totals(name: str, turns: list[dict[str, Any]]) -> tuple[int, float]:
    """The prompt tokens of the finished requests, and their cached share."""
    outcomes = [turn["recorded"] for turn in turns]
    prompt, cached = (
        sum(each.get(key, 0) for each in outcomes) for key in ("prompt_tokens", "cached_tokens")
    )
    statuses = dict(Counter(each["status"] for each in outcomes))
    print(f"{name:22} {prompt:6,} prompt tokens, {cached / prompt:5.1%} cached, {statuses}")
    return prompt, cached / prompt


def main(model: str, folder: Path) -> bool:
    text, lengths = folder / "text.jsonl", folder / "lengths.jsonl"
    with (
        llama_server(model) as upstream,
        recorder(upstream, text, "--text") as (inner, _),
        recorder(inner, lengths) as (outer, _),
    ):
        use_the_sdk(outer)
    original, with_text, without_text = turns_in(text), replay(model, text), replay(model, lengths)

    def requests(turns: list[dict[str, Any]]) -> list[Any]:
        return [
            (each["prompt"], each["sampling"].get("tools"), each["recorded"].get("prompt_tokens"))
            for each in turns
        ]

    tokens, share = totals("recorded", original)
    totals("replayed with text", with_text)
    tokens_without, share_without = totals("replayed without text", without_text)
    is_same = requests(with_text) == requests(original)
    print(
        f"The replay with text sent {'the same' if is_same else 'OTHER'} messages, tools and prompt tokens."
    )
    is_close = (
        abs(tokens_without / tokens - 1) <= MAX_TOKEN_ERROR and abs(share_without - share) <= MAX_CACHE_ERROR
    )
    return is_same and is_close and "a-secret-key" not in text.read_text()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the traces and runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(options.model, options.keep or Path(scratch)) else "A target is missed.")
