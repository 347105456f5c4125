"""Gates on a generator's answers, by their figures alone."""

import dataclasses

from msgspec.structs import replace

from edgefleet_server.domain.plan import Finding
from edgefleet_server.domain.stats import Stats
from edgefleet_server.rollouts.gates.cohort import Cohort, verdict, weigh

WORTH_OF_A_REPORT = 10  # Answers. One caller's batch of long tasks is no more evidence than that.


def writes(cohort: Cohort) -> bool:
    return any(it.new.endings or it.before.endings for it in cohort.members)


def endings(cohort: Cohort, rise: float) -> Finding:
    """Judges the share of answers that the model did not end itself."""
    if not (pairs := cohort.pairs(lambda stats: stats.ended)):
        return cohort.lacking("endings", "generated answers", lambda stats: stats.ended)
    answers = sum(new.ended for _, new in pairs)
    before = sum(new.ended * _share(old) for old, new in pairs) / answers
    now = sum(new.cut_off for _, new in pairs) / answers
    trend = cohort.trend(lambda it: it.ended, lambda past, old: _share(old) - _share(past)) or 0
    usual = before + max(trend, 0) + rise / 4
    worth = [(min(new.ended, WORTH_OF_A_REPORT * new.periods), new) for _, new in pairs]
    hits, trials = sum(n * _share(new) for n, new in worth), sum(n for n, _ in worth)
    outcome = weigh(hits, trials, usual, usual + 1.5 * rise)
    looping = sum(new.endings.get("repeating", 0) for _, new in pairs)
    sentence = (
        f"On {cohort.target} {now:.0%} of {answers} answers ran to a limit, against {before:.0%} "
        f"before.{f' {looping} were repeating themselves.' if looping else ''}"
    )
    said = verdict(sentence, outcome)
    return Finding("endings", cohort.target, outcome, said, now - before, rise, answers)


def by_first_token(cohort: Cohort) -> Cohort:
    """The same devices, with the time to the first token in place of the model's."""

    def swapped(stats: Stats) -> Stats:
        return replace(stats, model_latency=stats.first_token)

    members = [
        dataclasses.replace(it, past=swapped(it.past), old=swapped(it.old), new=swapped(it.new))
        for it in cohort.members
    ]
    return dataclasses.replace(cohort, members=members)


def _share(stats: Stats) -> float:
    return stats.cut_off / stats.ended
