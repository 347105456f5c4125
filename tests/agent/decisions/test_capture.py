import random

import pytest

from edgefleet_agent.decisions.capture import Chooser, open_rules
from edgefleet_agent.serving.shadow_rules import (
    Evidence,
    ShadowRules,
    judge_candidate,
    judge_on_site,
)
from edgefleet_common.errors import InputError
from edgefleet_ota.settings.capture import Capture, Rule
from edgefleet_ota.settings.values import read_values


def test_each_rule_and_the_whole_capture_stop_at_their_limits():
    capture = Capture(rules={"random": Rule(limit=2), "flagged": Rule()}, limit=5)
    assert [*open_rules(capture, {"random": 1})] == ["flagged", "random"]
    assert [*open_rules(capture, {"random": 2})] == ["flagged"]
    assert open_rules(capture, {"random": 1, "flagged": 4}) == {}
    assert open_rules(Capture(rules=capture.rules, stopped=True), {}) == {}


@pytest.mark.parametrize("scale", [0.2, 0.85])
def test_uncertain_takes_the_least_sure_twentieth_whatever_the_models_scale(scale):
    chance, chooser, rules = random.Random(0), Chooser(), {"uncertain": Rule()}
    scores = [scale * chance.random() for _ in range(4000)]
    taken = [it for it in scores if chooser.rule_for(rules, it, 0, is_novel=False)][40:]
    assert 120 < len(taken) < 240
    assert max(taken) < 0.15 * scale


def test_uncertain_takes_a_twentieth_also_where_scores_are_equal():
    chance, chooser, rules = random.Random(0), Chooser(), {"uncertain": Rule(value=0)}
    taken = [chooser.rule_for(rules, 0.8, chance.random(), is_novel=False) for _ in range(4000)]
    assert 150 < taken.count("uncertain") < 260


def test_uncertain_takes_nothing_from_a_model_that_is_always_sure():
    chooser, rules = Chooser(), {"uncertain": Rule()}
    assert not any(chooser.rule_for(rules, 1 - n / 5000, 0, is_novel=True) for n in range(400))


def test_an_input_goes_to_the_first_rule_that_wants_it():
    rules = {"uncertain": Rule(value=0.5), "novel": Rule(), "random": Rule(value=0.3)}
    cases = [(0.4, 0, True), (0.6, 0, True), (None, 0.29, False), (0.6, 0.3, False)]
    chosen = [Chooser().rule_for(rules, *it, is_novel=novel) for *it, novel in cases]
    assert chosen == ["uncertain", "novel", "random", None]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("rules.uncertian.enabled", True, "Did you mean uncertain"),
        ("rules.novel.value", 0.5, "takes no value"),
        ("rules.random.disk", 50, "Give a unit"),
    ],
)
def test_a_mistyped_rule_is_refused(key, value, words):
    with pytest.raises(InputError, match=words):
        read_values({f"capture.birds.{key}": value})


def _on_site(rights, truths=None):
    return judge_on_site("1", (0, 0), rights, rights, truths or range(len(rights)))


def test_a_sites_samples_refuse_only_what_is_clearly_worse():
    worse = _on_site([(1, 1)] * 20 + [(1, 0)] * 8 + [(0, 1)])
    assert (worse.fault.code, worse.vouches) == ("worse", False)
    assert (worse.score.old_right, worse.score.new_right) == (28, 21)
    assert (worse.score.better, worse.score.worse, worse.score.squares) == (1, 8, 9)
    unclear = _on_site([(1, 1)] * 20 + [(1, 0)] * 2 + [(0, 1)])
    assert (unclear.fault, unclear.vouches) == (None, False)


def test_samples_vouch_only_if_they_are_enough_varied_and_not_all_the_old_releases_mistakes():
    assert _on_site([(1, 1)] * 20).vouches
    assert not _on_site([(1, 1)] * 19).vouches
    assert not _on_site([(1, 1)] * 40, ["good"] * 39 + ["bad"]).vouches
    assert not _on_site([(0, 1)] * 30 + [(0, 0)] * 30).vouches


def test_a_release_that_samples_vouch_for_waits_for_no_traffic_unless_the_operator_asked():
    on_site = _on_site([(1, 1)] * 10 + [(0, 1)] * 10)
    usual, strict = (ShadowRules(0.6, 200, it, True).after(on_site) for it in (False, True))
    verdict = judge_candidate(usual, Evidence(), {})
    assert (verdict.passed, verdict.agreement.settled_by_labels) == (True, True)
    assert verdict.agreement.on_site == on_site.score
    assert not judge_candidate(strict, Evidence(), {}).passed


def test_samples_on_which_two_releases_are_alike_excuse_no_disagreement():
    seen = Evidence(30, 30, 6.0)
    alike, better = (
        judge_candidate(ShadowRules(0.6, 200, False, True).after(_on_site(it)), seen, {})
        for it in ([(1, 1)] * 20, [(1, 1)] * 17 + [(0, 1)] * 3)
    )
    assert (alike.fault.code, alike.agreement.settled_by_labels) == ("disagrees", False)
    assert better.passed
