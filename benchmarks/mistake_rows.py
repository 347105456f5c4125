"""The releases of the `mistakes` benchmark that take rows. The pump's readings are made up."""

import json

from sklearn.ensemble import GradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from tests.builder import pumps
from tests.builder.pumps import COLUMNS, MEAN, STD, export, fitted, readings, write_table

SWAPPED = ["flow", "pressure", "temperature", "vibration"]
PER_HOUR = [1, 1, 60, 1]


def power(folder):
    """Gives the arguments of a `Family`, from its target on."""

    def data(name, units=1, watts=1):
        write_table(folder / f"{name}-calibration.csv", readings(300, 1)[0] * units)
        rows, drawn, _ = readings(400, 2)
        write_table(folder / f"{name}-plain.csv", rows * units)
        write_table(folder / f"{name}.csv", rows * units, power=drawn * watts)
        files = {"labelled": f"{name}.csv", "unlabelled": f"{name}-plain.csv"}
        return files | {"data": {"calibration": f"{name}-calibration.csv"}}

    def model(name, made):
        return {"source": export(made, folder / f"{name}.onnx").name}

    def trees(name, order=slice(None), units=1, watts=1):
        rows, drawn, _ = readings(2000, 5)
        made = GradientBoostingRegressor(random_state=0)
        return model(name, fitted(made, rows[:, order] * units, drawn * watts))

    spec = {"task": "regression", "rows": {"columns": COLUMNS}, "data": data("good")["data"]}
    mistakes = {
        "two columns swapped in the spec": trees("trees") | {"rows": {"columns": SWAPPED}},
        "trained on swapped columns": trees("swapped", [2, 1, 0, 3]),
        "flow by the hour, in its data too": trees("hourly", units=PER_HOUR)
        | data("hourly", PER_HOUR),
        "flow by the hour, in training only": trees("hourly", units=PER_HOUR),
        "kilowatts for watts": trees("kilo", watts=0.001) | data("kilo", watts=0.001),
    }
    honest = {"a retraining": model("again", pumps.power_model(7))}
    spec |= trees("good")
    return "cpu", spec, "good.csv", "good-plain.csv", _traffic(0), mistakes, honest


def faults(folder):
    write_table(folder / "calibration.csv", readings(600, 1)[0])
    rows, _, flags = readings(600, 2, faulty=0.1)
    write_table(folder / "plain.csv", rows)
    write_table(folder / "labelled.csv", rows, anomaly=flags.astype(int))

    def model(name, made):
        return {"source": export(made, folder / f"{name}.onnx").name}

    scaling = {"columns": COLUMNS, "mean": MEAN.tolist(), "std": STD.tolist()}
    spec = {"task": "anomaly", "rows": scaling, "data": {"calibration": "calibration.csv"}}
    again = model("again", pumps.autoencoder(7))
    unscaled = {"rows": {"mean": 0, "std": 1}}
    machine = make_pipeline(StandardScaler(), OneClassSVM(gamma=1, nu=0.05))
    mistakes = {
        "no standardisation": again | unscaled,
        "two columns swapped in the spec": again | {"rows": {"columns": SWAPPED}},
        "a threshold that nothing passes": again | {"output.options": {"threshold": 1000}},
        "a threshold that most rows pass": again | {"output.options": {"threshold": 0.0005}},
        "standardised twice": model("svm", fitted(machine, readings(300, 0)[0])),
    }
    spec |= model("good", pumps.autoencoder())
    return (
        "cpu",
        spec,
        "labelled.csv",
        "plain.csv",
        _traffic(0.1),
        mistakes,
        {"a retraining": again},
    )


def _traffic(faulty):
    rows = readings(1000, 9, faulty)[0].tolist()
    return [json.dumps(dict(zip(COLUMNS, it, strict=True))).encode() for it in rows]
