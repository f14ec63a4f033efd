"""Finds the costs and the scheduler's rules that explain what a client saw.

A simulation tells how often each request paid each cost. With that schedule held still, latencies are linear in the
costs, so one regression improves them all, and a few rounds of simulation and regression settle. The rules are
found by trying one change at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from llmbench.predict.loads import Integers, Load, Peaks, Replay, peaks_of, replay
from llmbench.predict.model import (
    PROMPT,
    PROMPT_BANDS,
    RUNNING,
    RUNNING_BANDS,
    Costs,
    Floats,
    Model,
    Rules,
    banded,
    work_of,
)

NOISE = 0.04  # errors up to this share count by their square, and larger ones by their size
BLOCK_REQUESTS = 24  # the errors of this many neighbours go together, so they count as little more than one
BEND = 0.15  # the share of a step by which a cost curve is expected to bend from one band to the next
MINOR = 0.1  # the share of a step that the costs which most servers lack are expected to take
RULE_SHARE, RULE_LOSS = (
    0.05,
    4,
)  # a rule is adopted if it lowers the loss by this share, and by this much more
BUDGETS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)
ALTERNATIVES = 16
LEAST_STEP_S = 1e-5


@dataclass(frozen=True)
class Fit:
    """A model, with a row for each latency that it should explain. Errors are shares of the time that they span."""

    model: Model
    errors: Floats
    work: Floats
    """By how much each error falls as each cost rises."""
    weights: Floats
    blocks: Integers
    prior: Floats
    """Rows whose product with the cost vector is expected to be 0, give or take 1."""

    @property
    def loss(self) -> float:
        misfit = 2 * self.weights @ (np.sqrt(1 + (self.errors / NOISE) ** 2) - 1)
        return float(misfit + np.sum((self.prior @ self.model.costs.vector) ** 2))

    @property
    def robust_weights(self) -> Floats:
        return self.weights / NOISE**2 / np.sqrt(1 + (self.errors / NOISE) ** 2)

    @property
    def block_errors(self) -> Floats:
        """By how much each block of neighbouring requests was slower than the model."""
        weights = self.robust_weights
        totals = np.bincount(self.blocks, weights)
        return np.bincount(self.blocks, weights * self.errors)[totals > 0] / totals[totals > 0]

    def regressed(self, random: np.random.Generator | None = None) -> Floats:
        """The best cost vector for this schedule. With `random`, one that the evidence allows about as well."""
        vector, weights = self.model.costs.vector, self.robust_weights
        targets, expected = self.errors + self.work @ vector, np.zeros(len(self.prior))
        if random is not None:
            weights = weights * random.exponential(size=self.blocks.max() + 1)[self.blocks]
            noise = random.normal(0, max(self.block_errors.std(), 0.01), self.blocks.max() + 1)
            targets, expected = targets + noise[self.blocks], random.normal(size=len(self.prior))
        weighted = self.work.T * weights
        gram = weighted @ self.work + self.prior.T @ self.prior
        vector = _nonnegative_solution(gram, weighted @ targets + self.prior.T @ expected)
        vector[1] = max(vector[1], LEAST_STEP_S)
        return vector


def fit_model(loads: Sequence[Load], given: Mapping[str, int], start: Model | None = None) -> Fit:
    """`given` holds the limits that are known. The search for the others begins at the rules of `start`."""
    peaks = peaks_of(loads)
    best = fit_costs(loads, start or first_guess(loads, Rules(**given)))  # type: ignore[arg-type]
    tried = {best.model.rules}
    while True:
        before = best
        for kind in (_capacities, _orders, _budgets, _kv_refinements):
            base = best
            for change in kind(base.model.rules, peaks, loads):
                rules = replace(base.model.rules, **change | dict(given))
                if rules not in tried:
                    tried.add(rules)
                    other = fit_costs(loads, Model(base.model.costs, rules), 2, base.prior, base.loss)
                    best = min(best, other, key=_loss_with_rules)
            if best is not base:
                best = fit_costs(loads, best.model, 3)
        if best is before:
            return fit_costs(loads, best.model)


def _loss_with_rules(fit: Fit) -> float:
    """Each rule must earn its place, so that noise does not pass for a limit."""
    rules = fit.model.rules
    count = sum(map(bool, astuple(rules)))
    count += bool(rules.kv)  # twice, since it is chosen among many values, so it fits noise more easily
    return fit.loss * (1 + RULE_SHARE) ** count + RULE_LOSS * count


Changes = Iterator[dict[str, Any]]


def _capacities(rules: Rules, peaks: Peaks, loads: Sequence[Load]) -> Changes:
    if not peaks.running:  # without first tokens, nothing shows how many requests ran
        return
    # Requests whose prompts are being computed hold a place too, and limits tend to be round numbers.
    rounder = {-(-peaks.running // step) * step for step in (1, 2, 8)} | {8 * round(peaks.running / 8) or 1}
    for requests in sorted(rounder | {max(peaks.running - 1, 1)}):
        yield {"requests": requests}
        yield {"requests": requests, "kv": None, "reserves_kv": False}
    for limit in (None, rules.requests or peaks.running):
        for share in (1, 0.9, 0.8):  # a request that was preempted seems to hold its tokens all along
            yield {"requests": limit, "kv": round(share * peaks.held_tokens), "reserves_kv": False}
        yield {"requests": limit, "kv": peaks.reserved_tokens, "reserves_kv": True}
    yield {"requests": None}
    yield {"kv": None, "reserves_kv": False}


def _orders(rules: Rules, peaks: Peaks, loads: Sequence[Load]) -> Changes:
    yield {"prefills_first": not rules.prefills_first}
    yield {"plans_ahead": not rules.plans_ahead}


def _budgets(rules: Rules, peaks: Peaks, loads: Sequence[Load]) -> Changes:
    useful = [each for each in BUDGETS if peaks.running < each < peaks.reserved_tokens]
    if rules.budget:
        useful = [each for each in useful if rules.budget / 2 <= each <= 2 * rules.budget]
    yield from ({"budget": each} for each in (*useful, None))


def _kv_refinements(rules: Rules, peaks: Peaks, loads: Sequence[Load]) -> Changes:
    if rules.kv:
        yield from ({"kv": round(rules.kv * share)} for share in (0.95, 0.985, 1.015, 1.05))


def first_guess(loads: Sequence[Load], rules: Rules) -> Model:
    """A server on the fast side, so that the first simulation holds no queue that the real one lacked."""

    def low(shares: Sequence[Floats], otherwise: float) -> float:
        values = np.concatenate(shares)
        return float(np.quantile(values[values > 0], 0.05)) if (values > 0).any() else otherwise

    whole_s = low([each.e2el_s / each.output * each.gain for each in loads], 0.01)
    step_s = low([(each.e2el_s - each.ttft_s) / each.output * each.gain for each in loads], whole_s)
    token_s = low([each.ttft_s / (each.prompt - each.cached) for each in loads], step_s / 200)
    vector = np.zeros(PROMPT.stop)
    vector[1], vector[RUNNING], vector[PROMPT] = 0.8 * step_s, step_s / 1000, token_s / 2
    return Model(Costs.of(vector), rules)


def fit_costs(
    loads: Sequence[Load], model: Model, rounds: int = 8, prior: Floats | None = None, rival: float = np.inf
) -> Fit:
    """Improves the costs, and keeps the rules. It gives up early if it can't come near the loss of a `rival`."""
    best = assess(loads, model, _prior(model.costs, loads) if prior is None else prior)
    stride = 1.0
    for _ in range(rounds):
        vector = best.model.costs.vector
        costs = Costs.of(vector + stride * (best.regressed() - vector))
        other = assess(loads, Model(costs, model.rules), best.prior)
        has_settled = abs(other.loss - best.loss) < 0.005 * best.loss
        best, stride = (other, min(1.5 * stride, 1)) if other.loss < best.loss else (best, stride / 3)
        if has_settled or best.loss > 1.5 * rival:
            break
    return best


def assess(loads: Sequence[Load], model: Model, prior: Floats | None = None) -> Fit:
    parts = [_rows(load, replay(model, load)) for load in loads]
    errors, work, weights, blocks = (np.concatenate(each) for each in zip(*parts, strict=True))
    firsts = np.cumsum([0, *(-(-len(load) // BLOCK_REQUESTS) for load in loads)])[:-1]
    blocks = blocks + np.repeat(firsts, [len(part[0]) for part in parts])
    return Fit(model, errors, work, weights, blocks, np.zeros((0, PROMPT.stop)) if prior is None else prior)


def _rows(load: Load, seen: Replay) -> tuple[Floats, Floats, Floats, Integers]:
    """A row for each known TTFT, and one for the time from then, or else from the start, to each known end."""
    since_s = np.where(load.follows < 0, seen.backlog_s, seen.arrived_s)
    paid = np.empty((3, len(load), PROMPT.stop))
    for replica, log in enumerate(seen.logs):
        if (own := load.replica == replica).any():
            paid[:, own] = _work_until(log, np.array([since_s[own], seen.first_s[own], seen.last_s[own]]))
    to_first, to_last = paid[1] - paid[0], paid[2] - paid[1]
    to_first[:, 0] = 1  # the delay
    has_ttft = np.isfinite(load.ttft_s)
    last_s = load.e2el_s - np.where(has_ttft, load.ttft_s, 0)
    our_last_s = seen.e2el_s - np.where(has_ttft, seen.ttft_s, 0)
    # Each span reaches halfway to the model's own time, or the requests that were quick by chance would weigh most.
    first_span_s = load.behind_s + (seen.ttft_s - load.ttft_s).clip(-load.ttft_s / 2, load.ttft_s) / 2
    last_span_s = last_s + (our_last_s - last_s).clip(-last_s / 2, last_s) / 2
    # Where in a step a request arrives is chance, so at a busy server its TTFT is vague by a part of a step.
    vague_s = load.usual_step_s * np.where(load.finds_company, 0.4 / NOISE, 1)
    spans_s = np.r_[np.hypot(first_span_s, vague_s), last_span_s + load.usual_step_s] + 1e-3
    errors = np.r_[load.ttft_s - seen.ttft_s, last_s - our_last_s] / spans_s
    work = np.r_[to_first, to_last + to_first * ~has_ttft[:, None]] / spans_s[:, None]
    blocks, known = np.tile(np.arange(len(load)) // BLOCK_REQUESTS, 2), np.isfinite(errors)
    sizes = np.bincount(blocks[known], minlength=blocks[-1] + 1)
    return errors[known], work[known], 1 / np.sqrt(sizes[blocks[known]]), blocks[known]


def _work_until(log: Floats, times_s: Floats) -> Floats:
    """How often the server had paid each cost at each of these times."""
    work = work_of(log)
    stretch = np.minimum(np.searchsorted(log[:, 1], times_s), len(log) - 1)
    left = ((log[stretch, 1] - times_s) / (log[stretch, 1] - log[stretch, 0])).clip(0, 1)
    return np.asarray(np.cumsum(work, axis=0)[stretch] - left[..., None] * work[stretch])


def _prior(costs: Costs, loads: Sequence[Load]) -> Floats:
    """What is assumed where the loads are silent: that curves go on straight, and that no cost is huge."""
    prompt = float(np.mean(np.concatenate([each.prompt for each in loads])))
    running = max(peaks_of(loads).running, 1)
    least_s = max(min(each.usual_step_s for each in loads) / 3, LEAST_STEP_S)
    prompt_s = banded(PROMPT_BANDS, costs.prompt_token_s)

    def step_s(requests: int, prompt_tokens: float = 0) -> float:
        return max(costs.decode_step_s(requests, prompt), least_s) + prompt_s(prompt_tokens)

    full_s, prefill_s = step_s(running), step_s(1, prompt)
    sizes = [prefill_s, 2 * full_s, full_s / running / prompt, MINOR * prefill_s, MINOR * prefill_s]
    sizes += [MINOR * prefill_s / running, prefill_s / prompt**2]
    sizes += [3 * full_s / min(band, running) for band in RUNNING_BANDS]
    sizes += [5 * prefill_s / prompt] * len(PROMPT_BANDS)
    unit = np.eye(PROMPT.stop)
    running_bends = [[band / (BEND * step_s(band))] for band in RUNNING_BANDS[1:]]
    prompt_bends = [[band / (BEND * step_s(1, band))] for band in PROMPT_BANDS[1:]]
    bends = np.diff(unit[RUNNING], axis=0) * running_bends, np.diff(unit[PROMPT], axis=0) * prompt_bends
    return np.vstack([unit / np.array(sizes)[:, None], *bends])


def alternatives(fit: Fit) -> list[Costs]:
    """Other costs that explain the loads about as well. Where they disagree, a prediction is uncertain."""
    random = np.random.default_rng(0)
    return [Costs.of(fit.regressed(random)) for _ in range(ALTERNATIVES)]


def _nonnegative_solution(gram: Floats, moments: Floats) -> Floats:
    """Least squares with no negative coefficient, from the normal equations, by Lawson and Hanson's active set."""
    scale = 1 / np.sqrt(np.diag(gram))
    gram, moments = gram * scale * scale[:, None], moments * scale
    solution, free = np.full(len(moments), 1e-9), np.ones(len(moments), bool)
    for _ in range(10 * len(moments)):
        aim = np.zeros(len(moments))
        aim[free] = np.linalg.solve(gram[np.ix_(free, free)], moments[free])
        if len(blocked := np.flatnonzero(aim < 0)):
            shares = solution[blocked] / (solution[blocked] - aim[blocked])
            solution += shares.min() * (aim - solution)
            free[blocked[shares.argmin()]] = False
            continue
        solution, pull = aim, np.where(free, 0, moments - gram @ aim)
        if pull.max() < 1e-9:
            break
        free[pull.argmax()] = True
    return np.asarray(np.maximum(solution, 0) * scale)
