"""Made-up readings of a pump, and scikit-learn's models of them as skl2onnx exports them."""

import csv
import warnings

import numpy as np
import onnx
from skl2onnx import to_onnx
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.builder.models import write_spec

COLUMNS = ["temperature", "pressure", "flow", "vibration"]
MEAN, STD = np.array([60, 101_300, 12, 0.4]), np.array([8, 40, 3, 0.05])
OPSETS = {"": 18, "ai.onnx.ml": 3}


def readings(count, seed, faulty=0.0):
    """Returns rows, the power that each draws, and whether it is faulty.

    Two hidden causes move the four columns together. A fault breaks that, within the usual ranges.
    """
    random = np.random.RandomState(seed)
    causes = random.standard_normal((count, 2)) @ [[1, 0.6, 0, -0.7], [0, 0.8, 1, 0.7]]
    apart, flags = causes + random.normal(0, 0.08, causes.shape), random.rand(count) < faulty
    apart[flags, 3] += random.choice([-1.5, 1.5], flags.sum())
    power = 500 + 40 * apart[:, 0] + 25 * apart[:, 2] + 10 * np.abs(apart[:, 3])
    return (MEAN + STD * apart).round(4), power + random.normal(0, 4, count), flags


def write_table(path, rows, names=COLUMNS, **more):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["time", *names, *more])
        for at, row in enumerate(rows.tolist()):
            moment = f"2026-03-01 {at // 60 % 24:02}:{at % 60:02}:00"
            table.writerow([moment, *row, *(it[at] for it in more.values())])
    return path


def fitted(model, rows, answers=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Few iterations are enough here.
        return model.fit(rows, answers)


def network(*layers, seed=0):
    return MLPRegressor(hidden_layer_sizes=layers, solver="lbfgs", max_iter=60, random_state=seed)


def power_model(seed=0, change=lambda rows: rows):
    rows, power, _ = readings(300, seed)
    model = make_pipeline(StandardScaler(), network(24, 16, seed=seed))
    fitted(model, change(rows), (power - 500) / 50)
    last = model[-1]
    last.coefs_[-1], last.intercepts_[-1] = 50 * last.coefs_[-1], 50 * last.intercepts_[-1] + 500
    return model


def autoencoder(seed=0):
    """Of standardised rows."""
    rows = (readings(300, seed)[0] - MEAN) / STD
    return fitted(network(16, 2, 16, seed=seed).set_params(activation="identity"), rows, rows)


def export(model, path, dtype=np.float32, width=4, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = None if "initial_types" in options else np.zeros((1, width), dtype)
        onnx.save(to_onnx(model, given, **options), path)
    return path


def power_project(folder, model=None, dtype=np.float32, **changes):
    export(power_model() if model is None else model, folder / "model.onnx", dtype)
    write_table(folder / "calibration.csv", readings(120, 1)[0])
    rows, power, _ = readings(150, 2)
    write_table(folder / "evaluation.csv", rows, power=power)
    data = {"calibration": "calibration.csv", "evaluation": "evaluation.csv"}
    return write_spec(folder / "model.toml", **{"task": "regression", "data": data} | changes)


def fault_project(folder, model=None, **changes):
    """Its calibration data holds faults too, which must not raise the threshold."""
    export(autoencoder() if model is None else model, folder / "model.onnx", target_opset=OPSETS)
    for name, seed in (("calibration", 3), ("evaluation", 4)):
        rows, _, flags = readings(300, seed, faulty=0.15)
        write_table(folder / f"{name}.csv", rows, broken=flags.astype(int))
    data = {"calibration": "calibration.csv", "evaluation": "evaluation.csv"}
    scaling = {} if model is not None else {"rows": {"mean": MEAN.tolist(), "std": STD.tolist()}}
    return write_spec(
        folder / "model.toml", **{"task": "anomaly", "data": data} | scaling | changes
    )
