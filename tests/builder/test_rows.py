"""Regression, anomalies and classes from rows, against scikit-learn's own answers and metrics."""

import json
import re

import numpy as np
import onnx
import pytest
from skl2onnx.common.data_types import DoubleTensorType
from sklearn import metrics
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import IsolationForest, RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, OneClassSVM

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.comparison.releases import compare_releases
from edgefleet_builder.metrics.values import AbsoluteError, RankedScores
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.spec import Budget
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.tasks import OutputSpec
from tests.builder import pumps
from tests.builder.detectors import checked
from tests.builder.models import Graph, write_spec
from tests.builder.pumps import COLUMNS, MEAN, STD, export, fitted, readings, write_table
from tests.support.marks import slow
from tests.support.processes import OPERATOR, call, call_json

ROWS, POWER, _ = readings(150, 2)
FIRST = dict(zip(COLUMNS, ROWS[0].tolist(), strict=True))


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def drafted(folder, data):
    draft = write_draft(folder / "model.onnx", spec := folder / "draft.toml", data=folder / data)
    return draft.task, checked(spec)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (LinearRegression(), np.float64),
        (RandomForestRegressor(5, max_depth=6, random_state=0), np.float64),
        (scaled(SVR(C=100)), np.float64),
        (scaled(Ridge()), np.float32),
    ],
)
def test_a_regressors_default_export_answers_as_scikit_learn(model, dtype, tmp_path):
    pumps.power_project(tmp_path, fitted(model, *readings(200, 0)[:2]), dtype)
    task, job = drafted(tmp_path, "evaluation.csv")
    assert (task, job.spec.data.targets) == ("regression", ("power",))
    assert job.reference.predict(FIRST)[0].values == pytest.approx(model.predict(ROWS[:1]), abs=0.1)
    skill = metrics.d2_absolute_error_score(POWER, model.predict(ROWS))
    score = Evaluator(job).reference
    assert score.score == pytest.approx(100 * skill, abs=0.1)
    said = float(re.findall(r"\d+\.\d+", score.note)[0])
    assert said == pytest.approx(metrics.mean_absolute_error(POWER, model.predict(ROWS)), rel=0.01)


def test_a_target_is_found_among_the_columns(tmp_path):
    pumps.power_project(tmp_path)
    write_table(tmp_path / "first.csv", np.column_stack([POWER, ROWS]), ["watts", *COLUMNS])
    _, job = drafted(tmp_path, "first.csv")
    assert (job.reference.spec.rows.columns, job.spec.data.targets) == (tuple(COLUMNS), ("watts",))


def test_an_input_for_each_column_is_matched_by_name(tmp_path):
    names = ["temp (C)", "pressure", "flow", "vibration"]
    model = make_pipeline(ColumnTransformer([("all", StandardScaler(), [0, 1, 2, 3])]), Ridge())
    types = [(name, DoubleTensorType([None, 1])) for name in names]
    export(fitted(model, ROWS, POWER), tmp_path / "model.onnx", initial_types=types)
    write_table(tmp_path / "rows.csv", ROWS[:, ::-1], names[::-1], power=POWER)
    _, job = drafted(tmp_path, "rows.csv")
    (answer,) = job.reference.predict(json.dumps(dict(zip(names, ROWS[0], strict=True))).encode())
    assert answer.values == pytest.approx(model.predict(ROWS[:1]))


@pytest.mark.parametrize(
    ("model", "dtype", "names", "options"),
    [
        (scaled(LogisticRegression()), np.float64, ["low", "high", "medium"], {}),
        (scaled(LogisticRegression()), np.float32, ["low", "high", "low"], {"zipmap": False}),
        (RandomForestClassifier(5, random_state=0), np.float32, [7, 1, 7], {}),
    ],
)
def test_a_classifiers_default_export_brings_its_names(model, dtype, names, options, tmp_path):
    classes = np.array(names)[np.digitize(POWER, [480, 520])]
    export(fitted(model, ROWS, classes), tmp_path / "model.onnx", dtype, options=options or None)
    write_table(tmp_path / "rows.csv", ROWS, state=classes)
    task, job = drafted(tmp_path, "rows.csv")
    got = {it.label: it.score for it in job.reference.predict(FIRST)}
    wanted = dict(zip(map(str, model.classes_), model.predict_proba(ROWS[:1])[0], strict=True))
    assert (task, got) == ("classification", pytest.approx(wanted, abs=1e-3))
    assert Evaluator(job).reference.score == pytest.approx(100 * model.score(ROWS, classes))


def test_an_svc_without_probabilities_is_refused(tmp_path):
    export(fitted(SVC(), ROWS, POWER > 500), tmp_path / "model.onnx")
    with pytest.raises(InputError, match="gives margins"):
        write_draft(tmp_path / "model.onnx", tmp_path / "model.toml")


@pytest.mark.parametrize(
    "model", [IsolationForest(n_estimators=8, random_state=0), scaled(OneClassSVM(gamma=1)), None]
)
def test_anomalies_score_high_and_the_threshold_comes_from_normal_rows(model, tmp_path):
    spec = pumps.fault_project(
        tmp_path, None if model is None else fitted(model, readings(300, 0)[0])
    )
    assert write_draft(tmp_path / "model.onnx", tmp_path / "draft.toml").task == "anomaly"

    def scores(rows):
        if model is not None:
            return -model.decision_function(rows)
        return np.square(pumps.autoencoder().predict(given := (rows - MEAN) / STD) - given).mean(1)

    job, (rows, _, flags) = checked(spec), readings(300, 4, faulty=0.15)
    wanted = 100 * metrics.roc_auc_score(flags, scores(rows))
    assert Evaluator(job).reference.score == pytest.approx(wanted, abs=0.1)
    (answer,) = job.reference.predict(rows[0])
    assert answer.score == pytest.approx(scores(rows[:1])[0], rel=0.01)
    rows, _, flags = readings(300, 3, faulty=0.15)
    alarms = scores(rows[~flags]) > job.reference.task.options["threshold"]
    assert 0 < alarms.mean() <= 0.01


def test_a_threshold_that_tells_nothing_apart_stops_the_build(tmp_path):
    def with_threshold(threshold):
        return checked(
            pumps.fault_project(tmp_path, **{"output.options": {"threshold": threshold}})
        )

    with pytest.raises(InputError, match=r"1000 flags none of \d\d anomalies"):
        with_threshold(1000)
    with pytest.raises(InputError, match="flags 100% of the normal"):
        with_threshold(0)
    assert with_threshold(0.1).reference.task.options["threshold"] == 0.1


@pytest.mark.slow
def test_the_server_refuses_a_release_that_finds_no_anomalies(site, tmp_path):
    site.add("one")
    for version, options in (("1", {}), ("2", {"threshold": 1000})):
        spec = pumps.fault_project(
            tmp_path,
            name="faults",
            version=version,
            **{"output.options": options},
            checks={"accept": ["low-score"]},
        )
        assert build(spec, ["cpu"], tmp_path / version).passed
        site.client.publish(tmp_path / version)
    assert site.roll_out("1", model="faults")["state"] == "completed"
    with pytest.raises(edgefleet.EdgefleetError, match="finds 'normal' in 300 of 300"):
        site.start_rollout("2", model="faults")


@pytest.mark.parametrize(("output", "is_int8"), [("score", False), slow("copy", True)])
@pytest.mark.slow
def test_int8_may_not_take_an_extreme_reading_for_normal(output, is_int8, tmp_path):
    g, random = Graph(), np.random.RandomState(0)
    kept = np.linalg.qr(random.randn(4, 4))[0][:, :2]
    g.add("MatMul", "copy", g.add("MatMul", "code", "x", kept), kept.T.copy())
    if output == "score":
        error = g.add("Sub", "error", "x", "copy")
        g.add("ReduceMean", "score", g.add("Mul", "squares", error, error), axes=[1])
    model = g.model({"x": [None, 4]}, {output: [None, 1 if output == "score" else 4]})
    onnx.save(model, tmp_path / "model.onnx")
    data = {it: f"{it}.csv" for it in ("calibration", "evaluation")}
    for name in data.values():
        write_table(tmp_path / name, random.randn(600, 4))
    spec = write_spec(tmp_path / "model.toml", task="anomaly", data=data)
    (artifact,) = build(spec, ["x86-cpu"], tmp_path / "out").artifacts
    pipeline = edgefleet.Pipeline.open(tmp_path / "out")
    assert [pipeline.predict(it)[0].label for it in 50 * np.eye(4)] == ["anomalous"] * 4
    assert (artifact.precision == "int8") == is_int8


def test_auc_counts_ties_as_scikit_learn_does():
    random = np.random.RandomState(0)
    flags = random.rand(200, 1) < 0.3
    scores = np.rint(2 * random.rand(200, 1) + flags)
    metric = RankedScores(OutputSpec(options={"threshold": 2.5}), Budget(), list(flags))
    wanted = metrics.roc_auc_score(flags.ravel(), scores.ravel())
    assert metric.score(zip(scores, scores, strict=True)).score == pytest.approx(100 * wanted)
    with pytest.raises(ModelError, match="differs by more than max_drop"):  # The same AUC.
        metric.score(zip(scores, scores + 1, strict=True))


def test_an_exact_regressor_may_not_lose_a_whole_point():
    truths = np.linspace(0, 400, 100)[:, None]
    metric = AbsoluteError(OutputSpec(), Budget(), list(truths))
    with pytest.raises(ModelError, match=r"MAE is 0\.6, and the source's is 0\.1.*grow by 5%"):
        metric.score(zip(truths + 0.1, truths + 0.6, strict=True))


@pytest.mark.parametrize("layout", ["rows-first", "columns-first"])
def test_windows_of_a_series_reach_the_model_oldest_first(layout, tmp_path):
    g, shape = Graph(), [None, 6, 4] if layout == "rows-first" else [None, 4, 6]
    weights = np.zeros((6, 4))
    weights[-1, 0], weights[0, 2] = 1, 2  # The last temperature, and the first flow.
    weights = weights if layout == "rows-first" else weights.T
    g.add("MatMul", "level", g.add("Flatten", "flat", "series"), weights.reshape(-1, 1))
    onnx.save(g.model({"series": shape}, {"level": [None, 1]}), tmp_path / "model.onnx")
    path = write_table(tmp_path / "rows.csv", ROWS, target=ROWS[:, 0] + 2 * np.roll(ROWS[:, 2], 5))
    header, *lines = path.read_text().splitlines()
    path.write_text("\n".join([header, *reversed(lines)]))
    _, job = drafted(tmp_path, "rows.csv")
    assert (job.reference.spec.rows.window, job.reference.spec.rows.layout) == (6, layout)
    assert Evaluator(job).reference.score == pytest.approx(100, abs=0.01)
    listed = [dict(zip(COLUMNS, row, strict=True)) for row in ROWS[:6].tolist()]
    (answer,) = job.reference.predict(json.dumps(listed).encode())
    assert answer.values == pytest.approx([ROWS[5, 0] + 2 * ROWS[0, 2]])


@pytest.mark.parametrize("named", [False, True])
def test_arrays_hold_rows_and_several_values(named, tmp_path):
    g, weights = Graph(), np.array([[1, 0], [0, 0], [0, 3], [0, 0]], float)
    g.add("MatMul", "out", "x", weights)
    onnx.save(g.model({"x": [None, 4]}, {"out": [None, 2]}), tmp_path / "model.onnx")
    np.savez(tmp_path / "rows.npz", X=ROWS, y=ROWS @ weights)
    task, job = drafted(tmp_path, "rows.npz")
    if named:
        table = {"task": task, "rows": {"columns": COLUMNS}, "data": {"evaluation": "rows.npz"}}
        job = checked(write_spec(tmp_path / "model.toml", **table))
    assert job.reference.spec.input_kind == ("rows" if named else "tensors")
    assert Evaluator(job).reference.score == pytest.approx(100, abs=0.01)


def test_columns_in_another_order_or_unit_stop_the_build(tmp_path):
    swapped = {"columns": ["flow", "pressure", "temperature", "vibration"]}
    with pytest.raises(InputError, match=r"'temperature' reaches the model at about .* trained on"):
        checked(pumps.power_project(tmp_path, rows=swapped))
    trees = fitted(RandomForestRegressor(2, random_state=0), ROWS * [1, 1, 60, 1], POWER)
    with pytest.raises(InputError, match=r"'flow' reaches the model at about 1\d\..* about \d{3}"):
        checked(pumps.power_project(tmp_path, trees))
    with pytest.raises(InputError, match="With 'flow' and 'temperature' exchanged"):
        checked(pumps.power_project(tmp_path, fitted(Ridge(), ROWS, POWER), rows=swapped))


@pytest.mark.slow
def test_int8_keeps_the_budget_and_no_row_leaves(tmp_path):
    spec = pumps.power_project(tmp_path, budget={"max_drop": 6})
    report = build(spec, ["x86-cpu"], out := tmp_path / "out")
    (artifact,) = report.artifacts
    assert (artifact.precision, report.reference.metric) == ("int8", "MAE skill")
    assert 0 < artifact.drop < 6
    assert "QuantizeLinear" in {
        it.op_type for it in onnx.load(out / "x86-cpu/model.onnx").graph.node
    }
    assert not any("would not reveal" in it for it in artifact.notes)
    manifest = edgefleet.Pipeline.open(out).manifest
    assert {"task:regression", "input:rows"} <= set(manifest.requires)
    assert manifest.recorded_answers is None
    sent = [json.loads((out / it.path).read_bytes()) for it in manifest.known_answer_files]
    sent = (np.array([[row[it] for it in COLUMNS] for row in sent]) - MEAN) / STD
    ours = (np.vstack([readings(120, 1)[0], ROWS]) - MEAN) / STD
    assert abs(sent).max() < 4
    assert abs(sent[:, None] - ours).max(axis=2).min() > 0.01

    answers = call_json(OPERATOR, "run", out, tmp_path / "evaluation.csv", "--draw", out / "a.png")
    assert [it["line"] for it in answers] == list(range(2, 152))
    assert np.abs(np.ravel([it["values"] for it in answers]) - POWER).mean() < 6
    assert (out / "a.png").stat().st_size > 5000


@pytest.mark.slow
def test_a_network_that_cannot_be_calibrated_is_not_called_int8(tmp_path):
    model = make_pipeline(SimpleImputer().fit(ROWS), pumps.power_model())
    (artifact,) = build(
        pumps.power_project(tmp_path, model), ["x86-cpu"], tmp_path / "out"
    ).artifacts
    operators = {it.op_type for it in onnx.load(tmp_path / "out/x86-cpu/model.onnx").graph.node}
    assert ("QuantizeLinear" in operators) == (artifact.precision != "fp32")


@pytest.mark.slow
def test_trees_stay_in_float_and_a_target_without_them_is_refused(tmp_path):
    model = fitted(RandomForestRegressor(5, random_state=0), *readings(200, 0)[:2])
    targets = ["arm-cpu", "intel-cpu", "intel-npu", "jetson", "arm-litert"]
    arm, *others = build(pumps.power_project(tmp_path, model), targets, tmp_path / "out").artifacts
    assert (arm.status, arm.precision) == ("passed", "fp32")
    assert any("no layer with weights" in it for it in arm.notes)
    for artifact in others:
        assert artifact.status == "refused"
        assert "TreeEnsembleRegressor" in artifact.reason


@pytest.mark.slow
def test_other_units_or_columns_may_not_replace_a_release(tmp_path):
    build(pumps.power_project(tmp_path), ["cpu"], tmp_path / "1")

    def objections(spec):
        build(spec, ["cpu"], tmp_path / "2")
        return " ".join(compare_releases(spec, tmp_path / "2", [tmp_path / "1"])[0].objections)

    assert not objections(pumps.power_project(tmp_path, pumps.power_model(5), version="2"))
    for change, names, message in (
        (lambda it: it * [1, 1, 60, 1], COLUMNS, "column 'flow' usually runs from"),
        (lambda it: it[:, ::-1], COLUMNS[::-1], "It takes the columns 'vibration'"),
    ):
        spec = pumps.power_project(tmp_path, pumps.power_model(0, change), version="2")
        write_table(tmp_path / "calibration.csv", change(readings(120, 1)[0]), names)
        write_table(tmp_path / "evaluation.csv", change(ROWS), names, power=POWER)
        assert message in objections(spec)


@pytest.mark.slow
def test_rows_are_answered_by_a_real_agent(site, agent_process, tmp_path):
    agent_process.start()
    site.await_online("one")
    for name, project in (("power", pumps.power_project), ("faults", pumps.fault_project)):
        (folder := tmp_path / name).mkdir()
        call(OPERATOR, "build", project(folder, name=name), "-t", "x86-cpu", "-o", folder / "out")
        site.client.publish(folder / "out")
        assert site.roll_out("1.0.0", model=name)["state"] == "completed"

    def ask(name, row):
        return agent_process.post(json.dumps(row).encode(), name)

    assert ask("power", {"time": "now"} | FIRST).json()["values"] == [
        pytest.approx(POWER[0], abs=15)
    ]
    usual, faulty = (ask("faults", FIRST | it).json() for it in ({}, {"vibration": 0.7}))
    assert (usual["anomalous"], faulty["anomalous"]) == (False, True)
    assert faulty["score"] > 10 * usual["score"]
    for row in ({"flow": 1}, FIRST | {"temperature": "hot"}):
        refused = ask("power", row)
        assert (refused.status_code, "'temperature'" in refused.text) == (400, True)
    tensor = {"name": "X", "datatype": "FP32", "shape": [2, 4], "data": [0.0] * 8}
    raw = agent_process.http.post(
        f"{agent_process.url}/v2/models/faults/infer", json={"inputs": [tensor]}
    )
    assert len(raw.raise_for_status().json()["outputs"][0]["data"]) == 8
