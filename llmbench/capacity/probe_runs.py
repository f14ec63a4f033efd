"""Judges a saved run as a probe."""

from msgspec import structs

from llmbench.capacity.probe_evidence import judge_probe
from llmbench.capacity.probe_plan import ProbePlan
from llmbench.capacity.result import Probe
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.core.checks import Check
from llmbench.core.run_folder import RunFolder
from llmbench.measure.measurement import measure_records
from llmbench.measure.metrics import METRICS
from llmbench.measure.result import RunResult


def judge_run(plan: ProbePlan, searched: SearchedLoad, folder: RunFolder) -> tuple[Probe, RunResult]:
    """Notes in the run which requests were judged, so that its own report gives the search's figure."""
    provenance = structs.replace(folder.read_provenance(), judged_s=None)
    everything = measure_records(folder.read_records(), folder.read_config(), provenance)
    probe = judge_probe(plan, searched, everything)
    folder.write_provenance(structs.replace(provenance, judged_s=probe.judged_s))
    run = RunResult(folder)
    run.save()
    summary, fault = run.summary, None
    if provenance.state == "aborted":
        fault = Check("server_lost", f"The search could not go on, because {provenance.stop_reason}")
    elif run.analysis.measurement.unjudged.any() and (reason := METRICS["slo_met"].why_unknown(summary)):
        fault = Check("slo_unknown", f"The search could not judge the SLO. {reason}")
    errors = [each["message"] for each in summary["errors"] if each["count"] <= probe.failed]
    is_held_back = any(each.name in ("concurrency_cap", "client_bound") for each in run.checks)
    judged = structs.replace(
        probe,
        attainment=summary.get("slo_attainment"),
        goodput=summary["request_goodput"],
        max_in_flight=summary["max_concurrent_requests"],
        partial=summary["partial"],
        client_limit=is_held_back or (summary["slo_miss"] or {}).get("cause") == "client",
        error=errors[0] if errors else None,
        fault=fault,
        evidence=None if fault else probe.evidence,
        checks=run.checks,
    )
    return judged, run
