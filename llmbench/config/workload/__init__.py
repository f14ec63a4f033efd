"""The `workload` group: what is sent, and when."""

from llmbench.config.workload.common import (
    ADAPTER_MIXES,
    BASE_MODEL,
    MAX_BATCH_SIZE,
    MAX_CONCURRENCY,
    MAX_IMAGE_SIDE,
    MAX_IMAGES,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_REQUESTS,
    MAX_SPAN_S,
    UNITS_PER_SECOND,
    WorkloadConfig,
    from_mapping,
    length_bounds,
)
from llmbench.config.workload.kinds import (
    SINGLE_WORKLOADS,
    SPEC_BENCH_GROUPS,
    AgentConfig,
    DatasetConfig,
    FileConfig,
    PoissonConfig,
    PythonConfig,
    RecordingConfig,
    SpecBenchConfig,
    TraceConfig,
)
from llmbench.config.workload.mix import MixConfig, TenantConfig

__all__ = [
    "ADAPTER_MIXES",
    "BASE_MODEL",
    "MAX_BATCH_SIZE",
    "MAX_CONCURRENCY",
    "MAX_IMAGES",
    "MAX_IMAGE_SIDE",
    "MAX_INPUT_TOKENS",
    "MAX_OUTPUT_TOKENS",
    "MAX_REQUESTS",
    "MAX_SPAN_S",
    "SPEC_BENCH_GROUPS",
    "UNITS_PER_SECOND",
    "WORKLOADS",
    "AgentConfig",
    "DatasetConfig",
    "FileConfig",
    "MixConfig",
    "PoissonConfig",
    "PythonConfig",
    "RecordingConfig",
    "SpecBenchConfig",
    "TenantConfig",
    "TraceConfig",
    "WorkloadConfig",
    "from_mapping",
    "length_bounds",
]

WORKLOADS: dict[str, type[WorkloadConfig]] = {**SINGLE_WORKLOADS, MixConfig.name: MixConfig}
