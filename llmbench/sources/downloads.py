"""Public files, downloaded once."""

import os
from dataclasses import dataclass
from pathlib import Path

from llmbench.core.errors import UserError
from llmbench.sources.files import file_digest

CONNECT_TIMEOUT_S = 2
READ_TIMEOUT_S = 15


@dataclass(frozen=True)
class PublicFile:
    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class UnreachableError(UserError):
    """The file is not cached, and could not be downloaded."""


_RAW = "https://raw.githubusercontent.com"
_AZURE_2023 = f"{_RAW}/Azure/AzurePublicDataset/b469a113cedca53ddc3bdea71a143dc4b7d8700c/data"
_AZURE_2024 = "https://github.com/Azure/AzurePublicDataset/releases/download/dataset-llm-2024"
_BURSTGPT = "https://github.com/HPMLL/BurstGPT/releases/download/v2.0"
_MOONCAKE = f"{_RAW}/kvcache-ai/Mooncake/3b5a594133958449a1feaf1c9e0fc1b553e34a28/FAST25-release/traces"
# Unlike the raw host, this address follows Git LFS pointers.
_BAILIAN = "https://github.com/alibaba-edu/qwen-bailian-usagetraces-anon/raw/main"

SPEC_BENCH = PublicFile(
    f"{_RAW}/hemingkx/Spec-Bench/fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl",
    "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04",
)
PUBLIC_TRACES = {
    "azure_2023_conv": PublicFile(
        f"{_AZURE_2023}/AzureLLMInferenceTrace_conv.csv",
        "2f1e5b666d4e3055fdbba98598ce2ec307767b9064e03e2fa46676dbcc7d0bf8",
    ),
    "azure_2023_code": PublicFile(
        f"{_AZURE_2023}/AzureLLMInferenceTrace_code.csv",
        "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6",
    ),
    "azure_2024_conv": PublicFile(f"{_AZURE_2024}/AzureLLMInferenceTrace_conv_1week.csv"),
    "azure_2024_code": PublicFile(f"{_AZURE_2024}/AzureLLMInferenceTrace_code_1week.csv"),
    "burstgpt_1": PublicFile(f"{_BURSTGPT}/BurstGPT_1.csv"),
    "burstgpt_2": PublicFile(f"{_BURSTGPT}/BurstGPT_2.csv"),
    "burstgpt_3": PublicFile(f"{_BURSTGPT}/BurstGPT_3.csv"),
    "mooncake_conversation": PublicFile(
        f"{_MOONCAKE}/conversation_trace.jsonl",
        "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
    ),
    "mooncake_synthetic": PublicFile(
        f"{_MOONCAKE}/synthetic_trace.jsonl",
        "bd070915a98fc0ed264d7cfef2ce746002eb3076a695ec31ba2674c0111ec131",
    ),
    "mooncake_toolagent": PublicFile(f"{_MOONCAKE}/toolagent_trace.jsonl"),
    "bailian_a": PublicFile(f"{_BAILIAN}/qwen_traceA_blksz_16.jsonl"),
    "bailian_b": PublicFile(f"{_BAILIAN}/qwen_traceB_blksz_16.jsonl"),
    "bailian_thinking": PublicFile(f"{_BAILIAN}/qwen_thinking_blksz_16.jsonl"),
    "bailian_coder": PublicFile(f"{_BAILIAN}/qwen_coder_blksz_16.jsonl"),
}


def fetch(file: PublicFile) -> Path:
    folders = _cache_folders()
    for path in (folder / file.name for folder in folders):
        if path.is_file():
            if file.sha256 and file_digest(path) != file.sha256:
                raise UserError(
                    f"{path} is not the pinned file: its SHA-256 differs. "
                    "Remove it to download it again, or set workload.path to use it as it is"
                )
            return path
    way_out = f"Save {file.url} in {folders[0]}, or set workload.path"
    if os.environ.get("LLMBENCH_OFFLINE", "0") not in ("", "0"):
        raise UnreachableError(f"{file.name} is not cached, and LLMBENCH_OFFLINE is set. {way_out}")

    import pooch

    downloader = pooch.HTTPDownloader(timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S), chunk_size=1 << 20)
    try:
        return Path(pooch.retrieve(file.url, file.sha256, file.name, folders[-1], downloader=downloader))
    except OSError as error:  # the base of every error of requests
        cause = type(error).__name__ if getattr(error, "response", None) is None else str(error)
    except ValueError:
        cause = "its SHA-256 is not the pinned one"
    raise UnreachableError(f"{file.name} is not cached, and could not be downloaded ({cause}). {way_out}")


def _cache_folders() -> list[Path]:
    """The folders to look in. A download goes to the last one, so a read-only LLMBENCH_DATA_DIR still works."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "llmbench"
    chosen = Path(os.environ.get("LLMBENCH_DATA_DIR") or default).expanduser()
    return [chosen, default] if chosen.exists() and not os.access(chosen, os.W_OK) else [chosen]
