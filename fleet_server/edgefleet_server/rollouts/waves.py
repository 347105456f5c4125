"""Divides devices into waves. No I/O."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of

MAX_WAVES = 20


class Candidate(NamedTuple):
    device: str
    target: str
    online: bool
    compares: bool = True  # It has a release to hold the new one against, and an agent that can.


def wave_ends(waves: Sequence[str], devices: int) -> list[int]:
    """Returns how many devices have been reached after each wave. The last reaches them all."""
    if not 0 < len(waves) <= MAX_WAVES:
        raise InputError(f"A rollout has from 1 to {MAX_WAVES} waves.")
    ends, last = [], {"": 0.0, "%": 0.0}
    for wave in waves:
        match = re.fullmatch(r"(\d{1,9})()|(\d{1,3}(?:\.\d+)?) ?(%)", wave.strip())
        number, unit = (float(match[1] or match[3]), match[4] or "") if match else (0, "")
        if number <= 0 or (unit and number > 100):
            raise InputError(f"{wave!r} is not a wave. Give counts and shares, as in 1,25%,100%.")
        if number < last[unit]:
            raise InputError("Each wave says how far the rollout has got, so they must not fall.")
        last[unit] = number
        ends.append(math.ceil(number * devices / 100) if unit else int(number))
    return [*ends, devices]


def divide(candidates: Sequence[Candidate], waves: Sequence[str], seed: str) -> dict[str, int]:
    """Returns each device's wave, from 0. The first grows to hold one device of each target.

    Devices that are online go first, and among them those that can compare. The rest of the order
    changes with `seed`, so that the same device does not take every risk.
    """
    queue = sorted(
        candidates,
        key=lambda it: (not it.online, not it.compares, digest_of(f"{seed}{it.device}".encode())),
    )
    first_of_target = {it.target: it for it in reversed(queue)}
    queue.sort(key=lambda it: first_of_target[it.target] is not it)
    placed: dict[str, int] = {}
    wave = 0
    for end in wave_ends(waves, len(queue)):
        if members := queue[len(placed) : max(end, len(first_of_target))]:
            placed |= {it.device: wave for it in members}
            wave += 1
    return placed
