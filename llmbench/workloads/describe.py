"""A workload in figures, and request by request, for `llmbench plan` and `llmbench.plan`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from llmbench.config.workload import WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan, Recorded, Source, Stage, Synthetic, Turn
from llmbench.core.shortfall import lost_input
from llmbench.sources.cells import Floats, Integers
from llmbench.sources.requests import NOTHING_RECORDED
from llmbench.workloads.arrivals import mean_rate
from llmbench.workloads.build import load_workload, without_collection
from llmbench.workloads.fitting import needs_answer_lengths, size_from_answers
from llmbench.workloads.prefixes import with_ideal_reuse
from llmbench.workloads.prompts import images_of, input_tokens
from llmbench.workloads.synthetic import LengthPlan
from llmbench.workloads.tokenizer import Tokenizer

PEAK_WINDOW_S = 1.0
LATENCIES = ("ttft_ms", "e2el_ms")
RECORDED_FIELDS = (*LATENCIES, "prompt_tokens", "output_tokens", "cached_tokens")
TENANT_FIGURES = (
    "source",
    "requests",
    "concurrency",
    "mean_rate",
    "input_tokens",
    "output_tokens",
    "ideal_prefix_reuse",
)


@dataclass(frozen=True)
class PlanDescription:
    plan: Plan | LengthPlan
    tokenizer: Tokenizer | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, workload: WorkloadConfig, seed: int, get_tokenizer: Callable[[], Tokenizer]
    ) -> "PlanDescription":
        """The tokenizer is loaded only when there is text to count."""
        with without_collection():
            plan = load_workload(workload, seed)
        if isinstance(plan, LengthPlan):
            return cls(plan)
        tokenizer, notes = None, []
        if _has_text(plan):
            try:
                tokenizer = get_tokenizer()
            except UserError as error:
                if needs_answer_lengths(plan):
                    raise
                notes.append(f"Input tokens were not counted. {error}")
        plan = plan.map_lanes(lambda lane: size_from_answers(lane, tokenizer))
        return cls(with_ideal_reuse(plan, tokenizer), tokenizer, tuple(notes))

    def figures(self) -> dict[str, Any]:
        """A figure that can't be known is None."""
        if isinstance(plan := self.plan, LengthPlan):
            return _describe_lengths(plan)
        description = _describe_conversations(plan if plan.mix else plan.lanes[0], self.tokenizer)
        description["notes"] += self.notes
        if plan.mix:
            parts = ((lane.tenant, _describe_conversations(lane, self.tokenizer)) for lane in plan.lanes)
            description["tenants"] = [
                {"name": name} | {key: figures[key] for key in TENANT_FIGURES} for name, figures in parts
            ]
        return description

    def rows(self) -> Iterator[dict[str, Any]]:
        """One row for each request. Its `id` is the one that a run's record has."""
        plan = Plan.of(self.plan.to_lane()) if isinstance(self.plan, LengthPlan) else self.plan
        for each in plan.conversations:
            for index, turn in enumerate(each.turns):
                recorded = _recorded(turn)
                is_known = (self.tokenizer or not _is_text(turn)) and not images_of(turn)
                yield {
                    "id": each.request_id(index),
                    "conversation": each.id,
                    "turn": index,
                    **{key: getattr(each, key) for key in ("tenant", "category", "adapter")},
                    **{key: getattr(turn, key) for key in ("endpoint", "stream", "at_s", "think_s")},
                    "input_tokens": input_tokens(each, index, self.tokenizer) if is_known else None,
                    "output_tokens": turn.max_tokens,
                    "exact_output": turn.exact_output,
                    **{f"recorded_{key}": getattr(recorded, key) for key in RECORDED_FIELDS},
                }


def _recorded(turn: Turn) -> Recorded:
    """A request that failed or was cancelled has no latencies to show."""
    return turn.recorded if turn.recorded and turn.recorded.status in ("ok", None) else NOTHING_RECORDED


def _is_text(turn: Turn) -> bool:
    return not isinstance(turn.inputs or turn.prompt, Synthetic)


def _has_text(plan: Plan | Lane) -> bool:
    return any(map(_is_text, plan.turns()))


def _describe_lengths(plan: LengthPlan) -> dict[str, Any]:
    count, schedule = len(plan.input_len), plan.schedule
    categories = Counter([] if plan.category is None else plan.category)
    shape = {"conversations": count, "endpoint": plan.endpoint, "concurrency": schedule.concurrency}
    shape |= _stages(schedule.stages, schedule.at_s)
    lengths = (plan.input_len, plan.output_len)
    return _figures(plan.source(), shape, *lengths, schedule.at_s, categories, plan.recorded_ms)


def _describe_conversations(plan: Plan | Lane, tokenizer: Tokenizer | None) -> dict[str, Any]:
    requests = [(each, index, turn) for each in plan.conversations for index, turn in enumerate(each.turns)]
    notes = []
    if any(turn.max_tokens and not turn.exact_output for turn in plan.turns()):
        notes.append("Output lengths are upper bounds, and so are input lengths that include a live answer.")
    inputs: Integers | None = None
    if tokenizer is not None or not _has_text(plan):
        inputs = np.array([input_tokens(each, index, tokenizer) for each, index, _ in requests])
    times_s = [turn.at_s for turn in plan.turns() if turn.at_s is not None]
    at_s = np.sort(times_s) if plan.is_open_loop else None
    shape = {
        "conversations": len(plan.conversations),
        "endpoint": ", ".join(plan.endpoints),
        "concurrency": plan.concurrency if isinstance(plan, Lane) else None,
    } | _stages(plan.stages, at_s)
    if images := sum(map(images_of, plan.turns())):
        shape["images"] = images
        text = "" if inputs is None else f" The text alone has {inputs.sum():,} tokens."
        notes.append(f"Input tokens are unknown, because only the server knows an image's tokens.{text}")
        inputs = None
    outputs = np.array([turn.max_tokens for turn in plan.turns()])
    categories = Counter(each.category for each, _, _ in requests)
    recorded = [*map(_recorded, plan.turns())]
    source = plan.source.noting(*notes)
    counted = np.array([each.prompt_tokens for each in recorded], float)
    if inputs is not None and (shortfall := lost_input(inputs.astype(float), counted)):
        source = source.noting(short_replay=shortfall)
    recorded_ms = {key: np.array([getattr(each, key) for each in recorded], float) for key in LATENCIES}
    return _figures(source, shape, inputs, outputs, at_s, categories, recorded_ms)


def _stages(stages: tuple[Stage, ...], at_s: Floats | None) -> dict[str, Any]:
    described = [msgspec.to_builtins(stage) for stage in stages]
    if at_s is not None:
        for each in described:
            each["arrivals"] = int(np.diff(np.searchsorted(at_s, [each["start_s"], each["end_s"]]))[0])
    return {"stages": described} if described else {}


def _figures(
    source: Source,
    shape: dict[str, Any],
    inputs: Integers | None,
    outputs: Integers,
    at_s: Floats | None,
    categories: Counter[str | None],
    recorded_ms: Mapping[str, Floats],
) -> dict[str, Any]:
    known_ms = {key: each[np.isfinite(each)] for key, each in recorded_ms.items()}
    return {
        "source": source.name,
        "format": source.format,
        "time_unit": source.time_unit,
        "location": source.location,
        "digest": source.digest,
        "requests": len(outputs),
        **shape,
        **_arrivals(at_s),
        "input_tokens": None if inputs is None else int(inputs.sum()),
        "output_tokens": int(outputs.sum()),
        "input_len": None if inputs is None else _spread(inputs),
        "output_len": _spread(outputs),
        "ideal_prefix_reuse": source.ideal_prefix_reuse,
        **{f"recorded_{key}": _spread(each) for key, each in known_ms.items() if len(each)},
        "categories": {name: count for name, count in categories.most_common() if name is not None},
        "notes": list(source.notes),
        "warnings": source.warnings,
    }


def _arrivals(at_s: Floats | None) -> dict[str, Any]:
    """The peak is the most arrivals in any one second. Burstiness is a gamma's shape: mean² / variance of gaps."""
    if at_s is None:
        return dict.fromkeys(("span_s", "mean_rate", "peak_rate", "burstiness"))
    peak = int((np.searchsorted(at_s, at_s + PEAK_WINDOW_S - 1e-9) - np.arange(len(at_s))).max())
    gaps = np.diff(at_s)
    varies = len(gaps) > 1 and gaps.std() > 1e-6 * gaps.mean()  # even gaps give infinity, which JSON lacks
    return {
        "span_s": float(at_s[-1] - at_s[0]),
        "mean_rate": mean_rate(at_s),
        "peak_rate": peak / PEAK_WINDOW_S,
        "burstiness": float(gaps.mean() ** 2 / gaps.var()) if varies else None,
    }


def _spread(lengths: Integers | Floats) -> dict[str, float]:
    points = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf").tolist()
    return {
        "mean": float(lengths.mean()),
        **dict(zip(("min", "median", "p90", "p99", "max"), points, strict=True)),
    }
