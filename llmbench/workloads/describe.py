"""A workload in figures, for `llmbench plan`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from llmbench.config.workload import WorkloadConfig
from llmbench.errors import UserError
from llmbench.plan import Plan, Source, Synthetic
from llmbench.workloads.arrivals import Floats, Integers, mean_rate
from llmbench.workloads.build import load_workload
from llmbench.workloads.context import input_tokens
from llmbench.workloads.lengths import LengthPlan
from llmbench.workloads.tokenizer import Tokenizer

PEAK_WINDOW_S = 1.0


def describe_workload(
    workload: WorkloadConfig, seed: int, get_tokenizer: Callable[[], Tokenizer]
) -> dict[str, Any]:
    """What can't be known is None. The tokenizer is asked for only when there is text to count."""
    plan = load_workload(workload, seed)
    if isinstance(plan, Plan):
        return _describe_conversations(plan, get_tokenizer)
    return _describe_lengths(plan)


def _describe_lengths(plan: LengthPlan) -> dict[str, Any]:
    count, schedule = len(plan.input_len), plan.schedule
    categories = Counter([] if plan.category is None else plan.category)
    shape = {"conversations": count, "endpoint": plan.endpoint, "concurrency": schedule.concurrency}
    return _figures(plan.source(), shape, plan.input_len, plan.output_len, schedule.at_s, categories, [])


def _describe_conversations(plan: Plan, get_tokenizer: Callable[[], Tokenizer]) -> dict[str, Any]:
    requests = [(each, index, turn) for each in plan.conversations for index, turn in enumerate(each.turns)]
    notes = []
    if not all(turn.exact_output for _, _, turn in requests):
        notes.append("Output lengths are upper bounds, and so are input lengths that include a live answer.")
    lengths = [turn.prompt.length for _, _, turn in requests if isinstance(turn.prompt, Synthetic)]
    inputs: Integers | None = np.array(lengths)
    if len(lengths) < len(requests):
        try:
            tokenizer, chat = get_tokenizer(), plan.endpoint == "chat"
            inputs = np.array([input_tokens(each, index, chat, tokenizer) for each, index, _ in requests])
        except UserError as error:
            inputs = None
            notes.append(f"Input tokens were not counted. {error}")
    outputs = np.array([turn.max_tokens for _, _, turn in requests])
    at_s = (
        np.sort([turn.at_s for _, _, turn in requests if turn.at_s is not None])
        if plan.is_open_loop
        else None
    )
    categories = Counter(each.category for each, _, _ in requests)
    shape = {
        "conversations": len(plan.conversations),
        "endpoint": plan.endpoint,
        "concurrency": plan.concurrency,
    }
    return _figures(plan.source, shape, inputs, outputs, at_s, categories, notes)


def _figures(
    source: Source,
    shape: dict[str, Any],
    inputs: Integers | None,
    outputs: Integers,
    at_s: Floats | None,
    categories: Counter[str | None],
    notes: list[str],
) -> dict[str, Any]:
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
        "categories": {name: count for name, count in categories.most_common() if name is not None},
        "notes": [*source.notes, *notes],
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


def _spread(lengths: Integers) -> dict[str, float]:
    points = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf").tolist()
    return {
        "mean": float(lengths.mean()),
        **dict(zip(("min", "median", "p90", "p99", "max"), points, strict=True)),
    }
