"""Every check, and what it does to the answer.

A check is a reason to doubt a result. The code that finds one only names it and gives its evidence. This table alone
decides what follows, for a run and for every study that the run is part of.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

STATISTIC = "(mean|std|median|p9[059])"
TTFT = f"{STATISTIC}_(ttft|scheduled_ttft|first_answer)_ms"
TPOT = f"{STATISTIC}_tpot_ms"
DECODING = f"{TPOT}|{STATISTIC}_decode_tpot_ms|output_throughput_per_user"
ITL = f"{STATISTIC}_itl_ms"
RATES = r"\w+_throughput(_per_gpu)?|inputs_per_s|request_goodput|usd_per_\w+"
COUNTED = "preemptions|prefix_cache_hit_rate|gpu_energy_j|output_tokens_per_joule|joules_per_output_token"


@dataclass(frozen=True)
class Consequence:
    """With none of its fields set, a check is only a note."""

    meaning: str
    nulls: str = ""
    """A pattern for the keys of the metrics that become null."""
    stops_pass: Literal["never", "one_side", "either_side"] = "never"
    """When the variant is never called better, and can't pass: if just one side raised it, or if any side did."""
    stops_sizing: bool = False
    """A search gives no replicas and no cost, and is not ranked against other searches."""
    is_overload: bool = False
    """A search overloads the server on purpose, so in a probe that missed the SLO this is evidence and no fault."""

    def spoils(self, metric_key: str) -> bool:
        return bool(self.nulls and re.fullmatch(self.nulls, metric_key))


class Check(Struct, frozen=True):
    name: str
    message: str
    """The evidence, and what to do about it."""

    @property
    def consequence(self) -> Consequence:
        """A later release may have saved a check that this one does not know."""
        return CHECKS.get(self.name) or Consequence("")


def pooled(raised: Sequence[tuple[str, Sequence[Check]]], noun: str) -> list[Check]:
    """The checks of a study's runs, each name once. `raised` has a label and the checks for each run or probe."""
    cases: dict[str, list[tuple[str, str]]] = {}
    for label, checks in raised:
        for check in checks:
            cases.setdefault(check.name, []).append((label, check.message))
    found = []
    for name, own in cases.items():
        where = "" if len(own) == len(raised) else f" ({'; '.join(dict.fromkeys(label for label, _ in own))})"
        lead = "" if len({message for _, message in own}) == 1 else "The first says: "
        found.append(Check(name, f"In {len(own)} of {len(raised)} {noun}{where}. {lead}{own[0][1]}"))
    return found


# fmt: off
CHECKS: dict[str, Consequence] = {
    # How the requests ended
    "partial": Consequence("The run ended early", stops_pass="either_side"),
    "plan_ran_out": Consequence("The prompts ran out before `workload.duration_s`"),
    "failures": Consequence("Some requests failed, and the latencies leave them out", is_overload=True),
    "too_many_failures": Consequence(
        "More requests failed than `client.max_failure_rate` allows",
        stops_pass="either_side", stops_sizing=True, is_overload=True),
    "rate_limited": Consequence("The server refused requests with HTTP 429", is_overload=True),
    "invalid_answers": Consequence("Answers do not fit their JSON schema or tools"),
    "finish_reasons": Consequence("Replies ended for a reason other than `stop`, `length` or `tool_calls`"),
    "slo_coverage": Consequence("A TTFT or TPOT limit is set, and some requests were not streamed"),

    # The server did other work than it was asked to
    "blank_answers": Consequence("Replies count output tokens, but hold no output", stops_sizing=True),
    "short_answers": Consequence("The answers were clearly shorter than was asked for", stops_sizing=True),
    "output_length": Consequence("An exact output length was asked for, and the server counted another"),
    "output_limit_ignored": Consequence("Replies were longer than their requests allowed", stops_sizing=True),
    "prompt_length": Consequence("An exact prompt length was asked for, and the server counted another"),
    "prompt_truncated": Consequence("The server cut prompts short", stops_pass="one_side", stops_sizing=True),

    # The stream's timing is not the model's
    "buffering": Consequence(
        "Replies were held back and came in bursts. TTFT stays, since users see the same, but it decides nothing",
        nulls=f"{DECODING}|{ITL}"),
    "large_first_chunk": Consequence("Replies began with many tokens at once", nulls=TPOT),
    "early_first_chunk": Consequence(
        "Replies sent a first chunk before decoding had begun", nulls=f"{TTFT}|{DECODING}", stops_sizing=True),
    "late_finish": Consequence("The finish event came long after the last output", nulls=DECODING),
    "slow_upload": Consequence("Uploading the request was a material part of TTFT"),

    # The load was not as planned
    "client_limit": Consequence("The client sent or read late. The message says whether it or its host was busy"),
    "client_bound": Consequence(
        "The client, and not the server, limited the load",
        stops_pass="either_side", stops_sizing=True, is_overload=True),
    "busy_host": Consequence("Other programs took a material share of a launched engine's CPU"),
    "concurrency_cap": Consequence("An open loop's requests waited for `workload.concurrency`", is_overload=True),
    "queue_growing": Consequence("An open loop's queue was still growing when the run ended", is_overload=True),
    "short_steady_state": Consequence("`measure.skip_s` leaves too little time for a steady rate", nulls=RATES),

    # Token counts
    "token_counts": Consequence("The server sent no usage, so tokens were estimated or could not be counted"),
    "implausible_usage": Consequence(
        "The usage contradicts the stream or itself",
        nulls="cached_token_share|cache_efficiency", stops_pass="one_side", stops_sizing=True),
    "hidden_reasoning": Consequence("The usage counts tokens that were never streamed, which TPOT leaves out"),

    # Caches
    "unplanned_cache_hits": Consequence(
        "The prefix cache served input that the workload does not share",
        nulls=f"{TTFT}|input_token_throughput|total_token_throughput", stops_pass="either_side", stops_sizing=True),
    "prefix_cache": Consequence("Real text went unchanged to a server that may have cached it, and does not say"),
    "repeated_images": Consequence(
        "A study sent a file's images to one server again", stops_pass="one_side", stops_sizing=True),
    "drafter_memory": Consequence(
        "A drafter's memory of earlier answers could not be cleared", stops_pass="either_side", stops_sizing=True),

    # The server
    "counter_reset": Consequence("One of the server's counters went down", nulls=COUNTED),
    "speculation_on_synthetic": Consequence(
        "The server speculated on random tokens, which says nothing about real text",
        stops_pass="one_side", stops_sizing=True),
    "speculation_statistics": Consequence("The server reports no acceptance, or only a part of it"),
    "preflight": Consequence("The preflight could not show that a setting has an effect"),
    "dialect": Consequence("The server is of another kind than the chosen engine"),
    "unlisted_model": Consequence("The server does not list `engine.model`"),
    "open_port": Consequence("A launched server listens on an address that other machines can reach"),
    "replica_header": Consequence("No reply had the header that `engine.replica_header` names"),
    "uneven_replica": Consequence("One replica was slower, failed more or got more than its share"),
    "replicas_differ": Consequence("The replicas differ in version, context length or settings"),

    # The data
    "sample_data": Consequence("The model-written sample stood in for Spec-Bench"),
    "repeated_prompts": Consequence(
        "A single run repeated its prompts to fill a duration, so a cache may know them", stops_pass="either_side"),
    "fewer_prompts": Consequence("There are fewer prompts than `workload.num_prompts`"),
    "repeated_text": Consequence("A prompt is longer than the text that fills it"),
    "rows_left_out": Consequence("Many of a file's requests can't be replayed, so the load is lighter than it was"),
    "short_replay": Consequence(
        "The replay had far fewer tokens than its log counts", nulls=f"{STATISTIC}_recorded_\\w+", stops_sizing=True),
    "estimated_lengths": Consequence("Many of a recording's replies had no usage, so their lengths are estimates"),

    # A prediction
    "predicted": Consequence("The figures come from a simulation of a profiled server", stops_pass="either_side"),
    "beyond_profile": Consequence(
        "The load is beyond the range of the profile",
        nulls=rf"\w+_ms|{RATES}|{DECODING}|slo_\w+|cost_usd|duration", stops_pass="either_side", stops_sizing=True),

    # A comparison
    "lost_jobs": Consequence("A job of the sweep failed or never ran", stops_pass="either_side"),
    "shorter_answers": Consequence("One side cut answers that the other served in full", stops_pass="either_side"),
    "shorter_prompts": Consequence("One side served clearly shorter prompts than the other", stops_pass="either_side"),
    "more_blanks": Consequence("One side gave blank answers where the other did not", stops_pass="either_side"),
    "answers_changed": Consequence("The answers changed, and were expected not to", stops_pass="either_side"),
    "more_gave_up": Consequence("Clearly more of the variant's users gave up", stops_pass="either_side"),
    "never_idle": Consequence(
        "A shared server stayed busy between blocks, which can hide a difference", stops_pass="either_side"),
    "data": Consequence("The runs read different data, and no swept key explains it", stops_pass="either_side"),
    "plan": Consequence("The runs had different plans, and no swept key explains it", stops_pass="either_side"),
    "different_tools": Consequence(
        "Different tools measured the two sides, so no difference is put down to the server", stops_pass="either_side"),
    "different_work": Consequence(
        "Imported runs differ in their mean lengths or their completed requests", stops_pass="either_side"),
    "logit_bias": Consequence("The runs had different logit biases, and no swept key explains it"),
    "hardware": Consequence("The runs had different hardware, and no swept key explains it"),
    "server": Consequence("The runs had different servers or models, and no swept key explains it"),
    "server_settings": Consequence("The servers had different settings, and no swept key explains it"),
    "mean_output_tokens": Consequence("The answers' length moved. If it clearly did, no figure per request decides"),
    "mean_input_tokens": Consequence("The prompts' length moved, which may explain a change"),
    "cached_token_share": Consequence("The share of cached input moved, which may explain a change"),
    "spec_decode_acceptance_length": Consequence("The acceptance length moved, which may explain a change"),
    "padded_drafts": Consequence("The engines count drafts differently, so their acceptance rates can't be compared"),
    "different_times": Consequence("One side ran before the other, so decisions allow for `--drift-pct`"),
    "short_blocks": Consequence("Requests queue, so the intervals are widened for what short blocks understate"),
    "cold_blocks": Consequence("The blocks hit the prefix cache much less than a long run could"),
    "open_loop": Consequence("All the variants were offered the same rate, so their throughputs say little"),

    # A search, and a choice among searches
    "requests_failed": Consequence("Requests failed at a load that is no overload", stops_sizing=True),
    "server_lost": Consequence("The server or a worker died during a probe", stops_sizing=True),
    "slo_unknown": Consequence("A probe's requests could not be judged against the SLO", stops_sizing=True),
    "server_slowed": Consequence("The server later missed a load far below one that it had met", stops_sizing=True),
    "no_upper_end": Consequence("Even `search.max` met the SLO, so the capacity is a lower bound"),
    "no_lower_end": Consequence("Even `search.min` missed the SLO"),
    "unfinished": Consequence("The search stopped before it reached `search.precision`, so its interval is wide"),
    "too_few_requests": Consequence("The probes near the capacity had too few requests to show the attainment"),
    "part_of_trace": Consequence("No probe replayed the whole trace, so the interval allows for busier parts"),
    "target_below_window": Consequence("`search.target_rate` is below the rate of the trace that was measured"),
    "load_not_reached": Consequence("A probe never had as many requests in flight as it had users"),
    "workloads_differ": Consequence("The searches had different workloads, so none is named the best"),
    "unpriced": Consequence("Some searches have no price, so all are ranked by capacity"),
    "slo_differs": Consequence("The searches had different SLOs, so none is clearly the best"),
    "search_differs": Consequence("Some searches were closed loops and others open, so none is clearly the best"),
}
