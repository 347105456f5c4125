"""Masks from a model's outputs, against interpolating the whole picture with OpenCV."""

import cv2
import msgspec
import numpy as np
import pytest
from faster_coco_eval.core import mask as coco

from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison.recorded import compact
from edgefleet_ota.comparison.scores import check_labelled
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.tasks import TASKS, OutputSpec, Prediction, Signals, _native, masks
from edgefleet_targets.tasks.truths import read_truth

LABELS = ["background", "cat", "dog", "cow", "hen"]
INPUT = (64, 96)


def task(decoder, labels=LABELS, **keys):
    output = OutputSpec(decoder=decoder, options={"background": 0}, **keys)
    return TASKS.find("segmentation")(output, labels)


def geometry(size, resize="stretch", given=INPUT):
    return place(ImageSpec(size=given, resize=resize), *size)


def pixels_of(mask):
    return coco.decode({"size": list(mask.size), "counts": mask.counts.encode()}).astype(bool)


def classes_of(answer):
    return sum((it.index + 1) * pixels_of(it.mask) for it in answer) - 1


def blobs(count, cells=(32, 48), seed=0):
    coarse = np.random.default_rng(seed).normal(0, 4, (4, 6, count)).astype("f")
    return cv2.resize(coarse, cells[::-1], interpolation=cv2.INTER_CUBIC).reshape(*cells, count)


def interpolated(maps, where):
    """Each pixel's scores, and whether the model saw it."""
    ys, xs = (
        ((np.arange(it.source) + 0.5) * it.resized / it.source + it.offset) / it.output
        for it in (where.y, where.x)
    )
    y, x = np.meshgrid(ys * maps.shape[0] - 0.5, xs * maps.shape[1] - 0.5, indexing="ij")
    at = x.astype("f"), y.astype("f"), cv2.INTER_LINEAR
    planes = [cv2.remap(it, *at, borderMode=cv2.BORDER_REPLICATE) for it in cv2.split(maps)]
    return np.dstack(planes), ((ys >= 0) & (ys < 1))[:, None] & (xs >= 0) & (xs < 1)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("size", [(300, 210), (32, 48), (11, 29), (1, 1), (200, 700)])
def test_each_pixel_gets_the_class_that_interpolated_scores_give(size, resize):
    maps, where = blobs(5), geometry(size, resize)
    first = task("nchw").decode({"map": maps.transpose(2, 0, 1)[None]}, where)
    assert first == task("nhwc").decode({"map": maps[None]}, where)
    scores, is_seen = interpolated(maps, where)
    assert ((classes_of(first) >= 0) == is_seen).all()
    assert (classes_of(first) == scores.argmax(axis=2))[is_seen].mean() > 0.995


def test_a_map_of_classes_or_one_logit_is_read_too():
    maps, where = blobs(5, INPUT), geometry(INPUT)
    best = maps.argmax(axis=2)
    for given in (best[None], best[None, None].astype("f"), best[None, :, :, None].astype("u1")):
        assert np.array_equal(classes_of(task("classes").decode({"map": given}, where)), best)
    lone = maps[None, None, :, :, 0]
    for given, softmax in ((lone, True), (1 / (1 + np.exp(-lone)), False)):
        answer = task("nchw", LABELS[:2], softmax=softmax).decode({"map": given}, where)
        assert np.array_equal(classes_of(answer), lone[0, 0] > 0)


def test_the_background_comes_last_and_is_not_counted():
    maps = np.zeros((1, 5, 32, 48), "f")
    maps[0, 0], maps[0, 1, :4], maps[0, 2, 20:] = 1, 3, 9
    answer = task("nchw").decode({"map": maps}, geometry((32, 48)))
    assert [it.label for it in answer] == ["dog", "cat", "background"]
    assert answer[1].score == pytest.approx(np.exp(3) / (np.exp(3) + np.e + 3), abs=1e-3)
    assert task("nchw").signals(answer) == Signals((2, answer[0].score), 2)
    assert task("nchw").signals(answer[2:]) == Signals(None, 0)
    assert task("nchw").agreement(answer[2:], answer[2:]) is None
    assert task("nchw").agreement(answer, answer[:1]) == pytest.approx(2 * 12 / (16 + 12))
    assert task("nchw").distance(answer, answer[:1]) == pytest.approx(4 / 16)


@pytest.mark.parametrize("decoder", ["nchw", "nhwc", "classes"])
@pytest.mark.parametrize(("value", "row"), [(np.nan, 3), (np.inf, 33), (-np.inf, 20)])
def test_outputs_that_are_not_finite_are_refused(decoder, value, row):
    maps = np.ones((1, 35, 48, 1 if decoder == "classes" else 5), "f")
    maps[0, row, 7, -1] = value
    given = maps.transpose(0, 3, 1, 2) if decoder == "nchw" else maps
    with pytest.raises(ModelError, match="NaN"):
        task(decoder).decode({"map": given}, geometry((32, 48)))


@pytest.mark.parametrize("size", [(480, 640), (6000, 8000)])
def test_an_answer_to_noise_is_bounded(size):
    noise = np.random.default_rng(0).normal(size=(1, 5, 256, 256)).astype("f")
    answer = task("nchw").decode({"map": noise}, geometry(size, given=(256, 256)))
    assert len(msgspec.json.encode(answer)) < 350_000
    assert sum(masks.area(it.mask) for it in answer) == size[0] * size[1]


def objects(boxes, *, final=False, last=False):
    """The outputs for boxes in the input's pixels. Each has the prototype of its own place."""
    maps, count = blobs(8, (16, 24)), len(boxes)
    if final:
        table = np.zeros((30, 14), "f")
        table[:count] = np.column_stack([boxes, [(0.9, 1)] * count, np.eye(8)[:count]])
    else:
        table = np.zeros((17, 126), "f")
        sides = np.array(boxes).reshape(-1, 2, 2)
        table[:4, :count] = np.hstack([sides.mean(axis=1), sides[:, 1] - sides[:, 0]]).T
        table[5, :count], table[9:, :count] = 0.9, np.eye(8)[:, :count]
    return {"table": table[None], "maps": (maps if last else maps.transpose(2, 0, 1))[None]}, maps


@pytest.mark.parametrize("form", [{}, {"final": True}, {"last": True}])
@pytest.mark.parametrize("resize", ["letterbox", "crop"])
def test_an_objects_mask_is_its_sum_of_prototypes_inside_its_box(form, resize):
    outputs, maps = objects([(22, 3, 50, 40), (52, 20, 200, 90)], **form)
    where = geometry((300, 280), resize)
    answer, (sums, is_seen) = task("yolov8").decode(outputs, where), interpolated(maps, where)
    assert [it.label for it in answer] == ["cat", "cat"]
    rows, columns = np.indices((300, 280))
    for at, it in enumerate(answer):
        left, top, right, bottom = it.box
        inside = (columns >= left) & (columns < right) & (rows >= top) & (rows < bottom)
        wanted = (sums[..., at] > 0) & inside & is_seen
        assert (pixels_of(it.mask) != wanted).sum() < 0.003 * wanted.sum()


def test_an_object_in_the_padding_is_left_out():
    outputs, _ = objects([(0, 0, 10, 60)])
    assert task("yolov8").decode(outputs, geometry((300, 280), "letterbox")) == []


def test_the_same_boxes_with_other_masks_do_not_agree_even_as_recorded():
    outputs, _ = objects([(5, 3, 50, 60), (52, 5, 95, 60)])
    model, where = task("yolov8"), geometry((640, 960))
    good, turned = (model.decode(outputs | {"maps": outputs["maps"] * it}, where) for it in (1, -1))
    assert (model.agreement(good, good), model.agreement(good, turned)) == (1, 0)
    assert model.distance(good, turned) == 1
    assert model.agreement(compact(good), compact(turned)) == 0
    assert model.agreement(compact(good), good) == 1
    assert {it.mask.size for it in compact(good)} == {(8, 8)}


def test_labels_show_that_masks_have_become_mere_boxes():
    disc = np.hypot(*(np.indices((40, 40)) - 19.5)) < 18
    round_, square = (
        [Prediction(1, "cat", 1, (0, 0, 40, 40), mask=masks.from_pixels(it))]
        for it in (disc, np.ones_like(disc))
    )
    model = task("yolov8")
    assert model.agreement(round_, square) == pytest.approx(disc.mean() / 0.9)
    assert check_labelled(model, model, [(round_, square)] * 20, [round_] * 20).outcome == "fail"
    assert model.rightness([Prediction(1, "cat", 1, (0, 0, 40, 30))], round_) == 1


def test_a_posted_truth_may_have_only_boxes_or_only_masks():
    model, (outputs, _) = task("yolov8"), objects([(5, 3, 50, 60), (52, 5, 95, 60)])
    answer = model.decode(outputs, geometry((640, 960)))
    for key in ("box", "mask"):
        posted = [{"label": "cat", key: it[key]} for it in msgspec.to_builtins(answer)]
        assert model.rightness(read_truth(model, posted), answer) == 1
        assert model.agreement(read_truth(model, posted[:1]), answer[1:]) == 0
    assert model.agreement([], answer) == 0
    with pytest.raises(InputError, match="do not add up"):
        read_truth(model, {"label": "cat", "mask": {"size": [9, 9], "counts": "12"}})
    with pytest.raises(InputError, match="only masks can judge it"):
        read_truth(task("nchw"), {"label": "cat", "box": [1, 1, 5, 5]})


def test_labels_show_that_a_release_has_lost_a_small_class():
    """It covers a hundredth of what is found, as a person in a street does."""
    classes = np.ones((480, 640), int)
    classes[200:260, 300:350] = 2
    truth = compact(
        [Prediction(n, LABELS[n], 1, mask=masks.from_pixels(classes == n)) for n in (1, 2)]
    )
    blind = compact([Prediction(1, "cat", 1, mask=masks.from_pixels(classes > 0))])
    model = task("nchw")
    assert model.agreement(truth, blind) > 0.985
    assert model.rightness(truth, blind) == pytest.approx(0.5, abs=0.01)
    assert check_labelled(model, model, [(truth, blind)] * 20, [truth] * 20).outcome == "fail"
    assert check_labelled(model, model, [(truth, truth)] * 20, [truth] * 20).outcome == "pass"


def test_a_posted_mask_makes_no_other_grow():
    model, whole = task("nchw"), np.ones((48, 64), bool)
    answer = [Prediction(1, "cat", 1, mask=masks.from_pixels(whole))]
    thin, huge = (masks.encode(np.array([0, 5 * it]), (5, it)) for it in (2**23, 2**24))
    assert masks.least_size([thin, answer[0].mask]) == (5, 64)
    assert model.agreement([Prediction(1, "cat", 1, mask=thin)], answer) == 1
    with pytest.raises(InputError, match="larger than any picture"):
        read_truth(model, {"label": "cat", "mask": msgspec.to_builtins(huge)})


def test_a_recorded_map_is_coarse_and_keeps_a_small_thing():
    pixels = np.zeros((480, 640), bool)
    pixels[101:104, 201:204] = True
    (recorded,) = compact([Prediction(1, "cat", 1, mask=masks.from_pixels(pixels))])
    assert np.argwhere(pixels_of(recorded.mask)).tolist() == [[101 // 20, 201 * 24 // 640]]
    assert task("nchw").agreement([recorded], [recorded]) == 1


@pytest.mark.parametrize(("x", "y", "size"), [(3, 2, (9, 12)), (4, 0, (6, 11)), (0, 0, (6, 7))])
def test_masks_are_moved_joined_and_compared_as_their_pixels_are(x, y, size):
    a, b = np.random.default_rng(0).random((2, 6, 7)) < 0.7
    first, second = map(masks.from_pixels, (a, b))
    whole = np.zeros(size, bool)
    whole[y : y + 6, x : x + 7] = a
    assert masks.placed(first, x, y, size) == masks.from_pixels(whole)
    assert masks.union([first, second]) == masks.from_pixels(a | b)
    assert masks.shared_area(first, second) == (a & b).sum()


@pytest.mark.parametrize(
    "change",
    [
        {"best": np.full((4, 5), 2, np.uint16)},
        {"best": np.zeros((0, 5), np.uint16)},
        {"best": np.zeros((4, 5), np.uint8)},
        {"scores": np.zeros(39, "f")},
        {"steps": (-1, 1)},
        {"step": 0},
        {"y": (0, 9, 0.5, 0)},
        {"x": (3, 3, 0.5, 0)},
    ],
)
def test_the_binding_refuses_what_would_reach_outside_its_arrays(change):
    good = {"best": np.ones((4, 5), np.uint16), "scores": np.zeros(40, "f"), "steps": (2, 1)}
    good |= {"step": 9, "y": (0, 8, np.nan, 0), "x": (0, 10, np.inf, -1e300), "size": (8, 10)}
    assert np.frombuffer(_native.upscale(*good.values()), np.int64).tolist() == [0, 1, 80, -1]
    with pytest.raises(ValueError, match=r"no score|empty|wrong rank"):
        _native.upscale(*(good | change).values())
    with pytest.raises(ValueError, match="do not ascend"):
        masks.encode(np.array([5, 3]), (8, 10))
