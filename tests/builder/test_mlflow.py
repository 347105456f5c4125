"""Against a real MLflow server, and the real SDK of Kubeflow Pipelines."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

import edgefleet
from edgefleet_common.errors import EdgefleetError, InputError
from tests.builder.environments import ROOT, run, side
from tests.builder.models import classifier_project, picture
from tests.support.engines import Engine, free_ports
from tests.support.processes import OPERATOR, call_json

REGISTER = """
import mlflow, onnx
with mlflow.start_run():
    model = onnx.load("model.onnx")
    mlflow.onnx.log_model(model, name="m", registered_model_name="colours", pip_requirements=[])
mlflow.MlflowClient().set_registered_model_alias("colours", "champion", 1)
"""


class Mlflow(Engine):
    leaves_children = True

    def __init__(self, environment):
        super().__init__()
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self.command = ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false"]
        self.command += [environment / "bin/python", "-Im", "mlflow", "server", "--port", port]
        self.command += ["--workers", 1, "--backend-store-uri", "sqlite:///store.db"]

    def answers(self):
        return httpx.get(f"{self.url}/health", trust_env=False).is_success


@pytest.fixture
def server(require, monkeypatch):
    with Mlflow(side(require, "platforms")) as engine:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", engine.url)
        yield engine


def test_a_build_is_logged_to_a_store_on_this_machine(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := f"sqlite:///{tmp_path}/store.db")
    report = edgefleet.build(classifier_project(tmp_path), ["cpu"], "out", mlflow="edge")
    client = MlflowClient(store)
    (logged,) = client.search_runs(client.get_experiment_by_name("edge").experiment_id)
    assert logged.data.metrics["cpu/bytes"] == report.artifacts[0].bytes
    sent = [it.path for it in client.list_artifacts(logged.info.run_id, "release")]
    assert sorted(sent) == ["release/cpu", "release/report.json"]


@pytest.mark.slow
def test_a_registered_model_is_built_and_the_build_is_logged(require, server, tmp_path):
    from mlflow import MlflowClient

    spec = classifier_project(tmp_path, source="models:/colours@champion")
    run(side(require, "platforms") / "bin/python", "-Ic", REGISTER, cwd=tmp_path)
    (tmp_path / "model.onnx").unlink()
    command = ["build", spec, "-t", "cpu,arm-cpu", "-o", tmp_path / "out", "--mlflow", "edge"]
    report = call_json(OPERATOR, *command)

    client = MlflowClient(server.url)
    (logged,) = client.search_runs(client.get_experiment_by_name("edge").experiment_id)
    assert (logged.info.run_name, logged.info.status) == ("test:1.0.0", "FINISHED")
    for artifact in report["artifacts"]:
        for key in ("score", "drop", "bytes"):
            assert logged.data.metrics[f"{artifact['target']}/{key}"] == artifact[key]
    assert logged.data.params["arm-cpu/precision"] == "int8"
    (tmp_path / "back").mkdir()
    release = client.download_artifacts(logged.info.run_id, "release", str(tmp_path / "back"))
    sent = [it.path for it in client.list_artifacts(logged.info.run_id, "release")]
    assert sorted(sent) == ["release/arm-cpu", "release/cpu", "release/report.json"]
    pipeline = edgefleet.Pipeline.open(release, "arm-cpu")
    assert pipeline.predict(picture(1))[0].label == "green"
    origin = pipeline.manifest.origin
    assert (origin.location, origin.revision) == ("models:/colours@champion", "1")

    spec = classifier_project(tmp_path, source="models:/colours/2")
    with pytest.raises(InputError, match=r"Cannot fetch models:/colours/2: .*not found"):
        edgefleet.build(spec, ["cpu"], tmp_path / "other")
    server.stop()
    with pytest.raises(EdgefleetError, match="Cannot open the experiment"):
        edgefleet.build(classifier_project(tmp_path), ["cpu"], tmp_path / "other", mlflow="edge")
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_the_kubeflow_component_compiles_and_its_command_builds(require, tmp_path):
    script = ROOT / "deploy/kubeflow/pipeline.py"
    run(side(require, "platforms") / "bin/python", "-I", script, "builder:1", cwd=tmp_path)
    for name in ("component.yaml", "pipeline.yaml"):
        executors = yaml.safe_load((tmp_path / name).read_text())["deploymentSpec"]["executors"]
        container = executors["exec-edgefleet-build"]["container"]
        assert container["image"] == "builder:1"
    classifier_project(tmp_path)
    words = container["command"] + container["args"]
    for placeholder, value in {
        "{{$.inputs.artifacts['project'].path}}": tmp_path,
        "{{$.inputs.parameters['targets']}}": "cpu,arm-cpu",
        "{{$.outputs.artifacts['release'].path}}": tmp_path / "outputs/release",
    }.items():
        words = [word.replace(placeholder, str(value)) for word in words]
    subprocess.run(words, check=True, env=os.environ | {"PATH": str(Path(sys.executable).parent)})
    assert edgefleet.Pipeline.open(tmp_path / "outputs/release", "arm-cpu").target == "arm-cpu"
