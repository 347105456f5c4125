"""What callers got is shown, and only a release's own runs are held against it."""

import msgspec

from edgefleet_ota.telemetry import Metrics
from edgefleet_server.dashboard import traffic
from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.states import Step
from edgefleet_server.domain.stats import Stats, merged, stats_of
from edgefleet_server.monitoring.calls import calls_of
from edgefleet_server.monitoring.series import Frame
from edgefleet_server.rollouts.gates import traffic as gates
from edgefleet_server.rollouts.gates.cohort import NOTHING_KNOWN, Cohort, Observed


def _stats(runs, failed_runs, **outcomes):
    metrics = Metrics("m", "1", "cpu", "r", "cpu", 30, runs, failed_runs, {}, 0)
    return stats_of(msgspec.structs.replace(metrics, outcomes=outcomes or None))


def _judged(new):
    device = Observed("one", "cpu", 0, Step.UPDATED, True, past=_stats(1000, 0), new=new)
    cohort = Cohort(Plan(), 0, "cpu", [device], NOTHING_KNOWN)
    return gates.samples(cohort).outcome, gates.errors(cohort, 0.01).outcome


def test_figures_of_the_first_release_add_up_with_later_ones():
    sent, stored = _stats(10, 2), msgspec.json.decode('{"requests":5,"errors":1}', type=Stats)
    later = _stats(4, 1, answered=3, busy=20, bad_input=7, invented=1)
    for parts in ([sent, stored, later], [later, merged([sent, stored])]):
        total = msgspec.json.decode(msgspec.json.encode(merged(parts)), type=Stats)
        assert total.by_outcome == {"answered": 15, "failed": 4, "busy": 20, "bad_input": 7}
        shown = calls_of(total)
        assert (shown["requests"], shown["errors"], shown["model_failures"]) == (46, 24, 4)
    assert later.calls == 31


def test_overload_and_bad_input_are_no_evidence_for_or_against_a_release():
    refused = {"busy": 900, "bad_input": 900, "abandoned": 900}
    assert _judged(_stats(300, 0, answered=300, **refused)) == ("pass", "pass")
    assert _judged(_stats(10, 0, answered=10, **refused))[0] == "wait"


def test_failures_that_the_old_release_covered_are_evidence_though_no_caller_saw_them():
    covered = _stats(300, 100, answered=200)
    assert (traffic.error_rate(covered), _judged(covered)[1]) == (0, "fail")


def test_the_charts_show_each_outcome():
    steps = [_stats(70, 0, answered=70, busy=320, bad_input=10), Stats()]
    requests, _, errors = traffic.usual_charts(Frame(0, 60, 2), steps)
    assert requests.series == {
        "Answered": [70, None],
        "Bad input": [10, None],
        "Errors": [320, None],
    }
    assert errors.series == {"Queue full": [0.8, None]}
