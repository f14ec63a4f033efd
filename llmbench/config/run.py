"""The root of the config, and its small groups."""

from dataclasses import asdict, dataclass, field

from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.config.measure import MeasureConfig
from llmbench.config.rules import require_range
from llmbench.config.sampling import SamplingConfig
from llmbench.config.search import SearchConfig
from llmbench.config.slo import SloConfig, Slos
from llmbench.config.verdict import VerdictConfig
from llmbench.config.workload import WorkloadConfig
from llmbench.core.errors import UserError

MAX_WARMUP = 10_000


@dataclass
class MlflowConfig:
    enabled: bool = True
    tracking_uri: str | None = None
    experiment: str = "llmbench"


@dataclass
class RunConfig:
    engine: EngineConfig
    workload: WorkloadConfig
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    slo: SloConfig = field(default_factory=SloConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    verdict: VerdictConfig = field(default_factory=VerdictConfig)
    client: ClientConfig = field(default_factory=ClientConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    seed: int = 0
    repeat: int = 0
    warmup: int = 1
    preflight: bool = True
    print_output: bool = False

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**63 - 1)
        require_range("warmup", self.warmup, 0, MAX_WARMUP)
        if self.search.name != "none" and not Slos.of(asdict(self)).is_set:
            raise UserError(
                f"search={self.search.name} needs a limit to meet: set slo.ttft_ms, slo.tpot_ms or slo.e2el_ms"
            )
        if self.search.name != "none" and self.verdict.is_paired:
            raise UserError(
                "verdict=paired compares variants at one load, and a search changes the load: choose one. "
                "A sweep over searches gives each capacity its own interval"
            )
        if self.measure.skip_s is not None and self.verdict.is_paired:
            raise UserError(
                "Drop measure.skip_s: verdict=paired leaves out the start and the end of each block itself"
            )
