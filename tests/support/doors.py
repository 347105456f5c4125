"""Seeded make-believe doors, on which the real gate for counts decides whole rollouts.

The traffic is meant to be as awkward as that of real sites. None of it was measured on one.
"""

import math

import numpy as np

from edgefleet_server.domain.doors import DAY, LEAD_SECONDS, MINUTE, QUARTER, Door, Seen
from edgefleet_server.domain.plan import Plan
from edgefleet_server.rollouts import waves
from edgefleet_server.rollouts.door_evidence import SAMPLED, WINDOW_SECONDS
from edgefleet_server.rollouts.gates.cohort import NOTHING_KNOWN, Cohort, Doors
from edgefleet_server.rollouts.gates.counts import counts

SIZES, HISTORIES = (1, 3, 10, 30, 100), (0, 2, 8, 8)  # Devices, and days of counts.
DAYS, A_DAY = 10, DAY // MINUTE
MINUTES = np.arange(DAYS * A_DAY)
HOURS = MINUTES % A_DAY / 60
# Each kind's hours of opening, its peaks as (hour, width, height), and its Saturday and Sunday.
KINDS = {
    "shop": ((9, 19), [(12.7, 1, 0.7), (17.3, 1.2, 0.6)], (1.5, 0)),
    "office": ((7, 20), [(8.7, 0.5, 5), (12.5, 0.6, 3), (17.2, 0.5, 4)], (0.08, 0.03)),
    "station": ((5, 24), [(8, 0.8, 3), (17.5, 1, 3)], (0.6, 0.45)),
    "belt": ((6, 22), [], (1, 0)),
}


def _wander(chance, deviation, minutes):
    """A factor that drifts, and forgets where it was in about so many minutes."""
    knots = np.arange(0, len(MINUTES) + minutes, minutes)
    return np.exp(np.interp(MINUTES, knots, chance.normal(0, 1.2 * deviation, len(knots))))


def _upsets(chance, a_day, lengths, depths):
    """A factor with sudden spells, such as a cloudburst or a door that is locked."""
    factor = np.ones(len(MINUTES))
    for start in chance.integers(0, len(MINUTES), chance.poisson(a_day * DAYS)):
        factor[start : start + chance.integers(*lengths)] *= chance.uniform(*depths)
    return factor


def _weather(chance):
    """What all of a fleet's sites share: rain, holidays, and days on which all close early."""
    factor = _wander(chance, 0.1, 180) * _upsets(chance, 0.3, (20, 120), (0.55, 0.9))
    for day in range(DAYS):
        if chance.random() < 0.04:
            factor[day * A_DAY + chance.choice([0, 14 * 60]) : (day + 1) * A_DAY] *= 0.05
    return factor


def _site(chance, kind, weekday, weather):
    """One door's people in each minute, and whether its camera was watching."""
    (opens, closes), peaks, weekend = KINDS[kind]
    opens, closes = opens + chance.integers(-2, 3) / 2, closes + chance.integers(-4, 3) / 2
    day = (MINUTES // A_DAY + weekday) % 7
    closes = np.where((day == 5) & (chance.random() < 0.5), closes - 3, closes)
    hours = HOURS[:A_DAY]
    shape = sum(
        (tall * np.exp(-(((hours - at) / wide) ** 2)) for at, wide, tall in peaks), hours**0
    )
    rate = np.tile(shape, DAYS) * np.where((opens <= HOURS) & (closes > HOURS), 1, 0.003)
    rate = rate * np.select([day == 5, day == 6], weekend, 1) * chance.lognormal(0, 1)
    if kind == "belt":  # Steady, but it stops now and then.
        rate *= 10 * _wander(chance, 0.03, 60) * _upsets(chance, 2, (5, 40), (0, 0))
    else:
        rate *= weather * _wander(chance, 0.15, 60) * _wander(chance, 0.15, A_DAY)
        rate *= _upsets(chance, 0.05, (60, 600), (0, 0.3)) * _upsets(chance, 0.3, (5, 40), (2, 5))
    if kind == "station":  # Most come from trains.
        every = chance.integers(7, 31)
        rate *= 0.4 + 0.6 * every / 2 * ((MINUTES + chance.integers(every)) % every < 2)
    size = 1 if kind == "belt" else chance.uniform(1.1, 2)
    parties = chance.poisson(rate / size)
    people = parties + chance.negative_binomial(np.maximum(parties, 1), 1 / size) * (parties > 0)
    return people, _upsets(chance, 0.3, (2, 90), (0, 0)) > 0


class _Camera:
    def __init__(self, chance, name, kind, weekday, weather, first, start, finds):
        self.name, self.wave, self.switched = name, 0, math.inf
        self.people, self.watched = _site(chance, kind, weekday, weather)
        self.found = chance.binomial(self.people, min(1, 0.85 * finds * chance.lognormal(0, 0.05)))
        self.people = chance.binomial(self.people, 0.85)
        # One in twenty had its line moved lately, which ends its past.
        moved = chance.integers(first, len(MINUTES)) if chance.random() < 0.05 else first
        self.watched[:moved] = False
        by_quarter = (
            it.reshape(-1, 15).sum(1).tolist() for it in (self.people * self.watched, self.watched)
        )
        self.past = {
            at * QUARTER: Seen(events, MINUTE * minutes)
            for at, (events, minutes) in enumerate(zip(*by_quarter, strict=True))
            if minutes and (at * 15 - start + 75) % A_DAY < 6 * 60  # What the gate will read.
        }
        self.minutes = {}

    def door(self, since, now):
        for at in range(max(self.minutes, default=since - 1) + 1, now):
            count = (self.found if at >= self.switched else self.people)[at]
            self.minutes[at] = self.watched[at] and Seen(int(count), MINUTE)
        seen = [(at, it) for at, it in self.minutes.items() if it and at >= since]
        old = {at * MINUTE: it for at, it in seen if at < self.switched}
        new = {at * MINUTE: it for at, it in seen if at >= self.switched}
        return Door(self.name, "door/exit", "cpu", self.wave, old, new, self.past)


def history_of(seed):
    return HISTORIES[seed // len(SIZES) % len(HISTORIES)]


def rehearse(seed, finds=None, hours=(0, 24)):
    """Rolls out a release that `finds` a share of what the old one did, by default about all.

    Returns the gate's last outcome, its wave, and the minutes for which it held waves back.
    """
    chance, plan = np.random.default_rng(seed), Plan()
    finds = chance.uniform(0.9, 1.1) if finds is None else finds
    # Half begin on the hour, as in a maintenance window. That is also when doors open and close.
    start = 8 * A_DAY + int(chance.uniform(*hours) * 60)
    start -= start % 60 * (chance.random() < 0.5)
    first = start - 180 - history_of(seed) * A_DAY
    kind, weekday, weather = chance.choice(list(KINDS)), chance.integers(7), _weather(chance)
    fleet = [
        _Camera(chance, str(n), kind, weekday, weather, max(0, first), start, finds)
        for n in range(SIZES[seed % len(SIZES)])
    ]
    placed = waves.divide([waves.Candidate(it.name, "cpu", True) for it in fleet], plan.waves, "")
    now, held = start, 0
    for wave in sorted(set(placed.values())):
        for camera in (it for it in fleet if placed[it.name] == wave):
            camera.wave, camera.switched = wave, now + chance.integers(0, 3)
        soaked = now + 2 + plan.soak_seconds // MINUTE
        while True:
            now += 3
            outcome = counts(_cohort(plan, wave, fleet, start, now), plan.gates.counts).outcome
            if outcome == "fail":
                return outcome, wave, held
            if now >= soaked and outcome != "wait":
                break
            held += 3 * (now >= soaked)
    return outcome, wave, held


def _cohort(plan, wave, fleet, start, now):
    since = int(max(start - LEAD_SECONDS / MINUTE, now - WINDOW_SECONDS / MINUTE)) // 15 * 15
    latest_first = sorted(fleet, key=lambda it: -it.wave)
    switched = [it for it in latest_first if it.switched < now][:SAMPLED]
    others = [it for it in latest_first if it.switched >= now][:SAMPLED]
    seen = [it.door(since, now) for it in (*switched, *others)]
    doors = Doors(now * MINUTE, [it for it in seen if it.new], [it for it in seen if not it.new])
    return Cohort(plan, wave, "cpu", (), NOTHING_KNOWN, doors)
