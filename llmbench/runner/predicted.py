"""`engine=predicted`: a job is planned and saved like any other, and sent to a simulation of a profiled server."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from llmbench.config.job import Job
from llmbench.config.run import RunConfig
from llmbench.config.tenants import tenant_settings
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.core.prediction import Prediction
from llmbench.core.records import Provenance
from llmbench.core.run_folder import RunFolder, line_writer
from llmbench.engines.dialects.base import ServerInfo
from llmbench.engines.engine import Engine
from llmbench.measure.measurement import Measurement, measure_records
from llmbench.measure.metrics import METRICS
from llmbench.predict.asks import Ask, asks_of, needs_tokenizer, require_predictable, require_text_generation
from llmbench.predict.commands import confirming_command, extending_command
from llmbench.predict.forecast import Doubt, doubt_of, lengths_beyond
from llmbench.predict.profile import Profile, read_profile
from llmbench.predict.traffic import Fleet, Traffic
from llmbench.report.setup_view import command_line
from llmbench.runner.preparation import NO_TOKENIZER_NOTE, JobPlanner
from llmbench.runner.provenance import describe_run
from llmbench.sources.saved import write_trace

FREE_SAMPLING = ("ignore_eos", "seed", "omit")  # they change neither a step's cost nor a planned length
ON_SYNTHETIC = Check(
    "speculation_on_synthetic",
    "The profile was made on synthetic prompts while the server speculated, and acceptance on random tokens says "
    "nothing about real text. Profile it again with workload=spec_bench or workload=dataset.",
)


class PredictedEngine(Engine):
    """What planning and provenance ask of an engine, answered from a profile. It has no address."""

    def __init__(self, config: RunConfig, plan: Plan) -> None:
        self.config, self.process, self.adapters = config.engine, None, []
        self.profile = profile = _usable_profile(config)
        self.model = profile.server.model or Path(str(config.engine.profile)).stem
        self.server = ServerInfo(self.model)
        self.tokenizer = config.engine.tokenizer or (
            profile.server.tokenizer if needs_tokenizer(plan) else None
        )
        self.max_request_tokens = self.max_model_len = profile.server.max_request_tokens
        self.max_input_tokens = self.vocab_size = None
        self.takes_token_ids = True

    def describe(self) -> dict[str, Any]:
        server = self.profile.server
        return {
            "name": "predicted",
            "model": self.model,
            "version": f"from a profile of {server.engine or 'a server'} {server.version or ''}".strip(),
            "max_model_len": self.max_model_len,
            "settings": {"profile": self.profile.digest},
            "gpus": server.gpus,
        }


def validate_prediction(config: RunConfig, planner: JobPlanner) -> None:
    """A damaged or refused profile ends a sweep before its first job."""
    _usable_profile(config)
    require_text_generation(planner.plan(config))


def _usable_profile(config: RunConfig) -> Profile:
    profile = read_profile(path := Path(str(config.engine.profile)))
    if profile.refusal:
        raise UserError(
            f"{path} gives no prediction, since the model does not describe its server. {profile.refusal}"
        )
    tenants = tenant_settings(config.workload, config.sampling).values()
    if any(each.model not in (None, profile.server.model) for each in tenants):
        raise UserError(
            "A profile describes one model, so with engine=predicted a tenant cannot name another"
        )
    for sampling in (config.sampling, *(each.sampling for each in tenants)):
        for key in sampling.in_use():
            if key not in (*FREE_SAMPLING, *profile.server.sampling):
                raise UserError(
                    f"engine=predicted cannot tell what sampling.{key} costs, since {path} was made without it. "
                    "Leave it out, or profile the server with it"
                )
    return profile


@dataclass(frozen=True)
class Scenario:
    """A job's requests, ready to be sent to any number of simulated replicas, of any speed."""

    config: RunConfig
    engine: PredictedEngine
    plan: Plan
    asks: list[list[Ask]]

    @classmethod
    def of(cls, config: RunConfig, planner: JobPlanner) -> "Scenario":
        engine = PredictedEngine(config, planner.plan(config))
        prepared = planner.prepare(config, engine)
        require_predictable(prepared.plan, prepared.tokenizer, ignores_eos=config.sampling.ignore_eos)
        asks = asks_of(prepared.plan, prepared.tokenizer, engine.profile.template_tokens)
        return cls(config, engine, prepared.plan, asks)

    @property
    def fleet(self) -> Fleet:
        profile, engine = self.engine.profile, self.config.engine
        return Fleet(profile, profile.model, engine.replicas, engine.routing)

    @cached_property
    def beyond(self) -> list[str]:
        return lengths_beyond(self.engine.profile, self.asks)

    def measure(self, fleet: Fleet, *, times_chunks: bool = False) -> tuple[Measurement, Traffic]:
        """Saves nothing."""
        traffic = Traffic(self.plan, self.asks, fleet, times_chunks=times_chunks)
        return measure_records(traffic.records(), asdict(self.config)), traffic


def predict(job: Job, planner: JobPlanner, folder: RunFolder) -> None:
    """Saves the job's run. Beyond the profile's range it has no records, so that no output can show a guess."""
    scenario = Scenario.of(job.config, planner)
    profile, plan, engine = scenario.engine.profile, scenario.plan, job.config.engine
    folder.path.mkdir(parents=True, exist_ok=True)
    doubt = None if scenario.beyond else _save_records(scenario, folder)
    provenance = _described(job, scenario)
    provenance.prediction = prediction = Prediction(
        str(engine.profile), confirming_command(profile.server, engine, job.command), profile.error_pct
    )
    if doubt and not doubt.beyond:
        prediction.bounds = _bounds(scenario, doubt)
    else:
        extend = extending_command(profile.server, engine, job.command, for_load=doubt is not None)
        reasons = "; and ".join(doubt.beyond if doubt else scenario.beyond)
        message = (
            f"This load is beyond the profile's range: {reasons}. To extend it, run: {command_line(extend)}"
        )
        provenance.checks.append(Check("beyond_profile", message))
        provenance.planned_requests = None
        folder.requests_path.write_bytes(b"")
        folder.samples_path.write_bytes(b"")
    folder.write_config(job.saved_config())
    write_trace(plan, folder.plan_path)
    folder.write_provenance(provenance)


def _save_records(scenario: Scenario, folder: RunFolder) -> Doubt:
    traffic = Traffic(scenario.plan, scenario.asks, scenario.fleet, times_chunks=True)
    with line_writer(folder.requests_path) as write_record, line_writer(folder.samples_path) as write_sample:
        for record in traffic.records(write_sample):
            write_record(record)
    return doubt_of(scenario.engine.profile, traffic.logs)


def _described(job: Job, scenario: Scenario) -> Provenance:
    profile, provenance = scenario.engine.profile, describe_run(job, scenario.plan, scenario.engine, {})
    notes = [each for each in provenance.data.get("notes", ()) if NO_TOKENIZER_NOTE not in each]
    error_pct = profile.error_pct.get("mean_e2el_ms", 0)
    message = (
        f"These figures are predicted from {job.config.engine.profile}, and were not measured. On loads that it was "
        f"not fitted to, that profile's mean end-to-end time was off by {error_pct:.1f}%."
    )
    checks = [Check("predicted", message), *[ON_SYNTHETIC] * profile.speculated_on_synthetic]
    data = provenance.data | {"notes": notes}
    return structs.replace(provenance, state="finished", checks=checks, data=data, hardware={})


def _bounds(scenario: Scenario, doubt: Doubt) -> dict[str, tuple[float, float]]:
    def figures(fleet: Fleet) -> dict[str, Any]:
        measured, _ = scenario.measure(fleet, times_chunks=True)
        return {key: metric.value(measured) for key, metric in METRICS.items() if metric.better}

    fast, slow = figures(doubt.faster(scenario.fleet)), figures(doubt.slower(scenario.fleet))
    known = [key for key in fast if None not in (fast[key], slow[key]) and (fast[key] or slow[key])]
    return {key: (float(fast[key]), float(slow[key])) for key in known}
