"""How to run each load generator on the same workload, and where it reports its figures."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

INPUT_TOKENS, OUTPUT_TOKENS = 128, 256


@dataclass(frozen=True)
class Load:
    url: str
    tokenizer: str
    rate: float
    requests: int
    seed: int
    chat: bool = False
    mlflow: bool = False
    """Whether llmbench logs the run, as it does by default. No peer has such a step."""
    ca_file: str | None = None
    """Set for HTTPS."""
    users: int | None = None
    """Set for a closed loop, which only llmbench runs."""


@dataclass(frozen=True)
class Reported:
    ttft_ms: tuple[float, float]
    """The median and p99. llmbench's counts from the scheduled time, and a peer's from when it began to send."""
    median_tpot_ms: float
    itl_ms: tuple[float | None, float | None] = (None, None)
    """The median and p99."""
    ttft_from_write_ms: float | None = None
    p99_send_lag_ms: float | None = None
    flagged: bool | None = None
    """Whether the run said that the client was the limit."""
    timed_share: float | None = None


@dataclass(frozen=True)
class Client:
    command: Callable[[str, Load], list[str]]
    read: Callable[[Path], Reported]


def llmbench_command(checkout: str, load: Load) -> list[str]:
    settings = {
        "engine": "vllm",
        "engine.url": load.url,
        "engine.tokenizer": load.tokenizer,
        "workload": "poisson",
        "workload.rate": "null" if load.users else load.rate,
        "workload.concurrency": load.users or "null",
        "workload.num_prompts": load.requests,
        "workload.endpoint": "chat" if load.chat else "completions",
        "workload.input_len": INPUT_TOKENS,
        "workload.output_len": OUTPUT_TOKENS,
        "client.ca_file": load.ca_file or "null",
        "mlflow.enabled": load.mlflow,
        "mlflow.tracking_uri": "sqlite:///mlflow.db",
        "seed": load.seed,
        "warmup": 0,
        "hydra.run.dir": "run",
    }
    program = ["env", f"PYTHONPATH={checkout}", sys.executable, "-m", "llmbench"]
    return [*program, *(f"{key}={value}" for key, value in settings.items())]


def llmbench_read(folder: Path) -> Reported:
    summary = json.loads((folder / "run/summary.json").read_text())
    records = [json.loads(line) for line in (folder / "run/requests.jsonl").read_bytes().splitlines()]
    lag_ms = np.array([1000 * (each["sent_s"] - each["scheduled_s"]) for each in records])
    median, p99 = np.percentile(lag_ms + [each["ttft_ms"] for each in records], [50, 99])
    return Reported(
        (median, p99),
        summary["median_tpot_ms"],
        (summary["median_itl_ms"], summary["p99_itl_ms"]),
        summary["median_ttft_ms"],
        float(np.percentile(lag_ms, 99)),
        any(check["name"] == "client_limit" for check in summary["checks"]),
        summary.get("timed_stream_share", 1),
    )


def vllm_command(program: str, load: Load) -> list[str]:
    """The Rust client and the Python one take the same flags."""
    return [
        *(program, "bench", "serve", "--base-url", load.url, "--model", "metronome"),
        *(("--backend", "openai-chat", "--endpoint", "/v1/chat/completions") if load.chat else ()),
        *(("--insecure",) if load.ca_file else ()),
        *("--tokenizer", load.tokenizer, "--dataset-name", "random", "--seed", str(load.seed)),
        *("--random-input-len", str(INPUT_TOKENS), "--random-output-len", str(OUTPUT_TOKENS)),
        *("--num-prompts", str(load.requests), "--request-rate", str(load.rate)),
        *("--save-result", "--result-filename", "result.json"),
    ]


def vllm_read(folder: Path) -> Reported:
    result = json.loads((folder / "result.json").read_text())
    ttft_ms = (result["median_ttft_ms"], result["p99_ttft_ms"])
    return Reported(ttft_ms, result["median_tpot_ms"], (result["median_itl_ms"], result["p99_itl_ms"]))


def aiperf_command(program: str, load: Load) -> list[str]:
    return [
        *(program, "profile", "--url", load.url, "--model", "metronome", "--tokenizer", load.tokenizer),
        *("--endpoint-type", "completions", "--streaming", "--use-server-token-count"),
        *("--isl", str(INPUT_TOKENS), "--osl", str(OUTPUT_TOKENS), "--random-seed", str(load.seed)),
        *("--request-rate", str(load.rate), "--request-count", str(load.requests)),
        *("--arrival-pattern", "poisson", "--artifact-dir", "artifacts"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "simple"),  # or it probes other ports
    ]


def aiperf_read(folder: Path) -> Reported:
    result = json.loads((folder / "artifacts/profile_export_aiperf.json").read_text())
    ttft = result["time_to_first_token"]
    return Reported((ttft["p50"], ttft["p99"]), result["inter_token_latency"]["p50"])


def guidellm_command(program: str, load: Load) -> list[str]:
    return [
        *(
            program,
            "run",
            "--backend",
            f"kind=openai_http,target={load.url},model=metronome,request_format=/v1/completions",
        ),
        *("--profile", f"kind=poisson,rate={load.rate}"),
        *(
            "--constraint",
            f"kind=max_requests,count={load.requests}",
            "--seed",
            f"kind=static,value={load.seed}",
        ),
        *("--tokenizer", f"kind=huggingface_auto,model={load.tokenizer}"),
        *("--data", f"kind=synthetic_text,prompt_tokens={INPUT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--output", "kind=json,path=result.json", "--disable-console-interactive"),
    ]


def guidellm_read(folder: Path) -> Reported:
    metrics = json.loads((folder / "result.json").read_text())["benchmarks"][0]["metrics"]
    ttft = metrics["time_to_first_token_ms"]["successful"]
    # Its inter-token latency is the others' TPOT.
    return Reported(
        (ttft["median"], ttft["percentiles"]["p99"]),
        metrics["inter_token_latency_ms"]["successful"]["median"],
    )


CLIENTS = {
    "llmbench": Client(llmbench_command, llmbench_read),
    "baseline": Client(llmbench_command, llmbench_read),
    "vllm-rs": Client(vllm_command, vllm_read),
    "vllm": Client(vllm_command, vllm_read),
    "aiperf": Client(aiperf_command, aiperf_read),
    "guidellm": Client(guidellm_command, guidellm_read),
}
PYTHON_PEERS = ("vllm", "aiperf", "guidellm")
