"""The page of a profile: the server in plain terms, and how well the model predicts it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import numpy as np

from llmbench.predict.forecast import STANDARD_ERRORS
from llmbench.predict.pace import Pace
from llmbench.predict.profile import Profile, Trial
from llmbench.report import charts
from llmbench.report.charts import Chart
from llmbench.report.grid import ABSENT, Grid, counted, joined, listed, number
from llmbench.report.page import Fact, Page, Section
from llmbench.report.setup_view import command_line

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2el": "end-to-end"}
CURVE_POINTS = 40


def profile_page(profile: Profile, path: Path, command: list[str]) -> Page:
    """For a profile that `command` has just made."""
    server = profile.server
    source = "probes" if profile.source == "probes" else "recorded traffic"
    setup = [
        ("Date", f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"),
        ("Model", server.model or ""),
        ("Server", joined(server.engine, server.version, separator=" ")),
        ("Hardware", listed(server.gpus) or "the server's is not known"),
        ("Made from", f"{counted(profile.requests, 'request')} of {source}"),
    ]
    test = Section(
        "Predicted against measured", [_trials_grid(profile)], charts=lambda: _trial_charts(profile)
    )
    page = Page(
        title=f"Profile of {server.model or path.stem}",
        answer=[
            f"The model does not describe this server, so the profile gives no prediction. {profile.refusal}"
        ],
        setup=[fact for fact in setup if fact[1]],
        command=command_line(command),
        sections=[test],
    )
    if not profile.refusal:
        page.answer = [_accuracy(profile), _costs(profile), _first_limit(profile), _next_step(path)]
        facts = [*_limits(profile), *_behaviour(profile), *_range(profile)]
        page.sections.insert(0, Section("The server", facts=facts, charts=lambda: _cost_charts(profile)))
    return page


def _pace(profile: Profile) -> Pace:
    return Pace(profile, profile.mean_prompt_tokens, profile.mean_output_tokens, 1)


def _accuracy(profile: Profile) -> str:
    errors = [
        f"{error:.1f}% in mean {name}"
        for key, name in LATENCIES.items()
        if (error := profile.error_pct.get(f"mean_{key}_ms")) is not None
    ]
    return (
        f"The profile describes this server. On loads that it was not fitted to, it was off by {listed(errors)}. "
        f"Predictions allow at least ±{STANDARD_ERRORS * profile.speed_error:.0%} in the server's speed."
    )


def _costs(profile: Profile) -> str:
    costs, pace = profile.model.costs, _pace(profile)
    context, batch = pace.prompt + pace.output / 2, pace.full_batch
    alone_ms, full_ms = (1000 * costs.decode_step_s(each, context) for each in (1, batch))
    prompt_ms = 1000 * costs.prompt_s(pace.prompt)
    further = f", and each further running request adds {number((full_ms - alone_ms) / max(batch - 1, 1))} ms"
    return (
        f"A decoding step takes {number(alone_ms)} ms for one request{further * (batch > 1)}. A prompt token costs "
        f"{number(prompt_ms / pace.prompt)} ms, so a prompt of {pace.prompt:,} tokens takes {number(prompt_ms)} ms."
    )


def _first_limit(profile: Profile) -> str:
    rules, pace = profile.model.rules, _pace(profile)
    lead = f"With prompts of {pace.prompt:,} tokens and answers of {pace.output:,}"
    batch, rate = pace.full_batch, f"{number(pace.full_rate)} requests a second"
    if rules.requests == batch:
        limit = f"the limit of {counted(batch, 'running request')} comes first"
    elif rules.kv:
        limit = f"the KV cache is the first limit: it holds about {counted(batch, 'request')}"
    else:
        return f"{lead}, no limit was met up to {counted(batch, 'running request')}, which complete about {rate}."
    return f"{lead}, {limit}. A full replica then completes about {rate}, whatever the latency."


def _next_step(path: Path) -> str:
    words = ["engine=predicted", f"engine.profile={path}"]
    return f"To predict a workload, add its keys to: {command_line(words)}"


def _limits(profile: Profile) -> Iterator[Fact]:
    rules = profile.model.rules
    when_full = (
        "a request waits until all of it fits" if rules.reserves_kv else "the newest request is preempted"
    )
    for name, label, unit in (
        ("requests", "Request limit", "at once"),
        ("budget", "Step budget", "tokens in one step"),
        ("kv", "KV cache", f"tokens, and when it is full {when_full}"),
    ):
        origin = "given" if name in profile.given_limits else "found"
        limit = getattr(rules, name)
        yield label, f"{limit:,} {unit} ({origin})" if limit else "none was reached"


def _behaviour(profile: Profile) -> Iterator[Fact]:
    rules, gain = profile.model.rules, fmean(profile.tokens_per_step)
    yield (
        "Prompts",
        "decoding stands still for them" if rules.prefills_first else "they share steps with decoding",
    )
    yield "Prefix cache", {True: "yes", False: "none", None: "no load showed one"}[profile.prefix_cache]
    if gain > 1:
        doubt = ", on random tokens, which say nothing about real text" * profile.speculated_on_synthetic
        yield "Speculation", f"{number(gain)} tokens a step{doubt}"
    yield "Fixed delay", f"{number(1000 * profile.model.costs.delay_s)} ms for each request"


def _range(profile: Profile) -> Iterator[Fact]:
    seen = profile.range
    yield (
        "Range",
        f"prompts of up to {seen.prompt_tokens:,} tokens, and {seen.context_tokens:,} with the answer",
    )
    yield (
        "",
        f"up to {counted(seen.running, 'request')} at once, which held up to {seen.held_tokens:,} tokens",
    )


def _trials_grid(profile: Profile) -> Grid:
    def cell(trial: Trial, key: str) -> str:
        if not (measured := trial.measured.get(key)):
            return ABSENT
        return f"{number(trial.predicted[key])} / {number(measured)} ({trial.predicted[key] / measured - 1:+.0%})"

    rows = [
        [each.name, number(each.requests), *(cell(each, f"mean_{key}_ms") for key in LATENCIES)]
        for each in profile.trials
    ]
    note = (
        "Each cell has the predicted and the measured mean. The model had not been fitted to these latencies."
    )
    return Grid("Predicted against measured (ms)", ["load", "requests", *LATENCIES.values()], rows, note)


def _cost_charts(profile: Profile) -> list[Chart]:
    found: list[Chart] = []
    costs, pace = profile.model.costs, _pace(profile)
    with charts.chart(found, "A decoding step", "Running requests", "ms", "medium") as axes:
        batches = np.unique(np.linspace(1, max(profile.range.running, 2), CURVE_POINTS).round().astype(int))
        axes.plot(
            batches, [1000 * costs.decode_step_s(each, pace.prompt + pace.output / 2) for each in batches]
        )
        charts.start_at_zero(axes, "xy")
    with charts.chart(found, "Computing a prompt", "Prompt tokens", "ms", "medium") as axes:
        lengths = np.linspace(1, profile.range.prompt_tokens, CURVE_POINTS)
        axes.plot(lengths, [1000 * costs.prompt_s(each) for each in lengths])
        charts.start_at_zero(axes, "xy")
    return found


def _trial_charts(profile: Profile) -> list[Chart]:
    found: list[Chart] = []
    with charts.chart(
        found, "Mean latencies of each load", "Measured (ms)", "Predicted (ms)", "medium", 3.2
    ) as axes:
        values: list[float] = []
        for (name, label), marker in zip(LATENCIES.items(), charts.MARKERS, strict=False):
            key = f"mean_{name}_ms"
            points = [
                (each.measured[key], each.predicted[key]) for each in profile.trials if each.measured.get(key)
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker, label=label)
                values += [value for point in points for value in point]
        ends = [min(values, default=0), max(values, default=1)]
        axes.plot(ends, ends, ":", color=charts.GREY, label="no error")
        charts.scale_to_fit(axes, "x", values)
        charts.scale_to_fit(axes, "y", values)
    return found
