"""Chooses the loads that profile a server.

The probes vary the prompt's length, the context and the batch independently, since a fit can't tell costs apart that
always came together. A model is fitted as they go, and it sizes each probe to its share of the time. Three loads of
the workload's own requests are kept from the fit, to test it.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from msgspec import structs

from llmbench.core.errors import UserError
from llmbench.core.records import Record
from llmbench.predict.fit import first_guess, fit_costs, fit_model
from llmbench.predict.loads import Integers, Load, load_of, peaks_of, replay
from llmbench.predict.model import Floats, Model, Rules
from llmbench.predict.profile import Profile
from llmbench.predict.selftest import profile_of_probes

DEFAULT_BUDGET_S = 180.0
HEADROOM = 2  # the probes reach this many times the workload's lengths
SHORT_PROMPT, SHORT_OUTPUT = 24, 12
TEMPLATE_ROOM = 64  # a server may add this many tokens to a prompt
BATCHES = (3, 8, 24, 72, 200, 560, 1100)
SPACING_S = 0.002  # between the requests of a burst, so that the server takes them up in their order
MOST_REQUESTS = 1200
MIXES_PER_TRIAL = 4
TRIAL_SHARE, MIX_SHARE, BATCH_SHARE, FILL_SHARES = 0.1, 0.035, 0.08, (0.03, 0.12, 0.25)  # of the budget
OPEN_LOOP_LOAD = 0.7
MOST_FAILED, TRIES = 0.05, 3  # a stray failure, as of llama.cpp on random tokens, must not end a profile


@dataclass(frozen=True)
class Probe:
    name: str
    prompts: Integers
    outputs: Integers
    at_s: Floats | None = None
    """None in a closed loop."""
    users: int | None = None
    role: Literal["fit", "trial", "cache"] = "fit"
    """The requests of a `cache` probe all have the same prompt."""
    rows: Integers | None = None
    """Which of the workload's requests these are."""

    def as_load(self, gain: float) -> Load:
        """The probe before it is sent, so that the model can tell how long it will take."""
        none, zeros = np.full(len(self.prompts), np.nan), np.zeros(len(self.prompts), np.int64)
        sent_s = np.zeros(len(zeros)) if self.at_s is None else self.at_s
        follows = np.maximum(np.arange(len(zeros)) - (self.users or len(zeros)), -1)
        lengths, gains = (self.prompts, self.outputs), np.full(len(zeros), gain)
        return Load(
            self.name, sent_s, *lengths, none, none, zeros, gains, zeros, follows, np.zeros(len(zeros))
        )


Probes = Generator[Probe, None, None]


@dataclass
class Profiler:
    """A study: `choose` gives the next probe, and `learn` takes its records."""

    prompts: Integers
    outputs: Integers
    """The lengths of the workload's requests."""
    given: Mapping[str, int] = field(default_factory=dict)
    max_request_tokens: int | None = None
    budget_s: float = DEFAULT_BUDGET_S
    speculates: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self._room = max((self.max_request_tokens or 10**9) - TEMPLATE_ROOM, 2 * SHORT_PROMPT)
        self._longest = min(HEADROOM * int((self.prompts + self.outputs).max()), self._room - SHORT_OUTPUT)
        self._fitted: list[Load] = []
        self._trials: list[Load] = []
        self._added_tokens: list[int] = []
        self._failed: list[Probe] = []  # the tries of the probe that is to be sent again
        self._has_cache: bool | None = None
        self._model: Model
        self.spent_s = 0.0
        self._probes = self._design()

    def choose(self) -> Probe | None:
        return self._failed[-1] if self._failed else next(self._probes, None)

    def learn(self, probe: Probe, records: Sequence[Record]) -> None:
        failed = [each for each in records if each.status != "ok"]
        self.spent_s += max((each.ended_s or 0 for each in records), default=0)
        self._failed = (
            [*self._failed, probe] if len(failed) > MOST_FAILED * len(records) or not records else []
        )
        if self._failed:
            if len(self._failed) < TRIES:
                return
            cause = (failed[0].error or failed[0].status) if failed else "none was sent"
            raise UserError(
                f"{len(failed)} of the {len(records)} requests of the probe `{probe.name}` failed: {cause}\n"
                f"Its longest request had {(probe.prompts + probe.outputs).max():,} tokens. If the server's context "
                "is shorter and it does not say so, set engine.max_model_len with engine=openai"
            )
        load = load_of(probe.name, records, speculates=self.speculates)
        if not np.isfinite(load.ttft_s).any():
            raise UserError(
                "A profile needs streamed replies with their token counts and no hidden reasoning, and this server "
                "sent none"
            )
        if probe.role == "cache":
            is_quicker = load.ttft_s[1:].max(initial=0) < 0.6 * load.ttft_s[0]
            self._has_cache = bool(load.cached[-1] > load.prompt[-1] / 2 or is_quicker)
        elif probe.role == "trial":
            self._trials.append(load)
        else:
            self._added_tokens.append(int(np.median(load.prompt) - np.median(probe.prompts)))
            self._fitted.append(load)
            rules = Rules(**self.given)  # type: ignore[arg-type]
            start = self._model if len(self._fitted) > 1 else first_guess(self._fitted, rules)
            self._model = fit_costs(self._fitted, start, 2 if len(self._fitted) > 1 else 6).model

    def profile(self) -> Profile:
        profile = profile_of_probes(self._fitted, self._trials, self.given, self._model)
        added = max(round(float(np.median(self._added_tokens))), 0)
        return structs.replace(
            profile,
            prefix_cache=self._has_cache,
            template_tokens=added,
            mean_output_tokens=round(self.outputs.mean()),  # the trials cut the longest answers
        )

    def _design(self) -> Probes:
        yield self._one_at_a_time()
        length = np.full(3, min(max(int(self.prompts.mean()), 256), self._longest))
        yield Probe("one prompt three times", length, np.full(3, 2), users=1, role="cache")
        yield from self._growing_batches()
        yield from self._long_contexts()
        trials = (self._closed_loop, self._open_loop, self._overload)
        for done, trial in enumerate(trials):  # spread over the time, as the server's speed may wander
            left_s = self.budget_s * (1 - TRIAL_SHARE * (len(trials) - done)) - self.spent_s
            until_s = self.spent_s + left_s / (len(trials) - done)
            share_s = max(left_s / (len(trials) - done) / MIXES_PER_TRIAL, MIX_SHARE * self.budget_s / 2)
            for number in range(MIXES_PER_TRIAL):
                if not number or self.spent_s < until_s:  # slow requests may have used the time up
                    yield self._mix(done * MIXES_PER_TRIAL + number, share_s)
            yield trial(TRIAL_SHARE * self.budget_s)

    def _find_rules(self) -> None:
        self._model = fit_model(self._fitted, self.given, self._model).model

    @property
    def _batch(self) -> int:
        """The most requests that have been seen to run at once."""
        return max(peaks_of(self._fitted).running, 1)

    def _one_at_a_time(self) -> Probe:
        prompts = np.geomspace(SHORT_PROMPT, max(self._longest, SHORT_PROMPT), 6).astype(np.int64)
        prompts = np.r_[SHORT_PROMPT, prompts, prompts[-3::-1]]
        return Probe("one at a time", prompts, np.full(len(prompts), SHORT_OUTPUT), users=1)

    def _growing_batches(self) -> Probes:
        """Bursts of short requests, until some have to wait. Their answers end in turn, so the batch shrinks again."""
        most = self.given.get("requests", BATCHES[-1])
        for size in BATCHES:
            size = min(size, math.ceil(1.25 * most) + 1)
            probe = self._burst(f"{size} short requests", np.full(size, SHORT_PROMPT), SHORT_OUTPUT)
            if size > BATCHES[1] and self._seconds(probe) > 2 * BATCH_SHARE * self.budget_s:
                return
            yield probe
            if self._batch < size or size > most:
                self._find_rules()
                if size > most or self._model.rules.requests or self._model.rules.kv:
                    return

    def _long_contexts(self) -> Probes:
        """Fills the KV cache, or at least holds more in it than the workload will."""
        context = min(HEADROOM * int((self.prompts + self.outputs).mean()), self._longest)
        output = max(int(self.outputs.mean()), SHORT_OUTPUT)
        prompt = max(context - output, SHORT_PROMPT)

        def burst(size: int) -> Probe:
            prompts = (prompt * np.random.default_rng(size).uniform(0.7, 1.3, size)).astype(np.int64)
            return self._burst(f"{size} long requests", prompts, output)

        sent = 0
        for share in FILL_SHARES:
            is_full = peaks_of(self._fitted).held_tokens > 0.7 * self._batch * context
            if share == FILL_SHARES[-1] and (is_full or self._model.rules.kv):
                return
            most = math.ceil(1.1 * self._batch) + 1
            if kv := self._model.rules.kv:
                most = min(most, math.ceil(2 * kv / context) + 1)
            probe = self._largest(burst, share * self.budget_s, 2, most)
            if len(probe.prompts) > 1.2 * sent:
                yield probe
                sent = len(probe.prompts)
                self._find_rules()

    def _burst(self, name: str, prompts: Integers, output: int) -> Probe:
        """The answers are long enough that the first is still running when the last begins."""
        at_s = np.arange(len(prompts)) * SPACING_S
        steps = at_s[-1] / self._model.costs.decode_step_s(1, 0) + prompts.sum() / (
            self._model.rules.budget or 1024
        )
        outputs = (
            steps + output * self._random.permutation(np.linspace(0.6, 1.6, len(prompts)))
        ) * self._gain
        return self._probe(name, prompts, outputs, at_s=at_s)

    def _mix(self, number: int, seconds: float) -> Probe:
        """Prompts and answers longer or shorter than the workload's, in an open loop at a random load."""
        prompt_scale, output_scale = ((0.25, 1), (HEADROOM, 0.25), (1, 1), (0.5, 0.5))[number % 4]
        rows = self._rows()
        prompts = self.prompts[rows] * prompt_scale * np.exp(self._random.uniform(-0.7, 0.4, len(rows)))
        outputs = self._capped(
            self.outputs[rows] * output_scale * self._random.uniform(0.5, 1.5, len(rows)), seconds
        )
        load = (0.35, 1.5, 0.8)[number % 3]
        probe = self._probe(f"mix {number + 1}", prompts, outputs)
        return self._paced(probe, load, seconds, max(MOST_REQUESTS // 4, 2 * self._batch))

    def _own_requests(self, name: str, seconds: float) -> Probe:
        rows = self._rows()
        outputs = self._capped(self.outputs[rows], seconds)
        return self._probe(name, self.prompts[rows], outputs, rows=rows, role="trial")

    def _closed_loop(self, seconds: float) -> Probe:
        fitting = (self._model.rules.kv or math.inf) / (self.prompts + self.outputs).mean()
        users = max(int(min(self._batch, fitting) / 2), 2)
        probe = replace(self._own_requests(f"{users} users", seconds), users=users)
        return self._largest(lambda size: _first(probe, size), seconds, users + 2, MOST_REQUESTS)

    def _open_loop(self, seconds: float) -> Probe:
        probe = self._own_requests(f"{OPEN_LOOP_LOAD:.0%} of capacity", seconds)
        return self._paced(probe, OPEN_LOOP_LOAD, seconds, MOST_REQUESTS)

    def _overload(self, seconds: float) -> Probe:
        return self._paced(self._own_requests("overload", seconds), 2, seconds, MOST_REQUESTS)

    def _paced(self, probe: Probe, load: float, seconds: float, most: int) -> Probe:
        """Gives the probe Poisson arrivals at a share of what the server completes when it is full."""
        full = replace(_first(probe, 4 * self._batch + 20), users=self._batch)
        ends_s = np.sort(replay(self._model, full.as_load(self._gain)).last_s)[: -self._batch]
        gaps_s = self._random.exponential(ends_s[-1] / len(ends_s) / load, len(probe.prompts))
        probe = replace(
            probe, at_s=np.cumsum(np.maximum(gaps_s, SPACING_S / 4)) - gaps_s[0].clip(SPACING_S / 4)
        )
        return self._largest(lambda size: _first(probe, size), seconds, 4, most)

    def _rows(self) -> Integers:
        return self._random.integers(len(self.prompts), size=max(MOST_REQUESTS, 4 * self._batch + 20))

    def _capped(self, outputs: Floats | Integers, seconds: float) -> Floats:
        """A few long answers must not keep the probe waiting."""
        most = self._gain * seconds / 3 / self._model.costs.decode_step_s(1, self.prompts.mean())
        return np.minimum(outputs, max(most, 4 * SHORT_OUTPUT))

    def _probe(self, name: str, prompts: Floats | Integers, outputs: Floats, **rest: object) -> Probe:
        answers = outputs.clip(2, self._room // 2).astype(np.int64)
        fitting = np.minimum(prompts, np.minimum(self._room - answers, self._longest))
        return Probe(name, fitting.clip(8).astype(np.int64), answers, **rest)  # type: ignore[arg-type]

    @property
    def _gain(self) -> float:
        return float(self._fitted[-1].gain.mean())

    def _seconds(self, probe: Probe) -> float:
        return float(replay(self._model, probe.as_load(self._gain)).last_s.max())

    def _largest(self, make: Callable[[int], Probe], seconds: float, least: int, most: int) -> Probe:
        """The largest probe that should take no longer than this, to within a tenth."""
        if self._seconds(probe := make(max(least, most))) <= seconds:
            return probe
        while most > 1.1 * least + 1:
            middle = max(round(math.sqrt(least * most)), least + 1)
            least, most = (middle, most) if self._seconds(make(middle)) <= seconds else (least, middle)
        return make(least)


def _first(probe: Probe, size: int) -> Probe:
    at_s, rows = (None if each is None else each[:size] for each in (probe.at_s, probe.rows))
    return replace(probe, prompts=probe.prompts[:size], outputs=probe.outputs[:size], at_s=at_s, rows=rows)  # type: ignore[arg-type]
