"""What a run records of its software, hardware and data."""

import hashlib
import os
import platform
import time
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import psutil

from llmbench.config.job import Job
from llmbench.core.plan import Lane, Plan, Synthetic
from llmbench.core.records import Provenance, Stage
from llmbench.engines.engine import Engine
from llmbench.runner.privacy import has_private_text

PACKAGES = (
    "llmbench",
    "llmbench-client",
    "aiohttp",
    "hydra-core",
    "numpy",
    "tokenizers",
    "torch",
    "transformers",
)
PROMPTS_SAMPLED = 2000
SHARED_TEXT_SHARE = 0.1


def describe_run(job: Job, plan: Plan, engine: Engine, logit_bias: dict[int, float]) -> Provenance:
    bias_digest = hashlib.sha256(msgspec.json.encode(sorted(logit_bias.items()))).hexdigest()
    shares = [share for share in map(_shared_text_share, plan.lanes) if share is not None]
    return Provenance(
        started_unix_s=time.time(),
        command=job.command,
        versions={"python": platform.python_version()} | _package_versions(),
        hardware=_hardware(),
        engine=engine.describe(),
        data=msgspec.to_builtins(plan.source),
        plan_hash=plan.digest(),
        planned_requests=None if plan.ends_by_time else plan.num_requests,
        open_loop=plan.is_open_loop,
        synthetic=any(each.is_synthetic and each.corpus is None for each in plan.lanes),
        prefix_sharing=bool(plan.source.ideal_prefix_reuse) or max(shares, default=0) > SHARED_TEXT_SHARE,
        shared_text_share=max(shares, default=None),
        logit_bias={"size": len(logit_bias), "digest": bias_digest} if logit_bias else None,
        stages=[Stage(**msgspec.structs.asdict(each)) for each in plan.stages],
        has_private_text=has_private_text(job.config, plan),
    )


def _package_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue  # a client alone needs no torch
    return versions


def _hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": next(names, platform.machine()),
        "cpu_count": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }


def _shared_text_share(lane: Lane) -> float | None:
    """The share of the opening prompts' text that an earlier one starts with too. None if there is no real text.

    Prompts that come again only to fill the run are not shared on purpose. A long plan is judged by its start, which
    shows whether its prompts share much, but not how much.
    """
    conversations = lane.conversations[: lane.source.repeats_after]
    prompts = (each.turns[0].prompt or each.turns[0].inputs for each in conversations[:PROMPTS_SAMPLED])
    if not (texts := sorted(str(prompt) for prompt in prompts if not isinstance(prompt, Synthetic))):
        return None
    share = sum(len(os.path.commonprefix(pair)) for pair in pairwise(texts)) / sum(map(len, texts))  # noqa: RUF071
    return 1.0 if len(conversations) > PROMPTS_SAMPLED and share > SHARED_TEXT_SHARE else share
