"""Estimates a capacity and its interval from all the probes together.

The share of requests that miss is modelled as a logistic curve in log load, which crosses the share that the SLO
allows at the capacity. The curve's steepness and floor, and how much the server's speed differs between probes, are
unknown too and are averaged out on a grid. A trace gives no random arrivals and curves of any shape, so there each
probe only tells on which side of the capacity it was.

Misses come in bursts, so a probe counts as far fewer independent trials than it had requests. The interval holds
every capacity whose likelihood is at least `INTERVAL_LIKELIHOOD` of the best one's, and
`benchmarks/search_accuracy.py` measures how often it holds the truth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmbench.analysis.capacity import Misses, ProbeEvidence
from llmbench.analysis.table import Floats

STEP = 0.005  # of the grid, in log load
MARGIN = 8  # the grid reaches this factor beyond the loads that were tried
STEEPNESS = np.geomspace(2, 300, 12)  # the change in the log odds of a miss for each unit of log load
USUAL_STEEPNESS = 6  # queues give about this or more, so a flatter curve needs evidence
FLOOR_PRIOR = {
    0.0: 1.0,
    0.4: 0.3,
    0.75: 0.3,
}  # misses that no lower load removes, as a share of those allowed
DRIFT_RANGE = (0.02, 0.1)  # of the most that the server's log speed is taken to differ between probes
DRIFT_SHARES = (0.15, 0.4, 0.7, 1)  # of that most, each as likely as the others
LASTING_DRIFT = 0.6  # the part of the drift that may have lasted through all the probes
INTERVAL_LIKELIHOOD = 0.1
OUTLIER_LIKELIHOOD = 1e-3  # any one probe may have met a stall that says nothing about the server
LEAST_ALLOWED_SHARE = 0.001  # no number of requests shows that none ever misses
PRIOR_BURSTS = 2  # until more are seen, a burst is taken to be the size of all that is in flight
FAR_OVER = 0.25

Tried = Sequence[tuple[ProbeEvidence, Misses]]
"""Each probe, with one tenant's misses in it."""


@dataclass(frozen=True)
class CapacityEstimate:
    loads: Floats
    likelihood: Floats

    def quantile(self, share: float) -> float:
        weights = np.cumsum(
            self.likelihood * (self.likelihood >= INTERVAL_LIKELIHOOD / 3 * self.likelihood.max())
        )
        return float(self.loads[np.searchsorted(weights, share * weights[-1])])

    def interval(self) -> tuple[float, float]:
        """From 0, or to infinity, where the probes set no bound."""
        first, last = np.flatnonzero(self.likelihood >= INTERVAL_LIKELIHOOD * self.likelihood.max())[[0, -1]]
        return float(self.loads[first]) if first else 0.0, math.inf if last == len(self.loads) - 1 else float(
            self.loads[last]
        )

    def in_whole_numbers(self) -> "CapacityEstimate":
        """A concurrency of 8 is the capacity wherever between 8 and 9 the curve crosses."""
        loads, place, counts = np.unique(np.floor(self.loads), return_inverse=True, return_counts=True)
        return CapacityEstimate(loads, np.bincount(place, self.likelihood) / counts)


def estimate_capacity(probes: Sequence[ProbeEvidence], *, is_trace: bool) -> dict[str, CapacityEstimate]:
    """For each tenant, the load up to which it keeps its own SLO and no queue grows."""
    tried = [each.most_load for each in probes] + [each.ceiling for each in probes if each.ceiling]
    log_loads = np.arange(math.log(min(tried) / MARGIN), math.log(max(tried) * MARGIN), STEP)
    ceilings = [
        _blurred(np.asarray(log_loads <= math.log(each.ceiling), float), each.ceiling_error)
        for each in probes
        if each.ceiling
    ]
    estimates = {}
    for tenant in dict.fromkeys(name for each in probes for name in each.misses):
        own = [(each, each.misses[tenant]) for each in probes if tenant in each.misses]
        own = [(probe, misses) for probe, misses in own if misses.requests]
        prior, fits = (_fit_steps if is_trace else _fit_curves)(log_loads, own)
        total = np.zeros(len(log_loads))
        for drift in np.multiply(DRIFT_SHARES, _most_drift(probes)):
            joint = prior * np.ones(len(log_loads))
            for likelihood in (*fits, *ceilings):
                joint *= _blurred(likelihood, drift) + OUTLIER_LIKELIHOOD
            total += _blurred(joint.sum(axis=0), LASTING_DRIFT * drift)
        estimates[tenant] = CapacityEstimate(np.exp(log_loads), total)
    return estimates


def _most_drift(probes: Sequence[ProbeEvidence]) -> float:
    """The decoding speed also varies with the batch size, so its spread is only an upper bound on the drift."""
    log_speeds = [math.log(s.tpot_ms) for each in probes if not each.ceiling for s in each.stretches]
    return float(np.clip(np.std(log_speeds), *DRIFT_RANGE) if len(log_speeds) > 1 else np.mean(DRIFT_RANGE))


def _fit_curves(log_loads: Floats, probes: Tried) -> tuple[Floats, list[Floats]]:
    """The weight of each shape of curve, and each probe's likelihood for every shape (rows) and capacity."""
    weights = {floor: weight * _floor_likelihood(floor, probes) for floor, weight in FLOOR_PRIOR.items()}
    floors = [floor for floor, weight in weights.items() if weight > OUTLIER_LIKELIHOOD]
    floor, steepness = (each.reshape(-1, 1) for each in np.meshgrid(floors, STEEPNESS))
    prior = np.vectorize(weights.get)(floor) * np.minimum(steepness / USUAL_STEEPNESS, 1) ** 2

    def miss_share(load: float, allowed: float) -> Floats:
        log_odds = np.log(allowed * (1 - floor) / (1 - allowed)) + steepness * (math.log(load) - log_loads)
        return np.asarray(floor * allowed + (1 - floor * allowed) / (1 + np.exp(-np.clip(log_odds, -30, 30))))

    fits = []
    for probe, misses in probes:
        allowed, seen = _shares(misses)
        nearest = np.minimum(seen, miss_share(probe.most_load, allowed))
        if probe.least_load and not _is_far_over(misses):
            nearest = np.maximum(nearest, miss_share(probe.least_load, allowed))
        fits.append(_likelihood(seen, nearest, misses.requests / _burst(probe, probes)))
    return prior, fits


def _floor_likelihood(floor: float, probes: Tried) -> float:
    """Misses that do not depend on the load are independent, so a probe with fewer soon rules their floor out."""
    likelihood = 1.0
    for _, misses in probes:
        allowed, seen = _shares(misses)
        likelihood *= float(_likelihood(seen, np.array(max(floor * allowed, seen)), misses.requests))
    return likelihood


def _fit_steps(log_loads: Floats, probes: Tried) -> tuple[Floats, list[Floats]]:
    """Assumes only that fewer than the allowed share miss below the capacity, and more above it."""
    fits = []
    for probe, misses in probes:
        allowed, seen = _shares(misses)
        if misses.missed > misses.allowed_share * misses.requests:
            is_contradicted = log_loads >= math.log(probe.most_load)
        else:
            is_contradicted = log_loads < math.log(max(probe.least_load, 1e-12))
        doubt = _likelihood(seen, np.array(allowed), misses.requests / _burst(probe, probes))
        fits.append(
            np.where(is_contradicted, 0 if probe.is_whole_trace else doubt, 1.0)
        )  # a whole trace is no sample
    return np.ones((1, 1)), fits


def _burst(probe: ProbeEvidence, probes: Tried) -> float:
    """By what factor bursts raise the variance of a count of misses, learnt from the probes that were stable."""
    stable = [misses for each, misses in probes if each.least_load and not _is_far_over(misses)]
    expected = max(probe.in_flight, 1)
    scatter = sum(each.scatter for each in stable)
    if_independent = sum(each.missed * (1 - each.missed / each.requests) for each in stable)
    return max((scatter + PRIOR_BURSTS * expected**2) / (if_independent + PRIOR_BURSTS * expected), 1)


def _shares(misses: Misses) -> tuple[float, float]:
    """The share of misses that is allowed, and the share that was seen."""
    allowed = min(max(misses.allowed_share, LEAST_ALLOWED_SHARE), 1 - LEAST_ALLOWED_SHARE)
    return allowed, min(max(misses.missed / misses.requests, 1e-12), 1 - 1e-12)


def _likelihood(seen: float, expected: Floats, trials: float) -> Floats:
    divergence = seen * np.log(seen / expected) + (1 - seen) * np.log((1 - seen) / (1 - expected))
    return np.asarray(np.exp(-np.minimum(trials * divergence, 50)))


def _is_far_over(misses: Misses) -> bool:
    """Out there a real server's curve may flatten, so such a probe shows only that at least that many miss."""
    return misses.missed > (misses.allowed_share + FAR_OVER) * misses.requests


def _blurred(values: Floats, deviation: float) -> Floats:
    """Two moving means in a row are close to a Gaussian blur, and take no longer for a wide one."""
    reach = round(deviation / STEP * math.sqrt(1.5))
    for _ in range(2):
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach + 1, reach)], mode="edge")
        sums = np.cumsum(padded, axis=-1)
        values = (sums[..., 2 * reach + 1 :] - sums[..., : -2 * reach - 1]) / (2 * reach + 1)
    return values
