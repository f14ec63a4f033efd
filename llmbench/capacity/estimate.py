"""Estimates a capacity and its interval from all the probes together.

The share of requests that miss is modelled as a logistic curve in log load, which crosses the share that the SLO
allows at the capacity. The curve's steepness and floor are unknown too, and are averaged out on a grid. A trace's
curve can have any shape, so there each probe only tells on which side of the capacity it was.

A server's speed may wander, which the probes' decoding speeds show. That has three effects: each probe is less
certain, the whole search may have met a fast or a slow spell, and the long-run capacity is below that at mean speed.

Misses come in bursts, so a probe counts as far fewer independent trials than it had requests. The interval holds
every capacity whose likelihood is at least `INTERVAL_LIKELIHOOD` of the best one's, and
`benchmarks/search_accuracy.py` measures how often it holds the truth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmbench.capacity.result import Misses, ProbeEvidence
from llmbench.measure.table import Floats

STEP = 0.005  # of the grid, in log load
MARGIN = 8  # the grid reaches this factor beyond the loads that were tried
STEEPNESS = np.geomspace(2, 300, 12)  # the change in the log odds of a miss for each unit of log load
USUAL_STEEPNESS = 6  # queues give about this or more, so a flatter curve needs evidence
# The floor is the misses that no lower load removes, as a share of those allowed. Each floor has a prior weight.
FLOOR_PRIOR = {0.0: 1.0, 0.4: 0.3, 0.75: 0.3}
# Wander is the standard deviation of the server's log speed over time.
WANDER_RANGE = (0.02, 0.2)
UNMEASURED_WANDER = 0.06  # assumed until there are decoding speeds, which embeddings never have
# Drift is the part of the wander that lasts a whole probe. Each share is as likely.
DRIFT_SHARES = (0.5, 0.75, 1)
LASTING_DRIFT = 0.6  # the part of the drift that may have lasted through all the probes
INTERVAL_LIKELIHOOD = 0.1
OUTLIER_LIKELIHOOD = 1e-3  # any one probe may have met a stall that says nothing about the server
LEAST_ALLOWED_SHARE = 0.001  # no number of requests shows that none ever misses
PRIOR_BURSTS = 2  # until more are seen, a burst is taken to be the size of all that is in flight
FAR_OVER = 0.25  # a probe is far over the SLO if this further share of its requests missed

Tried = Sequence[tuple[ProbeEvidence, Misses]]
"""Each probe, with one tenant's misses in it."""


@dataclass(frozen=True)
class CapacityEstimate:
    """For each load on a grid, the likelihood that it is the capacity."""

    loads: Floats
    likelihood: Floats

    def quantile(self, share: float) -> float:
        weights = np.cumsum(
            self.likelihood * (self.likelihood >= INTERVAL_LIKELIHOOD / 3 * self.likelihood.max())
        )
        return float(self.loads[np.searchsorted(weights, share * weights[-1])])

    def interval(self) -> tuple[float, float]:
        """It starts at 0, or ends at infinity, where the probes set no bound."""
        first, last = np.flatnonzero(self.likelihood >= INTERVAL_LIKELIHOOD * self.likelihood.max())[[0, -1]]
        low = float(self.loads[first]) if first else 0.0
        return low, math.inf if last == len(self.loads) - 1 else float(self.loads[last])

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
    drifts, estimates = np.multiply(DRIFT_SHARES, speed_wander(probes)), {}
    for tenant in dict.fromkeys(name for each in probes for name in each.misses):
        own = [(each, each.misses[tenant]) for each in probes if tenant in each.misses]
        own = [(probe, misses) for probe, misses in own if misses.requests]
        if is_trace or not own:
            steepness, prior, fits = None, np.ones((1, 1)), _fit_steps(log_loads, own)
        else:
            steepness, prior, fits = _fit_curves(log_loads, own)
        total = np.zeros(len(log_loads))
        for drift in drifts:
            joint = prior * np.ones(len(log_loads))
            for fit in fits:
                joint *= _blurred(fit, drift) + OUTLIER_LIKELIHOOD
            if steepness is not None:
                allowed, _ = _shares(own[0][1])
                joint = _lowered(joint, _slow_spell_cost(steepness, drift, allowed))
            for ceiling in ceilings:
                joint *= _blurred(ceiling, drift) + OUTLIER_LIKELIHOOD
            total += _blurred(joint.sum(axis=0), LASTING_DRIFT * drift)
        estimates[tenant] = CapacityEstimate(np.exp(log_loads), total)
    return estimates


def speed_wander(probes: Sequence[ProbeEvidence]) -> float:
    """The standard deviation of the server's log speed over time.

    A fuller batch decodes more slowly, so the part of each stretch's speed that its load explains is taken out.
    """
    stretches = [stretch for each in probes for stretch in each.stretches]
    if len(stretches) <= 2:
        return UNMEASURED_WANDER
    logs = np.log([(each.load, each.tpot_ms) for each in stretches])
    (of_load, shared), (_, of_tpot) = np.cov(logs.T, fweights=[each.requests for each in stretches])
    explained = shared**2 / of_load if shared > 0 else 0
    return float(np.clip(math.sqrt(max(of_tpot - explained, 0)), *WANDER_RANGE))


def _slow_spell_cost(steepness: Floats, drift: float, allowed: float) -> Floats:
    """For each curve, by how much a drifting server's log capacity is below that at its mean speed.

    A slow spell adds more misses than a fast spell saves, so the misses of a long run reach the allowed share sooner.
    """
    speeds, weights = np.polynomial.hermite_e.hermegauss(31)
    costs = np.linspace(0, 3 * drift, 25)
    log_odds = math.log(allowed / (1 - allowed)) - steepness[..., None] * (costs[:, None] + drift * speeds)
    missed = (1 + np.tanh(log_odds / 2)) / 2 @ weights / weights.sum()
    return np.asarray(costs[np.abs(missed - allowed).argmin(axis=1)])


def _lowered(likelihood: Floats, log_factors: Floats) -> Floats:
    """Moves each row to lower loads by its own factor."""
    places = np.arange(likelihood.shape[1]) + np.rint(log_factors / STEP).astype(int)[:, None]
    return np.take_along_axis(likelihood, np.minimum(places, likelihood.shape[1] - 1), axis=1)


def _fit_curves(log_loads: Floats, probes: Tried) -> tuple[Floats, Floats, list[Floats]]:
    """Each shape of curve is a row. Returns the shapes' steepness and prior weight, and for each probe the
    likelihood of every shape and capacity."""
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
    return steepness, prior, fits


def _floor_likelihood(floor: float, probes: Tried) -> float:
    """Misses that do not depend on the load are independent, so a probe with fewer soon rules their floor out."""
    likelihood = 1.0
    for _, misses in probes:
        allowed, seen = _shares(misses)
        likelihood *= float(_likelihood(seen, np.array(max(floor * allowed, seen)), misses.requests))
    return likelihood


def _fit_steps(log_loads: Floats, probes: Tried) -> list[Floats]:
    """Each probe's likelihood, assuming only that fewer than the allowed share miss below the capacity."""
    fits = []
    for probe, misses in probes:
        allowed, seen = _shares(misses)
        if misses.missed > misses.allowed_share * misses.requests:
            is_contradicted = log_loads >= math.log(probe.most_load)
        else:
            is_contradicted = log_loads < math.log(max(probe.least_load, 1e-12))
        doubt = _likelihood(seen, np.array(allowed), misses.requests / _burst(probe, probes))
        # A replay of the whole trace has no sampling error, so it leaves no doubt.
        fits.append(np.where(is_contradicted, 0 if probe.is_whole_trace else doubt, 1.0))
    return fits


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
    """Far above its capacity a real server's curve may flatten, so such a probe is only a lower bound on misses."""
    return misses.missed > (misses.allowed_share + FAR_OVER) * misses.requests


def _blurred(values: Floats, deviation: float) -> Floats:
    """Two moving means in a row are close to a Gaussian blur, and take no longer for a wide one."""
    reach = round(deviation / STEP * math.sqrt(1.5))
    for _ in range(2):
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach + 1, reach)], mode="edge")
        sums = np.cumsum(padded, axis=-1)
        values = (sums[..., 2 * reach + 1 :] - sums[..., : -2 * reach - 1]) / (2 * reach + 1)
    return values
