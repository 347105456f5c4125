import pytest

from edgefleet_agent.serving.shadow import MAX_BYTES, RecentInput, RecentInputs
from edgefleet_agent.serving.shadow_rules import Evidence, ShadowRules, judge_candidate
from edgefleet_agent.serving.wire import Answer, File

USUAL = ShadowRules(0.6, 50, strict=False, judge=True)


def _seen(pairs):
    seen = Evidence()
    for at, labels in enumerate(pairs):
        seen = seen.adding(
            str(at), Answer(0, 0, agreement=float(labels[0] == labels[1]), labels=labels)
        )
    return seen


@pytest.mark.parametrize("correction", ["b", "c"])
def test_labels_for_the_old_releases_mistakes_alone_vouch_for_nothing(correction):
    seen = _seen([("a", "b")] * 1000)
    verdict = judge_candidate(USUAL, seen, {str(at): correction for at in range(0, 1000, 10)})
    assert (verdict.passed, verdict.fault.code) == (False, "disagrees")


@pytest.mark.parametrize("has_truths", [True, False])
def test_labels_are_asked_for_only_where_a_task_has_them(has_truths):
    rules = ShadowRules(0.6, 50, False, True, has_truths=has_truths)
    message = judge_candidate(rules, Evidence(50, 50, 5.0), {}).fault.message
    assert ("Labels" in message, "--accept-changes" in message) == (has_truths, True)


def test_labels_for_a_fair_share_overrule_agreement():
    seen = _seen([("a", "a"), ("a", "b"), ("a", "b")] * 100)
    truths = {str(at): "abb"[at % 3] for at in range(0, 300, 7)}
    assert judge_candidate(USUAL, seen, truths).agreement.settled_by_labels


def test_a_shadow_goes_on_while_another_setting_is_ahead():
    seen = _seen([("a", "a")] * 50)
    assert judge_candidate(USUAL, seen, {}).passed
    verdict = judge_candidate(USUAL, seen.adding("", Answer(0, 0, agreement=1, in_doubt=True)), {})
    assert (verdict.passed, verdict.fault) == (False, None)


def test_recent_inputs_keep_within_their_room():
    recent = RecentInputs()
    for at in range(40):
        recent.add(RecentInput(str(at), File(), bytes([at]) * (MAX_BYTES // 10)))
    recent.add(frame := RecentInput("frame", File(), bytes(MAX_BYTES // 2)))
    assert [it.id for it in recent.inputs()] == [str(at) for at in range(30, 40)]
    with recent.recording():
        recent.add(frame)
        assert (len(recent.inputs()), recent.has(20)) == (11, False)
    assert sum(len(it.data) for it in recent.inputs()) <= MAX_BYTES
