"""OKS mAP against pycocotools, and the decoders of MoveNet and ViTPose against their makers'."""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgefleet_builder.data.shapes import Shape
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics.boxes import SIDE
from edgefleet_builder.metrics.points import OrientedBoxes, Poses
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.spec import Budget
from edgefleet_targets.tasks import ORIENTED, OutputSpec
from edgefleet_targets.tasks.pose import Pose
from edgefleet_targets.tasks.pose_decoders import vitpose
from tests.builder import real_models
from tests.builder.detectors import checked
from tests.builder.environments import framework, run

SIZE = np.array([640, 360])
OUTPUT = OutputSpec(decoder="yolov8", options={"keypoints": 17, "values": 3})
VITPOSE = """
import sys, numpy as np
from transformers import VitPoseImageProcessorPil
centre, size = np.array([[96, 128]]), np.array([[192, 256]]) / 200
maps = np.load(sys.argv[1])
found, scores = VitPoseImageProcessorPil().keypoints_from_heatmaps(maps, centre, size)
np.save(sys.argv[1], np.concatenate([found[0], scores[0]], axis=1))
"""


def by_pycocotools(listing, results):
    truth = COCO()
    truth.dataset = {"info": {}} | listing
    truth.createIndex()
    scoring = COCOeval(truth, truth.loadRes(results), "keypoints")
    for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        step()
    return 100 * scoring.stats[0]


def result(image, category, keypoints, score):
    flat = np.ravel(keypoints).tolist()
    return {"image_id": image, "category_id": category, "keypoints": flat, "score": float(score)}


def made_up_people(seed, jitter):
    """Two classes, with crowds, people with no keypoints, misses, and over 20 in one picture."""
    random, people, rows, shapes, seen = np.random.RandomState(seed), [], [], [], []
    for image in range(24):
        rows.append([]), shapes.append([]), seen.append([])
        for _ in range(random.randint(5) if image else 30):
            corner, sides = random.uniform(0, 200, 2), random.uniform(30, 150, 2)
            kind, crowd, area = (
                random.randint(2) if image else 0,
                random.rand() < 0.1,
                sides.prod() * 0.4,
            )
            flags = random.randint(3, size=17) * (random.rand() > 0.15)
            points = np.column_stack([corner + random.rand(17, 2) * sides, flags])
            people.append(
                result(image, kind, points, 1)
                | {"id": len(people) + 1, "bbox": [*corner, *sides], "area": area}
                | {"iscrowd": int(crowd), "num_keypoints": np.count_nonzero(flags)}
            )
            rows[-1].append([*corner * SIDE / SIZE, *(corner + sides) * SIDE / SIZE, crowd, kind])
            shapes[-1].append(
                Shape(keypoints=tuple(map(tuple, points / [*SIZE, 1])), area=area / SIZE.prod())
            )
            for _ in range(random.randint(3)):
                moved = points + random.normal(0, jitter * random.rand(), (17, 3))
                seen[-1].append([*corner, *corner + sides, random.rand(), kind, *moved.flat, *SIZE])
    listing = {
        "images": [{"id": it} for it in range(24)],
        "annotations": people,
        "categories": [{"id": 0}, {"id": 1}],
    }
    truths = Truths(boxes=[np.reshape(it, (-1, 6)) for it in rows], shapes=shapes)
    return (
        listing,
        truths,
        [np.reshape(sorted(it, key=lambda row: -row[4]), (-1, 59)) for it in seen],
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_score_of_poses_is_that_of_pycocotools(seed):
    (listing, truths, good), (_, _, worse) = (made_up_people(seed, it) for it in (8, 16))
    theirs = [
        by_pycocotools(
            listing,
            [result(n, int(it[5]), it[6:-2], it[4]) for n, rows in enumerate(side) for it in rows],
        )
        for side in (good, worse)
    ]
    score = Poses(OUTPUT, Budget(), truths).score(zip(good, worse, strict=True))
    assert [score.reference, score.score] == pytest.approx(theirs, abs=1e-6)
    assert 0 < score.interval[0] < score.drop < score.interval[1]


def test_without_labels_moved_keypoints_cost_agreement_and_raise_the_forecast():
    metric, (_, _, exact) = Poses(OUTPUT, Budget(), Truths()), made_up_people(0, 0)
    pairs = [list(zip(exact, made_up_people(0, it)[2], strict=True)) for it in (0, 2, 8)]
    drops, errors = [metric.score(it).drop for it in pairs], [metric.error(it) for it in pairs]
    assert drops[0] == errors[0] == 0 < drops[1] < metric.budget < drops[2]
    assert 0 < errors[1] < errors[2]
    nothing = [(it[:0], it[:0]) for it in exact]
    assert metric.score(nothing).interval == (0, 100)


def test_an_oriented_box_is_right_by_its_angle_and_a_crowd_excuses_it():
    corners = np.array([(188, 110), (212, 78), (132, 18), (108, 50)])
    mirrored, box = [320, 0] + corners * [-1, 1], [108, 18, 212, 110]
    shape = Shape(polygons=(tuple(map(tuple, corners / SIZE)),))

    def score(*found, crowd=False):
        true = np.array(
            [[*box * np.tile(SIDE / SIZE, 2), it, 0] for it in (False, True)[: 1 + crowd]]
        )
        rows = np.array([[*box, 0.9 - at / 10, 0, *it.flat, *SIZE] for at, it in enumerate(found)])
        truths = Truths(boxes=[true], shapes=[[shape] * len(true)])
        return (
            OrientedBoxes(OutputSpec(decoder=ORIENTED), Budget(), truths)
            .score([(rows, rows)])
            .score
        )

    assert [score(corners), score(mirrored), score(mirrored, corners)] == [100, 0, 50]
    assert score(mirrored, corners, crowd=True) == 100


@pytest.mark.slow
def test_movenet_answers_as_its_makers_describe_and_scores_as_by_pycocotools(test_data, tmp_path):
    """The picture is padded to a square with black, and y and x are shares of that square."""
    job, results, gaps = checked(real_models.movenet(test_data, tmp_path)), [], []
    listing = json.loads((test_data / "coco_masks/keypoints.json").read_bytes())
    every = Pose(OutputSpec(decoder="movenet", score_threshold=0, options=OUTPUT.options), ())
    for image in listing["images"]:
        path = test_data / "coco_masks/images" / image["file_name"]
        pixels, given = (
            np.asarray(Image.open(path).convert("RGB")),
            job.reference.prepare(path.read_bytes()),
        )
        size = np.array(pixels.shape[1::-1])
        width, height = inner = np.rint(size * 192 / size.max()).astype(int)
        left, top = corner = (192 - inner) // 2
        square = np.zeros((1, 192, 192, 3), np.uint8)
        square[0, top : top + height, left : left + width] = cv2.resize(pixels, (width, height))
        assert np.abs(next(iter(given.tensors.values())).astype(int) - square).max() <= 2
        (raw,) = (outputs := job.reference.outputs(given)).values()
        places = ((raw[0, 0, :, 1::-1] * 192 - corner) * size / inner).clip(0, size)
        points = np.column_stack([places, raw[0, 0, :, 2]])
        gaps.append(np.abs(every.decode(outputs, given.geometry)[0].keypoints - points).max())
        results.append(result(image["id"], 1, points, raw[..., 2].mean()))
    assert max(gaps) < 0.01
    assert Evaluator(job).reference.score == pytest.approx(
        by_pycocotools(listing, results), abs=0.01
    )


@pytest.mark.heavy
def test_vitpose_reads_heatmaps_as_transformers_does(tmp_path):
    random, (y, x) = np.random.RandomState(0), np.indices((64, 48))
    peaks = [(0, 0), (47, 30.2), (20.4, 63), *random.uniform(0, [47, 63], (60, 2))]
    maps = np.array([[0.8 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b in peaks]])
    np.save(
        file := tmp_path / "maps.npy",
        maps := (maps + random.normal(0, 0.01, maps.shape)).astype("f"),
    )
    for package in Path(scipy.__file__).parents[1].glob("scipy*"):  # That environment has none.
        (tmp_path / package.name).symlink_to(package)
    run(
        framework("pytorch"),
        "-c",
        VITPOSE,
        file,
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    (ours,) = vitpose({"maps": maps}, (256, 192), 0, (len(peaks), 3)).points
    gaps = np.abs(ours - np.load(file)).max(axis=1)
    assert gaps.max() < 0.01
