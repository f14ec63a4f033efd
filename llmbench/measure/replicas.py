"""Finds the replica that is slower than the others, fails more, or gets more than its share of the requests.

Requests that queue on one server are slow together, so their number overstates the evidence. A replica is
therefore named only if its difference is large, is unlikely by chance, and holds in each part of the run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import erfc, log1p, sqrt

import numpy as np
from msgspec import Struct

from llmbench.measure.run import Run
from llmbench.measure.table import Floats, Mask

FALSE_ALARM_RATE = 0.005  # of all the tests of one run together
MIN_REQUESTS = 4
MAX_PARTS = 4
CROWDED_RATIO = 1.25
BUSIER_RATIO = 2.0


class UnevenReplica(Struct, frozen=True):
    replica: int | str
    """As the records have it, or the address of its metrics."""
    name: str
    finding: str
    """Completes a sentence that begins "Replica NAME"."""
    evidence: str


@dataclass(frozen=True)
class _Latency:
    label: str
    least_ratio: float
    """Queueing alone moves TTFT far more than it moves TPOT."""
    least_gap_ms: float
    work: tuple[str, ...] = ()
    """The columns of tokens that would explain a longer time."""


LATENCIES = {
    "decode_tpot": _Latency("TPOT", 1.25, 1),
    "ttft": _Latency("TTFT", 2.0, 10, ("prompt_tokens",)),
    "e2el": _Latency("end-to-end time", 1.5, 10, ("prompt_tokens", "output_tokens")),
}


@dataclass(frozen=True)
class _Contrast:
    """One replica's measured requests, against those of all the others."""

    run: Run
    own: Mask
    others: Mask
    replicas: int

    def is_unlikely(self, z: float) -> bool:
        tests = self.replicas * (len(LATENCIES) + 2)
        return 0.5 * erfc(z / sqrt(2)) < FALSE_ALARM_RATE / tests

    def is_higher(self, values: Floats, rows: Mask) -> bool:
        """Ranks guard against a few outliers, and the means' errors allow for requests that queued together."""
        order = np.argsort(self.run.table["scheduled_s"], kind="stable")
        own, others = (values[order][(side & rows)[order]] for side in (self.own, self.others))
        sides = [(each.var(), _independent_count(each)) for each in (own, others)]
        t = (own.mean() - others.mean()) / max(sqrt(sum(variance / count for variance, count in sides)), 1e-9)
        freedom = max(min(count for _, count in sides) - 1, 1)
        z = sqrt(freedom * log1p(t**2 / freedom))  # about the normal score of Student's t
        return t > 0 and self.is_unlikely(min(_rank_z(own, others), z))

    def parts(self, rows: Mask) -> Iterator[tuple[Mask, Mask]]:
        """The two sides' requests in consecutive parts of the run, which have equally many of the replica's."""
        at_s, own = self.run.table["scheduled_s"], self.own & rows
        count = min(max(int(own.sum()) // MIN_REQUESTS, 2), MAX_PARTS)
        part = np.searchsorted(np.nanquantile(at_s[own], np.arange(1, count) / count), at_s)
        for number in range(count):
            yield own & (part == number), self.others & rows & (part == number)


def find_uneven_replica(run: Run) -> UnevenReplica | None:
    """The replica that stands out most."""
    groups = {key: rows for key, _ in run.table.split("replica") if (rows := _rows_of(run, key)).any()}
    contrasts = dict(_contrasts(run, groups)) if len(groups) > 1 else {}
    for finding, test in FINDINGS.items():
        found = {key: result for key, each in contrasts.items() if (result := test(each))}
        if found:
            key = max(found, key=found.__getitem__)
            also = [_name_of(run, each) for each in found if each != key]
            evidence = found[key][1] + f" The same holds for {', '.join(also[:3])}." * bool(also)
            return UnevenReplica(key, _name_of(run, key), finding, evidence)
    return _busiest_worker(run)


def _contrasts(run: Run, groups: dict[int | str, Mask]) -> Iterator[tuple[int | str, _Contrast]]:
    """A gateway may send each tenant or API to servers of its own, so only the traffic that they share is compared."""
    kinds = np.zeros(len(run.table), int)
    for label in ("tenant", "endpoint"):
        values = list(run.table.count_by(label))
        kinds = len(values) * kinds + sum(
            code * run.table.has(label, each) for code, each in enumerate(values)
        )
    named = np.any([*groups.values()], axis=0)
    for key, own in groups.items():
        shared = np.isin(kinds, np.intersect1d(kinds[own], kinds[named & ~own]))
        if shared.any():
            peers = sum(bool((each & shared).any()) for each in groups.values())
            yield key, _Contrast(run, own & shared, named & ~own & shared, peers)


def _name_of(run: Run, key: int | str) -> str:
    urls = run.provenance.engine.get("replicas", ()) if run.provenance else ()
    return urls[key] if isinstance(key, int) and key < len(urls) else str(key)


def _rows_of(run: Run, key: int | str) -> Mask:
    return run.table.has("replica", key) & run.measured & ~run.table.stopped


def _fails_more(it: _Contrast) -> tuple[float, str] | None:
    sent = np.isfinite(it.run.table["started_s"])
    failed = it.run.table.failed & sent
    if not _is_commoner(it, failed, sent):
        return None
    return failed[it.own].mean(), f"{_tally(it, failed, sent, 'failed')}."


def _misses_more(it: _Contrast) -> tuple[float, str] | None:
    """A queue that builds up by chance is over soon, so the misses must be spread over most parts of the run."""
    judgement = it.run.judgement
    bad, judged = judgement.bad, judgement.good | judgement.bad
    if not _is_commoner(it, bad, judged):
        return None
    worse = [own.any() and bad[own].mean() > 4 * _mean(bad[others]) for own, others in it.parts(judged)]
    return (
        (bad[it.own].mean(), f"{_tally(it, bad, judged, 'missed the SLO')}.")
        if np.mean(worse) > 0.5
        else None
    )


def _is_commoner(it: _Contrast, event: Mask, rows: Mask) -> bool:
    own, others = event[it.own & rows], event[it.others & rows]
    if own.sum() < MIN_REQUESTS or not len(others) or own.mean() < 10 * others.mean():
        return False
    return it.is_higher(event.astype(float), rows)


def _tally(it: _Contrast, event: Mask, rows: Mask, verb: str) -> str:
    own, others = it.own & rows, it.others & rows
    return (
        f"{event[own].sum():,} of its {own.sum():,} requests {verb}, against {event[others].sum():,} of "
        f"{others.sum():,} on the others"
    )


def _is_slower(it: _Contrast) -> tuple[float, str] | None:
    slower = {name: medians for name in LATENCIES if (medians := _slower_medians_ms(it, name))}
    if not slower:
        return None
    if len(slower) > 1:
        slower.pop("e2el", None)  # it follows from the other two
    signs = [
        f"its median {LATENCIES[name].label} was {_figure(own)} ms, against {_figure(others)} ms on the others"
        for name, (own, others) in slower.items()
    ]
    evidence = f"Over its {it.own.sum():,} requests, {', and '.join(signs)}."
    if crowded := _is_crowded(it):
        evidence += f" It also got more than its share, which may be why. {crowded[1]}"
    return max(own / others for own, others in slower.values()), evidence


def _slower_medians_ms(it: _Contrast, name: str) -> tuple[float, float] | None:
    latency, values_ms = LATENCIES[name], it.run.latencies_ms[name]
    known = values_ms > 0
    own, others = values_ms[it.own & known], values_ms[it.others & known]
    if min(len(own), len(others)) < MIN_REQUESTS or np.median(own) - np.median(others) < latency.least_gap_ms:
        return None
    allowance = 1.0
    for column in latency.work:
        work = np.nan_to_num(it.run.table[column], nan=1)
        allowance = max(
            np.median(work[it.own & known]) / max(np.median(work[it.others & known]), 1), allowance
        )

    def ratio(ours: Mask, theirs: Mask) -> float:
        return float(np.median(values_ms[ours]) / np.median(values_ms[theirs]) / allowance)

    ratios = [ratio(ours, theirs) for ours, theirs in it.parts(known) if ours.any() and theirs.any()]
    is_lasting = min(ratios, default=0) >= sqrt(latency.least_ratio)
    is_large = ratio(it.own & known, it.others & known) >= latency.least_ratio
    if (
        is_large
        and is_lasting
        and it.is_higher(np.log(np.fmax(values_ms, 1e-3) / np.where(it.own, allowance, 1)), known)
    ):
        return float(np.median(own)), float(np.median(others))
    return None


def _is_crowded(it: _Contrast) -> tuple[float, str] | None:
    """A sticky router moves a conversation's requests together, so they count as one draw."""
    own, total, fair = int(it.own.sum()), int((it.own | it.others).sum()), 1 / it.replicas
    conversations = it.run.table["conversation"]
    sizes = np.concatenate(
        [np.unique(conversations[side], return_counts=True)[1] for side in (it.own, it.others)]
    )
    z = (own - fair * total) / sqrt(fair * (1 - fair) * (sizes**2).sum())
    if own < CROWDED_RATIO * fair * total or not it.is_unlikely(z):
        return None
    return (
        own,
        f"It served {own:,} of {total:,} requests ({own / total:.0%}), where an equal share is {fair:.0%}.",
    )


def _busiest_worker(run: Run) -> UnevenReplica | None:
    """Behind a router that names no replica, the workers' own gauges can still show an uneven load."""
    pool_of = run.provenance.engine.get("metrics_urls", {}) if run.provenance else {}
    for pool in dict.fromkeys(pool_of.values()):
        urls = [url for url in pool_of if pool_of[url] == pool]
        loads = [_load_by_part(run, list(pool_of).index(url)) for url in urls]
        if len(urls) < 2 or any(len(each) < MAX_PARTS for each in loads):
            continue
        busiest = int(np.argmax(np.mean(loads, axis=1)))
        own, others = loads[busiest], np.delete(loads, busiest, axis=0).mean(axis=0)
        if (own >= BUSIER_RATIO * others + 1).all():
            evidence = (
                f"By its own metrics it had {own.mean():.1f} requests running or queued on average, against "
                f"{others.mean():.1f} on each of the others. It is slower, or it gets more than its share."
            )
            return UnevenReplica(urls[busiest], urls[busiest], "was busier than the others", evidence)
    return None


def _load_by_part(run: Run, worker: int) -> Floats:
    gauges = [
        run.series[key][1][1:-1]
        for name in ("running", "queued")
        if (key := f"{name}@{worker}") in run.series
    ]
    if not gauges or min(map(len, gauges)) < MAX_PARTS:
        return np.zeros(0)
    return np.asarray(
        np.sum([[part.mean() for part in np.array_split(each, MAX_PARTS)] for each in gauges], axis=0)
    )


def _rank_z(own: Floats, others: Floats) -> float:
    """The Mann-Whitney statistic, in standard deviations by which `own` is the larger. Ties share their rank."""
    _, places, ties = np.unique(np.concatenate([own, others]), return_inverse=True, return_counts=True)
    ranks, total = (np.cumsum(ties) - (ties - 1) / 2)[places], len(places)
    variance = len(own) * len(others) * ranks.var() / (total - 1)
    return float((ranks[: len(own)].sum() - len(own) * (total + 1) / 2) / sqrt(variance)) if variance else 0.0


def _independent_count(series: Floats) -> float:
    """How many independent values a series is worth, from the covariances of neighbours while they stay positive."""
    count = len(series)
    if np.ptp(series) < 1e-9:
        return count
    covariances = np.fft.irfft(np.abs(np.fft.rfft(series - series.mean(), 2 * count)) ** 2)[:count]
    lags = int(np.argmax(np.append(covariances, 0) <= 0))
    return float(count / (2 * covariances[:lags].sum() / covariances[0] - 1))


def _mean(values: Mask) -> float:
    return float(values.mean()) if len(values) else 0.0


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


FINDINGS = {
    "failed more requests than the others": _fails_more,
    "was slower than the others": _is_slower,
    "got more than its share of the requests": _is_crowded,
    "missed the SLO more than the others": _misses_more,
}
"""They are tried in this order. A router that goes by load gives the quick replicas more, so slowness comes first."""
