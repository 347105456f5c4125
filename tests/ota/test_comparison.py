import random

import pytest
from msgspec.structs import replace

from edgefleet_ota.comparison.agreement import wrong_order
from edgefleet_ota.comparison.contract import Side
from edgefleet_ota.comparison.recorded import Recorded, RecordedAnswers
from edgefleet_ota.comparison.verdict import compare
from edgefleet_ota.manifest import DataUsed
from edgefleet_ota.release import read_release
from edgefleet_targets.pipeline_spec import TextSpec
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tensors import TensorInfo
from tests.support.releases import LABELS, make_release

TEN = [f"class {n}" for n in range(10)]


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    usual = read_release(make_release(tmp_path_factory.mktemp("release"), "1"))["cpu"].manifest

    def make(version, labels=LABELS, source=None, **pipeline):
        spec = replace(usual.pipeline, **pipeline)
        digest = (source or version) * 64
        return Side(replace(usual, version=version, pipeline=spec, source_sha256=digest), labels)

    return make


def _tensor(name="logits", shape=(-1, 3), dtype="float32"):
    return (TensorInfo(name, shape, dtype),)


def _record(indexes, labels, truths=None, by_name=True):
    def answer(index):
        return (Prediction(index, labels[index], 0.9),)

    truths = truths and [(Prediction(0, name, 1),) for name in truths]
    samples = {
        str(at): Recorded(answer(index), truths and truths[at]) for at, index in enumerate(indexes)
    }
    return RecordedAnswers(samples=samples, truths_by_name=by_name)


def _noisy(truths, right, seed, classes=10):
    chance = random.Random(seed)
    return [
        it if chance.random() < right else (it + chance.randrange(1, classes)) % classes
        for it in truths
    ]


def _said(found):
    return " ".join(found.objections)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": "tensor"}, "Its task is tensor"),
        ({"image": None, "text": TextSpec({}, 8)}, "takes text, not pictures"),
        ({"inputs": _tensor("input_0", (-1, 3, 16, 16))}, "the input 'image'"),
        ({"inputs": _tensor("image", (1, 3, 16, 16))}, "[1, 3, 16, 16]"),
        ({"inputs": _tensor("image", (-1, 3, 32, 32))}, "[?, 3, 32, 32]"),
        ({"inputs": _tensor("image", (-1, 3, 16, 16)) + _tensor("mask")}, "further input 'mask'"),
        ({"outputs": _tensor("output_0")}, "the output 'logits'"),
        ({"outputs": _tensor("features") + _tensor()}, "logits first"),
        ({"outputs": _tensor(dtype="float16")}, "float16"),
        ({"outputs": _tensor(shape=(-1, 4))}, "[?, 4]"),
        ({"labels": ("red", "green", "Blue")}, "no longer has the label 'blue'"),
        ({"labels": ()}, "no longer has the labels"),
    ],
)
def test_what_breaks_callers(side, change, words):
    assert words in _said(compare(side("1"), side("2", **change), (None, None)))


@pytest.mark.parametrize(
    "change",
    [
        {"labels": (*LABELS, "pink"), "outputs": _tensor(shape=(-1, 4))},
        {"labels": LABELS[::-1]},
        {"outputs": _tensor() + _tensor("features")},
        {"output": OutputSpec(top_k=1)},
    ],
)
def test_what_does_not(side, change):
    found = compare(side("1"), side("2", **change), (None, None))
    assert {it.subject: it.outcome for it in found.checks} == {
        "contract": "pass",
        "spec": "pass",
        "score": "not judged",
        "answers": "not judged",
    }


def test_one_model_that_is_fed_or_named_otherwise_needs_no_samples(side):
    old = side("1")

    def fed(**keys):
        new = side("2", source="1", image=replace(old.pipeline.image, **keys))
        return _said(compare(old, new, (None, None)))

    assert 'color = "rgb"' in fed(color="bgr")
    assert "range = [0, 1]" in fed(range=(0, 255))
    assert fed(range=(0, 255), std=(255,)) == fed(filter="bicubic") == ""
    renamed = side("2", ("green", "blue", "red"), source="1")
    assert "says 'green' where" in _said(compare(old, renamed, (None, None)))


TRUTHS = [n % 10 for n in range(300)]
NAMED = [TEN[it] for it in TRUTHS]


@pytest.mark.parametrize("seed", range(5))
def test_labels_refuse_the_worse_and_overrule_low_agreement(side, seed):
    old = _record(_noisy(TRUTHS, 0.6, seed), TEN)

    def against(right):
        new = _record(_noisy(TRUTHS, right, seed + 100), TEN, NAMED)
        return compare(side("1", TEN), side("2", TEN), (old, new))

    better = against(0.75)
    assert (better.agreement < 0.6, better.settled_by_labels, _said(better)) == (True, True, "")
    assert "significantly worse" in _said(against(0.4))


def test_without_labels_only_the_floor_and_what_can_be_undone_refuse(side):
    answers = _noisy(TRUTHS, 0.9, 0)

    def against(indexes, labels=TEN):
        records = (_record(answers, TEN), _record(indexes, labels))
        return _said(compare(side("1", TEN), side("2", labels), records))

    assert against(_noisy(answers, 0.7, 1)) == ""
    assert against([9 - it for it in answers], TEN[::-1]) == ""
    assert (
        against(
            [10 if it == 3 and at % 20 > 9 else it for at, it in enumerate(answers)], [*TEN, "new"]
        )
        == ""
    )
    assert "Labels in [data] evaluation would settle it" in against(_noisy(answers, 0.5, 1))
    assert "in the old order" in against(_noisy(answers, 0.9, 1), [*TEN[1:], TEN[0]])
    assert "in another order" in against([{1: 2, 2: 1}.get(it, it) for it in answers])


def test_class_numbers_do_not_vouch_for_shifted_names(side):
    shifted, answers = [*TEN[1:], TEN[0]], _noisy(TRUTHS, 0.9, 0)
    new = _record(answers, shifted, [shifted[it] for it in TRUTHS], by_name=False)
    found = compare(side("1", TEN), side("2", shifted), (_record(answers, TEN), new))
    assert ("order of its labels" in _said(found), found.settled_by_labels) == (True, False)


def test_named_labels_let_the_mend_of_shifted_names_through(side):
    shifted, answers = [*TEN[1:], TEN[0]], _noisy(TRUTHS, 0.9, 0)
    records = _record(answers, shifted), _record(answers, TEN, NAMED)
    assert compare(side("1", shifted), side("2", TEN, source="1"), records).settled_by_labels


def test_always_the_usual_class_agrees_well_and_is_refused(side):
    records = _record([0] * 190 + [1] * 10, LABELS), _record([0] * 200, LABELS)
    found = compare(side("1"), side("2"), records)
    assert (found.agreement, "'red' in 200 of 200" in _said(found)) == (0.95, True)


def test_a_release_without_recorded_answers_is_compared_by_its_score(side):
    def scored(version, score):
        it = side(version)
        scores = replace(it.manifest.scores, score=score, samples=90, labelled=version == "2")
        data = {"evaluation": DataUsed("0" * 64, 90)}
        return Side(replace(it.manifest, scores=scores, data=data), it.labels)

    assert "66.7, against 100.0" in _said(
        compare(scored("1", 100), scored("2", 66.7), (None, None))
    )
    assert compare(scored("1", 90), scored("2", 91), (None, None)).settled_by_labels


def test_a_threshold_is_the_users_choice_until_it_leaves_little(side):
    things = [Prediction(0, "red", 0.3 + n / 16, (n * 50, 0, n * 50 + 40, 40)) for n in range(10)]

    def at(version, threshold):
        found = tuple(it for it in things if it.score > threshold)
        samples = {str(n): Recorded(found, tuple(things)) for n in range(30)}
        it = side(version, task="detection", output=OutputSpec(score_threshold=threshold))
        return it, RecordedAnswers(samples=samples, truths_by_name=True)

    def raised_to(threshold):
        (old, was), (new, now) = at("1", 0.25), at("2", threshold)
        return compare(old, new, (was, now))

    assert raised_to(0.5).settled_by_labels
    assert raised_to(0.5).detections_factor == pytest.approx(0.6, abs=0.01)
    assert "at its own threshold" in _said(raised_to(0.8))


def test_labels_do_not_excuse_losing_a_rare_class(side):
    truths = [0] * 986 + [1] * 14
    named = [LABELS[it] for it in truths]
    records = _record(truths, LABELS), _record([0] * 1000, LABELS, named)
    assert "significantly worse" in _said(compare(side("1"), side("2"), records))


def test_labels_that_cover_a_mend_of_rare_classes_let_it_through(side):
    truths, swapped = [0] * 290 + [1, 2] * 5, ("red", "blue", "green")
    records = _record(truths, swapped), _record(truths, LABELS, [LABELS[it] for it in truths])
    found = compare(side("1", swapped), side("2", source="1"), records)
    assert (_said(found), found.mends_labels) == ("", True)


def test_scores_that_collapse_are_refused_unless_labels_excuse_them(side):
    def against(truths, **keys):
        new = _record(TRUTHS, TEN, truths)
        unsure = {
            k: Recorded((replace(it.answer[0], score=0.3),), it.truth)
            for k, it in new.samples.items()
        }
        fed = side("2", TEN, image=replace(side("1").pipeline.image, **keys))
        return _said(
            compare(side("1", TEN), fed, (_record(TRUTHS, TEN), replace(new, samples=unsure)))
        )

    assert against(NAMED) == ""
    assert "0.60 lower" in against(None)
    assert "0.60 lower" in against(NAMED, range=(0, 0.004))


@pytest.mark.parametrize(("factor", "refused"), [(1.05, False), (-1, True)])
def test_values_far_from_zero_are_held_against_their_variation(side, factor, refused):
    def record(slope, *more):
        values = ((290.0 + slope * (n - 10),) for n in range(21))
        answers = ((Prediction(0, "y", 1, None, (1,), it), *more) for it in values)
        return RecordedAnswers(samples={str(n): Recorded(it) for n, it in enumerate(answers)})

    added = Prediction(0, "extra", 1, None, (1,), (1.0,))
    sides = (side(version, (), task="tensor") for version in "12")
    found = compare(*sides, (record(1), record(factor, added)))
    assert (found.agreement > 0.9, bool(found.objections)) == (True, refused)


@pytest.mark.parametrize(("classes", "shows"), [(3, True), (2, False)])
def test_on_known_inputs_another_order_shows_where_three_classes_bear_it_out(side, classes, shows):
    def said(index):
        return [Prediction(index % classes, LABELS[index % classes], 0.9)]

    pairs = [(said(n), said(n + 1)) for n in range(8)]
    assert bool(wrong_order(side("2").task, LABELS, pairs, typical=False)) == shows


@pytest.mark.parametrize("times", [1, 20])
def test_samples_that_agree_do_not_excuse_other_colours_for_the_same_model(side, times):
    old = side("1")
    new = side("2", source="1", image=replace(old.pipeline.image, color="bgr"))
    same = _record([0, 1, 2] * times, LABELS)
    for try_settings in (None, lambda: None):
        assert 'color = "rgb"' in _said(compare(old, new, (same, same), try_settings))


@pytest.mark.parametrize(
    ("change", "is_refused"), [({"sample_rate": 8000}, True), ({"overlap": 0.75}, False)]
)
def test_samples_that_agree_do_not_excuse_other_sound_for_the_same_model(side, change, is_refused):
    audio = AudioSpec(sample_rate=16_000, length=16_000)
    old = side("1", image=None, audio=audio)
    new = side("2", source="1", image=None, audio=replace(audio, **change))
    same = _record([0, 1, 2] * 20, LABELS)
    for try_settings in (None, lambda: None):
        said = _said(compare(old, new, (same, same), try_settings))
        assert "sample_rate = 16000" in said if is_refused else not said


@pytest.mark.parametrize(("task", "is_hidden"), [("classification", True), ("embedding", False)])
def test_outputs_may_follow_another_input_size_unless_every_caller_sees_them(side, task, is_hidden):
    old = side("1", task=task)
    larger = {"inputs": _tensor("image", (-1, 3, 32, 32)), "outputs": _tensor(shape=(-1, 12))}
    new = side("2", task=task, image=replace(old.pipeline.image, size=(32, 32)), **larger)
    found = compare(old, new, (None, None))
    assert "[?, 3, 32, 32]" in _said(found)
    assert bool(found.faults) != is_hidden
