"""Chooses an artifact and its threads from the timings of one kind of hardware. No I/O.

The first guess stays until most reports show another to be clearly faster. One report guides new
installs, which a rollout's gates watch. It takes two to move devices that already serve.
"""

import statistics
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from edgefleet_ota.messages import Resources
from edgefleet_ota.timing import Figure, Timing

BUSY = 0.25  # With more of the processor taken by other work, a report needs a second.
MOST_REPORTS, MOST_ASKED = 3, 6
MEMORY_SHARE = 0.25  # Of a device's, for a worker that is larger only to be faster.
LARGER = 1.1
SPARE_DISK = 4  # Times the size of the artifacts to time.
WORKER_BYTES = 50 * 10**6


class Option(NamedTuple):
    target: str
    threads: int = 0


def figure_of(report: Timing, option: Option) -> Figure | None:
    return next((it for it in report.figures if (it.target, it.threads) == option), None)


def votes(reports: Sequence[Timing], option: Option, other: Option) -> int:
    """Counts the reports in which `option` is clearly faster than `other`."""
    pairs = ((figure_of(it, option), figure_of(it, other)) for it in reports)
    return sum(bool(ours and theirs and ours.beats(theirs)) for ours, theirs in pairs)


def beats(reports: Sequence[Timing], option: Option, other: Option) -> bool:
    return 2 * votes(reports, option, other) > len(reports)


def trusted(reports: Sequence[Timing]) -> Sequence[Timing]:
    """Leaves out a lone report from a busy device. If two are busy, such devices are."""
    return [] if len(reports) == 1 and reports[0].busy > BUSY else reports


def choose(guess: Option, targets: Sequence[str], reports: Sequence[Timing]) -> Option:
    """Of those that beat the guess, the first that none of the others beats."""
    counts = sorted({figure.threads for it in reports for figure in it.figures})
    options = [Option(target, threads) for target in targets for threads in counts]
    faster = [it for it in options if beats(reports, it, guess)]
    unbeaten = (it for it in faster if not any(beats(reports, other, it) for other in faster))
    return next(unbeaten, guess)


def affordable(
    sizes: Mapping[str, int],
    reports: Sequence[Timing],
    resources: Resources | None,
    memory_limit: int | None = None,
) -> list[str]:
    """The targets that a device may take for their speed. `sizes` are by rank.

    One whose link is or may be metered gets no larger download than the first by rank. One that is
    short of memory gets no larger worker.
    """

    def memory(target: str) -> float:
        used = [it.memory_bytes for one in reports for it in one.figures if it.target == target]
        return statistics.median_high(used) if used else WORKER_BYTES + 2 * sizes[target]

    first = next(iter(sizes))
    room = MEMORY_SHARE * resources.memory_bytes if resources else 0
    room = min(room, memory_limit or room)
    is_free = resources is not None and not resources.metered
    return [
        target
        for target, size in sizes.items()
        if (is_free or size <= LARGER * sizes[first])
        and memory(target) <= max(room, LARGER * memory(first))
    ]


def can_time(sizes: Mapping[str, int], resources: Resources | None, disk_free: int | None) -> bool:
    """Whether a device has the link, the memory and the disk to try every one of the artifacts."""
    if resources is None or resources.metered:
        return False
    has_memory = WORKER_BYTES + 2 * max(sizes.values()) <= MEMORY_SHARE * resources.memory_bytes
    return has_memory and (disk_free is None or disk_free >= SPARE_DISK * sum(sizes.values()))


def is_settled(guess: Option, targets: Sequence[str], reports: Sequence[Timing]) -> bool:
    """Whether two reports agree, or as many have come as will."""
    if len(reports) != 2:
        return len(reports) >= MOST_REPORTS
    best = choose(guess, targets, reports)
    alone = (choose(guess, targets, [it]) for it in reports)
    return all(it == best or not votes(reports, it, best) for it in alone)


def in_words(
    best: Option, targets: Sequence[str], reports: Sequence[Timing], barred: Container[str]
) -> str:
    """Says what a kind of hardware gets, and why. `targets` are by rank."""
    first = Option(targets[0])

    def name(it: Option) -> str:
        return it.target + f" on {it.threads} thread{'s' * (it.threads > 1)}" * bool(it.threads)

    if not reports:
        return f"No figures have come. The first guess is {name(best)}."
    pairs = [(figure_of(it, best), figure_of(it, first)) for it in reports]
    if beats(reports, best, first):
        factor = statistics.median(b.ms / a.ms for a, b in pairs if a and b)
        than = f"{name(first)}, the first by rank"
        than = "on its default threads" if best.target == first.target else than
        said = f"{name(best)} is {factor:.1f} times as fast as {than}."
    else:
        said = f"{name(best)} stays."
    if (faster := choose(best, targets, reports)) == best:
        said += " Nothing else has proved clearly faster."
    elif faster.target in barred:
        said += f" {name(faster)} is faster, but has failed on this hardware."
    else:
        said += f" {name(faster)} is faster, but needs more memory or traffic than they can spare."
    if is_settled(first, targets, reports):
        return f"{said} {len(reports)} devices have timed it."
    if len(reports) > 1:
        return f"{said} Two devices disagree, and a third would settle it."
    busy = ", and was so busy that its figures guide no other" * (not trusted(reports))
    return f"{said} Only one device has timed it{busy}."


def wants_another(settled: bool, reports: int, awaited: int, asked: int) -> bool:
    wanted = max(2, reports + 1)
    return not settled and reports + awaited < wanted and asked < MOST_ASKED


def may_move(reports: Sequence[Timing], to: Option, now: Option, *, is_own: bool) -> bool:
    """Whether a device leaves what it serves. `is_own` says that the only report is its own."""
    return beats(reports, to, now) and (is_own or votes(reports, to, now) >= 2)
