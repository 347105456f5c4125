import pytest

from device_targets.errors import InputError
from fleet_server.monitoring.stats import Stats
from fleet_server.rollouts.gates import examine
from fleet_server.rollouts.gates.cohort import Observed
from fleet_server.rollouts.plan import Plan, Thresholds
from fleet_server.rollouts.windows import parse_window, why_closed
from ota.telemetry import bucket_of
from tests.support.fleets import FAULTS, rehearse


def _stats(ms=10, errors=0, memory=1e8, classes=(700, 300), confidence=8, correct=90, labelled=100):
    return Stats(
        periods=20,
        requests=1000,
        errors=errors,
        model_latency={bucket_of(ms): 1000},
        memory_bytes=int(memory),
        summarised=1000,
        classes={i: n for i, n in enumerate(classes) if n},
        confidence={confidence: 1000},
        labelled=labelled,
        correct=correct,
    )


def _doubts(new, past=None, controls=None, plan=None):
    past = past or _stats()
    seen = [Observed("a", "npu", 0, "updated", True, past=past, new=new)]
    seen += [
        Observed(name, "npu", 1, "pending", True, past=past, old=controls or past) for name in "bc"
    ]
    seen += [Observed("d", "cpu", 0, "updated", True, past=_stats(), new=_stats())]
    findings = examine(plan or Plan(), 0, seen)
    assert all(it.sentence.endswith(".") for it in findings)
    return {(it.gate, it.target): it.outcome for it in findings if it.outcome != "pass"}


@pytest.mark.parametrize(
    ("gate", "change"),
    [
        ("latency", {"ms": 20}),
        ("errors", {"errors": 50}),
        ("memory", {"memory": 3e8}),
        ("predictions", {"classes": (100, 900)}),
        ("confidence", {"confidence": 3}),
        ("accuracy", {"correct": 60}),
    ],
)
def test_each_gate_fails_alone_on_its_own_target_unless_it_is_off(gate, change):
    assert _doubts(_stats()) == {}
    assert _doubts(_stats(**change)) == {(gate, "npu"): "fail"}
    assert _doubts(_stats(**change), plan=Plan(gates=Thresholds(**{gate: None}))) == {}


@pytest.mark.parametrize(
    "change",
    [{"ms": 20}, {"errors": 50}, {"classes": (100, 900)}, {"confidence": 3}, {"correct": 60}],
)
def test_what_also_happened_on_the_old_release_is_not_held_against_the_new(change):
    assert _doubts(_stats(**change), controls=_stats(**change)) == {}


def test_a_collapse_shows_even_where_one_class_was_usual():
    doubts = _doubts(_stats(classes=(1000, 0)), past=_stats(classes=(880, 120)))
    assert doubts == {("predictions", "npu"): "fail"}


def test_without_evidence_a_gate_waits():
    assert _doubts(Stats(), plan=Plan(min_labels=5)) == {
        ("samples", "npu"): "wait",
        ("accuracy", "npu"): "wait",
    }
    assert _doubts(Stats(), plan=Plan(soak_seconds=0, min_samples=0)) == {}


@pytest.mark.parametrize(
    ("silent", "elsewhere", "outcome"), [(1, 0, "wait"), (2, 0, "fail"), (2, 5, "wait")]
)
def test_silence_fails_on_a_second_device_unless_the_others_are_silent_too(
    silent, elsewhere, outcome
):
    seen = [Observed(str(n), "npu", 0, "updated", False, silent=True) for n in range(silent)]
    seen += [
        Observed(f"x{n}", "npu", 1, "pending", n >= elsewhere, silent=n < elsewhere)
        for n in range(10)
    ]
    assert [it.outcome for it in examine(Plan(), 0, seen) if it.gate == "silence"] == [outcome]


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_whole_rollouts_on_noisy_fleets(seed):
    assert rehearse(seed)[0] == "completed"
    for fault in FAULTS:
        ending, wave, _ = rehearse(seed, fault)
        assert (wave, ending != "completed") == (0, True), fault


FRIDAY_2130_UTC = 1_798_234_200


@pytest.mark.parametrize(
    ("window", "zone", "is_open"),
    [
        ("21:00-22:00", "UTC", True),
        ("21:00-22:00", "Africa/Nairobi", False),
        ("Mon - Fri 22.00 - 4.00", "Africa/Nairobi", True),  # Half past midnight, on Saturday.
        ("sat,sun 22:00-04:00", "Africa/Nairobi", False),
        ("saturday-monday 0:00-24:00", "Asia/Kolkata", True),
        ("0:00-24:00", "Mars/Olympus", False),
    ],
)
def test_windows_are_in_the_sites_time(window, zone, is_open):
    assert (why_closed([window], zone, FRIDAY_2130_UTC) is None) == is_open


@pytest.mark.parametrize(
    "text", ["", "night", "25:00-1:00", "1:00-1:00", "1:60-2:00", "s 1:00-2:00", "mon- 1:00-2:00"]
)
def test_a_window_that_makes_no_sense(text):
    with pytest.raises(InputError):
        parse_window(text)
