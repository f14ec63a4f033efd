"""Makes a profile from loads: fits some, tests on the others, and refuses a server that the model gets wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from llmbench.core.errors import UserError
from llmbench.predict.fit import Fit, alternatives, assess, fit_costs, fit_model
from llmbench.predict.loads import LEAST_GAIN, Load, peaks_of, replay
from llmbench.predict.model import Floats, Model
from llmbench.predict.profile import Profile, Range, Trial

MIN_TIMED_REQUESTS = 30
STRETCHES, HELD_OUT_STRETCHES = 6, (1, 4)
LEAST_SPEED_ERROR = 0.015  # the model leaves out each step's jitter, which no trial of a few seconds shows
MOST_SPEED_ERROR = 0.1  # beyond it, slow spells decide the capacity, and the model has none
MOST_SCATTER = 0.2
MOST_OVERTAKEN = 0.1
GAIN_QUANTILES = 16
REPLICAS_HINT = (
    "If several replicas served these requests, profile one of them, or give --replicas N with --from"
)


def profile_of_recordings(loads: Sequence[Load], given: Mapping[str, int]) -> Profile:
    """Holds out the latencies of two stretches of each load. Their requests still count as load in the fit."""
    fitted, held_out = [], []
    for load in loads:
        is_whole = np.isfinite(load.e2el_s)
        stretch = STRETCHES * (np.cumsum(is_whole) - is_whole) // max(is_whole.sum(), 1)
        is_held = np.isin(stretch, HELD_OUT_STRETCHES)
        fitted.append(load.timed_only(~is_held))
        held_out.append(load.timed_only(is_held))
    return _profile("recordings", fitted, held_out, loads, given)


def profile_of_probes(
    fitted: Sequence[Load], held_out: Sequence[Load], given: Mapping[str, int], start: Model
) -> Profile:
    return _profile("probes", fitted, held_out, [*fitted, *held_out], given, start)


def _profile(
    source: Literal["probes", "recordings"],
    fitted: Sequence[Load],
    held_out: Sequence[Load],
    loads: Sequence[Load],
    given: Mapping[str, int],
    start: Model | None = None,
) -> Profile:
    """The trials judge a model that never saw them. The profile's own model then learns from all the loads."""
    timed = sum(int(np.isfinite(each.e2el_s).sum()) for each in loads)
    fitted, held_out, loads = ([x for x in part if x.is_timed.any()] for part in (fitted, held_out, loads))
    if timed < MIN_TIMED_REQUESTS or not held_out:
        raise UserError(
            f"A profile needs the lengths and latencies of at least {MIN_TIMED_REQUESTS} completed requests, "
            f"and there are {timed}"
        )
    tested = fit_model(fitted, given, start).model
    tests = [_test(tested, load) for load in held_out]
    # The probes were designed to show the rules, but a recording may show a limit only in a held-out stretch.
    fit = fit_costs(loads, tested) if source == "probes" else fit_model(loads, given, tested)
    trials = [each.trial for each in tests]
    speed_error = max(_rms([math.log(each.slowdown) for each in trials]), _wander(fit))
    typical = held_out if source == "probes" else loads  # the trials are the workload's own requests
    gains = np.concatenate([each.gain for each in typical])
    quantiles = np.quantile(gains, (np.arange(GAIN_QUANTILES) + 0.5) / GAIN_QUANTILES).round(3)
    return Profile(
        source=source,
        requests=timed,
        model=fit.model,
        given_limits=sorted(given),
        prefix_cache=True if any(each.cached.sum() > 0.05 * each.prompt.sum() for each in loads) else None,
        tokens_per_step=quantiles.tolist() if gains.mean() >= LEAST_GAIN else [1.0],
        mean_prompt_tokens=round(np.concatenate([each.prompt for each in typical]).mean()),
        mean_output_tokens=round(np.concatenate([each.output for each in typical]).mean()),
        range=_range(fit.model, loads),
        trials=trials,
        error_pct=_mean_errors_pct(trials),
        speed_error=round(min(math.hypot(speed_error, LEAST_SPEED_ERROR), 10), 4),
        ttft_error=round(min(_rms([each.ttft_error for each in tests]), 10), 4),
        alternatives=alternatives(fit),
        refusal=_contradiction(loads, given) or _misfit(speed_error, tests),
    )


@dataclass(frozen=True)
class _Test:
    trial: Trial
    errors: Floats
    """What remains of each latency's error, once the model has the load's own speed."""
    ttft_error: float


def _test(model: Model, load: Load) -> _Test:
    seen = replay(model, load)
    known = np.where(np.isfinite(load.ttft_s), 1, np.nan), np.where(np.isfinite(load.e2el_s), 1, np.nan)
    slowdown, matched = _slowdown(model, load)
    measured = _figures(load, load.ttft_s, load.e2el_s)
    predicted = _figures(load, seen.ttft_s * known[0], seen.e2el_s * known[1])
    trial = Trial(load.name, int(load.is_timed.sum()), measured, predicted, round(slowdown, 4))
    of_ttft = matched.errors[: np.isfinite(load.ttft_s).sum()]
    return _Test(trial, matched.errors, float(np.median(of_ttft)) if len(of_ttft) else 0.0)


def _slowdown(model: Model, load: Load) -> tuple[float, Fit]:
    """Latencies magnify an error in speed near capacity, so it is the speed that tells how wrong the model is."""
    low, high = -1.0, 1.0
    for _ in range(9):
        middle = (low + high) / 2
        fit = assess([load], model.scaled(math.exp(middle), math.exp(middle)))
        low, high = (middle, high) if fit.robust_weights @ fit.errors > 0 else (low, middle)
    return math.exp((low + high) / 2), fit


def _figures(load: Load, ttft_s: Floats, e2el_s: Floats) -> dict[str, float]:
    tpot_s = (e2el_s - ttft_s) / np.where(load.output > 1, load.output - 1, np.nan)
    figures = {}
    for name, values in (("ttft", ttft_s), ("tpot", tpot_s), ("e2el", e2el_s)):
        if len(values_ms := 1000 * values[np.isfinite(values)]):
            figures[f"mean_{name}_ms"] = round(float(values_ms.mean()), 3)
            figures[f"median_{name}_ms"] = round(float(np.median(values_ms)), 3)
    return figures


def _mean_errors_pct(trials: Sequence[Trial]) -> dict[str, float]:
    errors: dict[str, list[float]] = {}
    for trial in trials:
        for key, measured in trial.measured.items():
            if measured > 0:
                errors.setdefault(key, []).append(abs(trial.predicted[key] / measured - 1))
    return {key: round(100 * fmean(each), 2) for key, each in errors.items()}


def _rms(values: Sequence[float] | Floats) -> float:
    return math.sqrt(fmean(each * each for each in values))


def _wander(fit: Fit) -> float:
    """A few trials may all be lucky. The scatter between the fitted blocks shows the least that must be expected."""
    return _rms(np.quantile(fit.block_errors, np.linspace(0.05, 0.95, 19)))


def _range(model: Model, loads: Sequence[Load]) -> Range:
    """Counts a request without a latency only while one with a latency was there to feel it."""
    most = np.ones(4)
    for load in loads:
        seen = replay(model, load)
        for replica, log in enumerate(seen.logs):
            own = load.replica == replica
            if not (timed := own & load.is_timed).any():
                continue
            until_s = np.where(np.isfinite(load.e2el_s), seen.last_s, seen.first_s)[timed].max()
            felt, log = own & (seen.first_s <= until_s), log[log[:, 1] <= until_s]
            lengths = load.prompt[felt].max(), (load.prompt + load.output)[felt].max()
            most = np.maximum(most, [*lengths, (log[:, 3] + log[:, 6]).max(), (log[:, 4] / log[:, 2]).max()])
    if (
        model.rules.requests is None and model.rules.kv is None
    ):  # only first tokens show that no limit was met
        most[2] = min(most[2], max(peaks_of(loads).running, 1))
    return Range(*(round(each) for each in most))


def _contradiction(loads: Sequence[Load], given: Mapping[str, int]) -> str | None:
    """What the loads show that no single server with these limits does."""
    peaks = peaks_of(loads)
    for limit, seen, unit in (("requests", peaks.running, "requests"), ("kv", peaks.held_tokens, "tokens")):
        is_shared = limit == "kv" and any(each.cached.any() for each in loads)
        if limit in given and seen > 1.25 * given[limit] + 1 and not is_shared:
            return f"{seen:,} {unit} ran at once, though the limit is {given[limit]:,}. {REPLICAS_HINT}"
    queued, overtaken = map(sum, zip(*map(_overtaking, loads), strict=True))
    if overtaken >= 4 and overtaken > MOST_OVERTAKEN * queued:
        return (
            f"{overtaken:,} of {queued:,} requests that queued were overtaken by later ones, so they did not wait "
            f"in one queue in order of arrival. {REPLICAS_HINT}"
        )
    return None


def _overtaking(load: Load) -> tuple[int, int]:
    """How many requests queued, and how many of them got their first token clearly after a later one."""
    if load.replica.any():  # the turns in which they are dealt to replicas may be a guess
        return 0, 0
    clear_s = 0.05 + 5 * load.usual_step_s
    known = load.rows(np.isfinite(load.ttft_s))
    soonest_s = np.r_[np.minimum.accumulate(known.first_s[::-1])[::-1], np.inf]
    later = np.searchsorted(known.sent_s, known.sent_s + 0.05)
    # A shorter prompt may well be done first, so only prompts of a usual length count.
    queued = (known.ttft_s > 4 * clear_s) & (known.prompt <= np.median(load.prompt))
    return int(queued.sum()), int((queued & (known.first_s - soonest_s[later] > clear_s)).sum())


def _misfit(speed_error: float, tests: Sequence[_Test]) -> str | None:
    scatter = float(np.quantile(np.abs(np.concatenate([each.errors for each in tests])), 0.7))
    if speed_error > MOST_SPEED_ERROR:
        return (
            f"On loads that it was not fitted to, the model's speed was off by {speed_error:.0%}, and at most "
            f"{MOST_SPEED_ERROR:.0%} is allowed. The server's speed wanders, others use it too, or it follows rules "
            f"that the model lacks. {REPLICAS_HINT}"
        )
    if scatter > MOST_SCATTER:
        return (
            f"On loads that it was not fitted to, three latencies in ten were off by over {scatter:.0%}, and at most "
            f"{MOST_SCATTER:.0%} is allowed. Like requests fare too differently on this server. {REPLICAS_HINT}"
        )
    return None
