"""What a classifier's outputs mean, and how a multi-label model is scored."""

import numpy as np
import onnx
import pytest

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.graph.scores import Kind, ScoreGraph
from edgefleet_builder.metrics.classes import LabelSets, mean_average_precision
from edgefleet_builder.spec import Budget
from edgefleet_common.errors import InputError
from edgefleet_targets.tasks import MULTI_LABEL, OutputSpec
from tests.builder.data.projects import (
    NAMES,
    RED,
    YELLOW,
    colour_graph,
    lay,
    opened,
    project,
    scores,
)

LOGITS = 10 * np.array(YELLOW) / 255 - 5
SOFTMAX, SIGMOID = np.exp(LOGITS) / np.exp(LOGITS).sum(), 1 / (1 + np.exp(-LOGITS))
MULTI = OutputSpec(multi_label=True, softmax=False, score_threshold=0.5)


def ending(*steps):
    """Each step takes the one before. The last is called `out`."""
    g, last = colour_graph(), "logits"
    for number, step in enumerate(steps, 1):
        operator, *given = (step,) if isinstance(step, str) else step
        inputs = given if "." in [it for it in given if isinstance(it, str)] else [".", *given]
        inputs = [last if isinstance(it, str) and it == "." else it for it in inputs]
        last = g.add(operator, "out" if number == len(steps) else f"step{number}", *inputs)
    return g


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["Identity"], SOFTMAX),
        (["Softmax", ("Reshape", [3, 1]), "Identity"], SOFTMAX),
        (["Softmax", ("QuantizeLinear", 1 / 255), ("DequantizeLinear", 1 / 255)], SOFTMAX),
        (["LogSoftmax"], SOFTMAX),
        (["LogSoftmax", "Exp"], SOFTMAX),
        (["ReduceLogSumExp", ("Sub", "logits", "."), "Exp"], SOFTMAX),
        (["Exp", "ReduceSum", ("Div", "step1", ".")], SOFTMAX),
        (["Exp", "ReduceSum", "Reciprocal", ("Mul", "step1")], SOFTMAX),
        (["Softmax", ("Add", "step1"), ("Mul", 0.5)], SOFTMAX),
        (["Sigmoid", "Flatten"], SIGMOID),
        (["Neg", "Exp", ("Add", 1.0), "Reciprocal"], SIGMOID),
    ],
)
def test_the_graph_says_how_scores_are_read(tmp_path, steps, expected):
    job = opened(tmp_path, ending(*steps), ["out"])
    assert [scores(job, YELLOW)[name] for name in NAMES] == pytest.approx(expected, abs=0.003)
    assert job.reference.spec.output.multi_label == (expected is SIGMOID)


@pytest.mark.parametrize("steps", [[("Mul", 0.01), ("Add", 0.5)], ["Sigmoid", ("Mul", "logits")]])
def test_logits_are_logits_whatever_the_samples_give(tmp_path, steps):
    assert opened(tmp_path, ending(*steps), ["out"]).reference.spec.output.softmax


@pytest.mark.parametrize(
    ("name", "output", "kind"),
    [
        ("mobilenet_v2_1.0_224_quant", "MobilenetV2/Predictions/Softmax", Kind.PROBABILITIES),
        ("yamnet", "tower0/network/layer32/final_output", Kind.INDEPENDENT),
        ("deeplabv3_257_float", "ResizeBilinear_3", Kind.LOGITS),
    ],
)
def test_tflite_graphs_are_read_too(test_data, name, output, kind):
    assert ScoreGraph(test_data / f"models/{name}.tflite").kind(output) is kind


@pytest.mark.parametrize(
    ("step", "output", "message"),
    [
        ("Softmax", {"softmax": True}, "softmax = true, but .* from a Softmax"),
        ("Sigmoid", {"softmax": True}, "softmax = true, but .* from a Sigmoid"),
        ("LogSoftmax", {"softmax": False}, "softmax = false, but .* logarithms"),
        ("Softmax", {"multi_label": True}, "classes exclude each other"),
        ("Exp", {}, "set softmax = true if these are logits"),
        ("ArgMax", {}, "not one score for each class"),
    ],
)
def test_a_spec_that_contradicts_the_graph_is_refused(tmp_path, step, output, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, ending(("Sub", 6.0), step), ["out"], output=output)


def test_probabilities_that_a_layer_merges_are_not_taken_for_logits(tmp_path):
    merging = ending("Softmax", ("MatMul", np.array([[1.0, 0], [1, 0], [0, 1]])))
    with pytest.raises(InputError, match="softmax = false if they are probabilities"):
        opened(tmp_path, merging, ["out"], ["warm", "cold"])
    job = opened(tmp_path, merging, ["out"], ["warm", "cold"], output={"softmax": False})
    assert scores(job, YELLOW)["warm"] == pytest.approx(SOFTMAX[:2].sum(), abs=1e-4)


def test_the_configuration_makes_logits_independent(tmp_path):
    lay(
        tmp_path, {"config.json": {"model_type": "x", "problem_type": "multi_label_classification"}}
    )
    assert scores(opened(tmp_path), YELLOW)["green"] == pytest.approx(SIGMOID[1], abs=1e-4)


def test_a_single_sigmoid_with_two_labels_is_binary(tmp_path):
    g = colour_graph(np.array([[10.0], [0], [0]]))
    job = opened(tmp_path, g, [g.add("Sigmoid", "out", "logits")], ["sound", "rusty"])
    assert scores(job, RED) == pytest.approx({"rusty": 0.982, "sound": 0.018}, abs=1e-3)
    assert job.task.requires(job.reference.spec.output) == ()


def branching():
    g = colour_graph()
    g.add("ArgMax", "class", "logits", axis=1)
    g.add("ReduceMax", "confidence", g.add("Softmax", "y", "logits"))
    g.add("Gemm", "other", "mean", np.ones((3, 3)))
    g.add("Gemm", "another", "mean", np.ones((3, 3)))
    g.add("Gemm", "wide", "mean", np.ones((3, 7)))
    g.add("Identity", "z", "logits")
    return g


@pytest.mark.parametrize(
    "outputs",
    [
        ["class", "y"],
        ["mean", "z"],
        ["wide", "z"],
        ["other", "logits"],
        ["confidence", "z"],
        ["z", "y"],
    ],
)
def test_the_scores_are_found_among_several_outputs(tmp_path, outputs):
    job = opened(tmp_path, branching(), outputs)
    assert scores(job, YELLOW)["red"] == pytest.approx(SOFTMAX[0], abs=1e-4)


def test_two_like_outputs_need_a_name(tmp_path):
    with pytest.raises(InputError, match=r"could be 'other' .* or 'z'"):
        opened(tmp_path, branching(), ["other", "z"])
    job = opened(tmp_path, branching(), ["other", "z"], output={"tensors": ["z"]})
    assert scores(job, RED)["red"] > 0.99
    lay(tmp_path, {"d/red/a.png": RED, "d/green/a.png": YELLOW})
    with pytest.raises(InputError, match="not clear that the model's first output"):
        opened(tmp_path, branching(), ["other", "z"], task="tensor", evaluation="d")


def test_average_precision_counts_ties_at_their_last():
    truths = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 0]], float)
    found = np.array([[0.9, 0.5, 0.1], [0.8, 0.5, 0.1], [0.7, 0.1, 0.1]])
    assert mean_average_precision(found, truths) == pytest.approx(100 * (5 / 6 + 1 / 2) / 2)


def test_without_labels_sets_are_judged_by_f1_and_empty_ones_prove_nothing():
    score = LabelSets(MULTI, Budget(), None).score
    assert score([([0.9, 0.8, 0], [0.9, 0.2, 0]), ([0, 0, 0],) * 2]).score == pytest.approx(200 / 3)
    assert score([([0.3, 0, 0], [0, 0.3, 0])]).score == 0


@pytest.mark.slow
def test_the_forecast_and_the_interval_fit_the_drop_on_other_samples():
    random = np.random.RandomState(0)

    def draw(count):
        logits = random.normal(-1, 2.5, (count, 6))
        p, q = (
            1 / (1 + np.exp(-it)) for it in (logits, logits + random.normal(0, 1, logits.shape))
        )
        truths = [frozenset(np.flatnonzero(it)) for it in random.rand(count, 6) < p]
        return LabelSets(MULTI, Budget(), truths), list(zip(p, q, strict=True))

    metric, pairs = draw(8000)
    drop = metric.score(pairs).drop
    assert metric.forecast(draw(128)[1]) == pytest.approx(drop, rel=0.3)
    intervals = [metric.score(pairs).interval for metric, pairs in map(draw, [200] * 30)]
    assert sum(low < drop < high for low, high in intervals) >= 26


@pytest.mark.slow
def test_a_multi_label_model_is_built_and_served(tmp_path):
    colours = np.random.RandomState(0).choice([20, 60, 190, 240], (40, 3))
    rows = [f"{i}.png,{';'.join(np.array(NAMES)[it > 127])}" for i, it in enumerate(colours)]
    lay(tmp_path, {f"d/{i}.png": tuple(it) for i, it in enumerate(colours.tolist())})
    lay(tmp_path, {"d/truth.csv": "\n".join(["path,labels", *rows])})
    output = {"multi_label": True, "top_k": 1}
    report = build(project(tmp_path, evaluation="d", output=output), ["cpu"], tmp_path / "out")
    assert (report.reference.metric, report.artifacts[0].score) == ("mAP", pytest.approx(100))
    assert MULTI_LABEL in (tmp_path / "out/cpu/manifest.json").read_text()
    answer = edgefleet.Pipeline.open(tmp_path / "out").predict(np.full((8, 8, 3), YELLOW, np.uint8))
    assert {it.label: round(it.score, 2) for it in answer} == {"red": 0.98, "green": 0.98}


@pytest.mark.parametrize(
    "steps",
    [
        ["Exp", "ReduceSum", ("Pow", -1.0), ("Mul", "step1")],
        ["Neg", "Exp", ("Add", 1.0), ("Pow", -1.0)],
        ["Erf", ("Add", 1.0), ("Mul", 0.5)],
        ["Softmax", ("Reshape", [3, 1]), ("MatMul", "step1"), "ReduceMax"],
    ],
)
def test_probabilities_in_an_unusual_spelling_are_not_taken_for_logits(tmp_path, steps):
    with pytest.raises(InputError, match="softmax = false if they are probabilities"):
        opened(tmp_path, ending(*steps), ["out"], labels=None)


def test_a_mask_on_probabilities_makes_no_logits(tmp_path):
    g = colour_graph()
    mask = g.add("Cast", "mask", g.add("Greater", "is_sure", "logits", 0.0), to=1)
    g.add("Mul", "out", g.add("Softmax", "shares", "logits"), mask)
    with pytest.raises(InputError, match="softmax = false if they are probabilities"):
        opened(tmp_path, g, ["out"])


def test_an_l1_norm_and_a_regressors_softmax_give_probabilities(tmp_path):
    g = colour_graph()
    g.add("LpNormalization", "normed", g.add("Exp", "exp", "logits"), p=1)
    line = {"coefficients": np.eye(3).ravel().tolist(), "intercepts": [0.0] * 3, "targets": 3}
    g.add("LinearRegressor", "fit", "logits", domain="ai.onnx.ml", post_transform="SOFTMAX", **line)
    onnx.save(g.model({"image": [1, 3, 8, 8]}, {"normed": [1, 3]}), tmp_path / "a.onnx")
    graph = ScoreGraph(tmp_path / "a.onnx")
    assert {graph.kind("normed"), graph.kind("fit")} == {Kind.PROBABILITIES}
