"""The root of the config, and its small groups."""

from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from typing import Annotated, Any

from llmbench.config.answers import AnswersConfig
from llmbench.config.client import ClientConfig
from llmbench.config.engine import EngineConfig
from llmbench.config.rules import Between, Section
from llmbench.config.sampling import SamplingConfig
from llmbench.config.slo import SloConfig, Slos
from llmbench.config.study import SearchConfig, VerdictConfig
from llmbench.config.workload import WORKLOADS, WorkloadConfig
from llmbench.core.errors import UserError

MAX_WARMUP = 10_000


@dataclass
class MeasureConfig(Section):
    section = "measure"

    skip_s: Annotated[float | None, Between(0)] = None
    """Leaves out this many seconds at the start, and the drain at the end. 0 leaves out only the drain."""


@dataclass
class MlflowConfig(Section):
    section = "mlflow"

    enabled: bool = True
    """Whether results are logged to MLflow after they are saved."""
    tracking_uri: str | None = None
    """The store. By default it is `MLFLOW_TRACKING_URI`, or else `outputs/mlflow.db`."""
    experiment: str = "llmbench"
    """The experiment that the runs are logged under."""
    upload_text: bool = False
    """Whether prompts and answers are uploaded even if they come from a recording or from a file that is private."""
    tags: dict[str, str] = field(default_factory=dict)
    """Anything to record with the run, as in `mlflow.tags.commit=1a2b3c4`. Reports and trends show it too."""


@dataclass
class RunConfig(Section):
    engine: EngineConfig
    workload: WorkloadConfig
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    slo: SloConfig = field(default_factory=SloConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    verdict: VerdictConfig = field(default_factory=VerdictConfig)
    answers: AnswersConfig = field(default_factory=AnswersConfig)
    client: ClientConfig = field(default_factory=ClientConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    seed: Annotated[int, Between(0, 2**63 - 1)] = 0
    """Seeds the plan: the choice of prompts, their lengths, the arrival times, the adapters and a random bias."""
    repeat: int = 0
    """A label that changes nothing. Sweep it to measure the same plan several times."""
    warmup: Annotated[int, Between(0, MAX_WARMUP)] = 1
    """How many requests are sent first, with other prompts, and left out of the results."""
    preflight: bool = True
    """Whether to check, before the load, that each setting in use takes effect."""
    print_output: bool = False
    """Prints every prompt and answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search.name != "none" and not Slos.of(asdict(self)).is_set:
            raise UserError(
                f"search={self.search.name} needs a limit to meet: set slo.ttft_ms, slo.tpot_ms or slo.e2el_ms"
            )
        if self.search.name != "none" and self.verdict.is_paired:
            raise UserError(
                "verdict=paired compares variants at one load, and a search changes the load: choose one. "
                "A sweep over searches gives each capacity its own interval"
            )
        if self.search.name == "replicas" and not self.engine.is_predicted:
            raise UserError(
                "search=replicas needs engine=predicted and a profile from `llmbench profile`. On a real server, use "
                "search=rate with search.target_rate"
            )
        if self.search.name == "replicas" and (self.search.target_rate or self.search.tenant):
            raise UserError(
                "search=replicas sizes for the workload as it is, so set its load with workload.rate or "
                "workload.multiply, and leave out search.target_rate and search.tenant"
            )
        if self.engine.is_predicted and self.verdict.is_paired:
            raise UserError(
                "A prediction never passes a gate, and has no drift for verdict=paired to cancel. To compare "
                "predictions, sweep with verdict=none"
            )
        if self.measure.skip_s is not None and self.verdict.is_paired:
            raise UserError(
                "Drop measure.skip_s: verdict=paired leaves out the start and the end of each block itself"
            )


def with_defaults(saved: dict[str, Any], schema: Any = RunConfig) -> dict[str, Any]:
    """A saved config, in which each key that did not exist when it was saved has its default."""
    filled = dict(saved)
    for each in fields(schema):
        inner = (
            WORKLOADS.get(saved.get(each.name, {}).get("name")) if each.type is WorkloadConfig else each.type
        )
        if is_dataclass(inner):
            filled[each.name] = with_defaults(saved.get(each.name, {}), inner)
        elif each.name not in saved and each.default_factory is not MISSING:
            filled[each.name] = each.default_factory()
        elif each.name not in saved and each.default is not MISSING:
            filled[each.name] = each.default
    return filled
