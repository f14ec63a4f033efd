"""Which metrics decide a comparison, and what overrules them: unequal lengths, and an SLO that was lost."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from llmbench.comparison.intervals import ALPHA
from llmbench.comparison.margins import parse_margins
from llmbench.comparison.matchups import Matchup
from llmbench.comparison.variants import SavedRun
from llmbench.config.slo import Slos
from llmbench.core.checks import STATISTIC
from llmbench.measure.metrics import Metric, find_metric

LATENCY = re.compile(rf"{STATISTIC}_(scheduled_|decode_)?(ttft|tpot|itl|e2el|task|first_answer)_ms")
PER_REQUEST = re.compile(
    rf"{STATISTIC}_(e2el|scheduled_e2el|task)_ms|request_(throughput|goodput)|input_token_throughput"
    r"|total_token_throughput|cost_usd|usd_per_1000_\w+"
)
MOVED_SHARE = 0.02
PLAINLY_MOVED_SHARE = 0.15
CLEAR_Z = 3.3
PLAIN_SHORTFALL = 0.2  # a share of misses this far past what the SLO allows is no unlucky burst

Margins = dict[str, float | None]


def deciding_metrics(
    run: SavedRun, matchups: Sequence[Matchup], asked: Mapping[str, float | None]
) -> Margins:
    """The metrics that the answer is about, each with its own margin or None.

    One tenant can hide in a mix's totals, so a latency of the whole run stands for that of each tenant too.
    """
    sides = [side.runs[0] for each in matchups for side in (each.baseline, each.variant)]
    tenants = [name for name in run.summary.tenants if all(name in each.summary.tenants for each in sides)]
    prefixes = [f"groups.tenant.{name}." for name in tenants]
    own = (
        parse_margins(run.verdict.margins)
        if run.verdict.margins
        else dict.fromkeys(run.verdict.metrics or ())
    )
    if margins := dict(asked) or own:
        of_tenants = {
            prefix + key: margin
            for key, margin in margins.items()
            for prefix in prefixes
            if len(prefixes) > 1
            and LATENCY.fullmatch(key)
            and run.value(find_metric(prefix + key)) is not None
        }
        return margins | of_tenants | margins
    if not (run.provenance.open_loop or run.summary.tenants):
        return {throughput_keys(run)[0]: None}
    # An open loop's throughput is only the rate that was offered, so its latency decides.
    keys = []
    for prefix in prefixes or [""]:
        per_token = [prefix + "median_ttft_ms", prefix + "median_tpot_ms"]
        is_unequal = any(length_change(each, prefix) for each in matchups)
        is_streamed = run.value(find_metric(per_token[0])) is not None
        keys += per_token if is_unequal and is_streamed else [prefix + "median_e2el_ms"]
    return dict.fromkeys(keys)


def throughput_keys(run: SavedRun) -> list[str]:
    """Embeddings and reranking generate no tokens, and their work is their inputs."""
    return ["inputs_per_s", "input_token_throughput"] if _only_embeds(run) else ["output_throughput"]


def _only_embeds(run: SavedRun) -> bool:
    return "inputs_per_s" in run.summary and not run.summary["total_output_tokens"]


def length_obstacle(matchup: Matchup, metric: Metric) -> str | None:
    """Why this metric can't decide, if it depends on the answers' length and that differs between the sides."""
    is_offered = metric.own_key == "output_throughput" and matchup.baseline.runs[0].provenance.open_loop
    if not (PER_REQUEST.fullmatch(metric.own_key) or is_offered):
        return None
    if not (lengths := length_change(matchup, metric.key.removesuffix(metric.own_key))):
        return None
    return (
        f"The answers' mean length went from {lengths[0]:,.1f} to {lengths[1]:,.1f} tokens, so only a figure for each "
        "token can decide, such as TTFT or TPOT. To compare whole requests, set sampling.ignore_eos=true."
    )


def length_change(matchup: Matchup, prefix: str) -> tuple[float, float] | None:
    """Both sides' mean output lengths, if they differ by more than chance. `prefix` names a group, or is empty."""
    metric = find_metric(prefix + "mean_output_tokens")
    values = [side.values(metric.key) for side in (matchup.baseline, matchup.variant)]
    if not all(values):
        return None
    before, after = map(fmean, values)
    if abs(after - before) <= MOVED_SHARE * before:
        return None
    evidence = matchup.evidence(metric, ALPHA)
    low, high = (evidence and evidence.interval) or (math.inf, math.inf)
    return (
        None if low <= 1 <= high and abs(after - before) < PLAINLY_MOVED_SHARE * before else (before, after)
    )


def lost_slos(matchup: Matchup) -> Iterator[str]:
    """A sentence for each SLO that the baseline meets and the variant clearly misses."""
    if matchup.pairing and not matchup.pairing.is_long_enough:
        return
    slos, other = (Slos.of(side.runs[0].config) for side in (matchup.baseline, matchup.variant))
    for tenant, slo in (slos.tenants or {"": slos.run}).items():
        prefix = f"groups.tenant.{tenant}." if tenant else ""
        before, after = (
            side.values(prefix + "slo_attainment") for side in (matchup.baseline, matchup.variant)
        )
        if (
            slo != other.for_tenant(tenant or None)
            or not (before and after)
            or fmean(before) < slo.attainment
        ):
            continue
        requests = sum(
            sum(matchup.variant.values(prefix + key)) for key in ("completed", "failed", "gave_up")
        )
        shortfall, allowed = slo.attainment - fmean(after), max(1 - slo.attainment, 1 / requests)
        if shortfall <= CLEAR_Z * math.sqrt(allowed * (1 - allowed) / requests):
            continue
        # Misses come in bursts, so a small shortfall counts only if it shows round after round, or run after run.
        evidence = matchup.evidence(find_metric(prefix + "slo_attainment"), ALPHA / 5)
        if shortfall >= PLAIN_SHORTFALL or (evidence and evidence.interval and evidence.interval[1] < 1):
            whose = f" of tenant {tenant}" if tenant else ""
            yield (
                f"It misses the SLO{whose}, which the baseline meets: {fmean(after):.1%} of the requests are "
                f"within it, against {fmean(before):.1%}."
            )
