"""Downloads a model from MLflow's registry, and logs a build to an MLflow experiment.

MLflow's own variables, such as MLFLOW_TRACKING_URI, say where the server is.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_builder.errors import one_line
from edgefleet_builder.report import Report
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.build_figures import REPORT_FILE
from edgefleet_ota.formats import digest_of
from edgefleet_ota.manifest import Origin

_ADDRESS = re.compile(r"models:/([^/@]+)(?:/([0-9]+)|@([\w-]+))", re.IGNORECASE)


def download_model(address: str) -> tuple[Path, str]:
    """Downloads a model into the cache, and returns its folder and its version."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"{address} should be like models:/NAME/3 or models:/NAME@champion.")
    name, number, alias = parts.groups()
    with _client(f"Cannot fetch {address}") as client:
        from mlflow.artifacts import download_artifacts

        if alias:
            found = client.get_model_version_by_alias(name, alias)
        else:
            found = client.get_model_version(name, number)
        key = (client.tracking_uri, name, found.version, found.source, found.creation_timestamp)
        entry = cache_folder() / "downloads" / digest_of(repr(key).encode())
        if not entry.exists():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=cache_folder()) as folder:
                uri, place = f"models:/{name}/{found.version}", str(Path(folder, "model"))
                Path(download_artifacts(uri, dst_path=place)).rename(entry)
    entry.touch()
    prune(entry.parent)
    return entry, str(found.version)


@dataclass(frozen=True)
class Experiment:
    id: str

    def log(self, report: Report, origin: Origin, release: Path) -> None:
        """Logs one run, with each target's figures and the files that this build wrote."""
        with _client(f"The release is in {release}, but MLflow did not take it") as client:
            name = f"{report.name}:{report.version}"
            run = client.create_run(self.id, run_name=name).info.run_id
            for key, value in _parameters(report, origin).items():
                client.log_param(run, key, value)
            for key, figure in _figures(report).items():
                if figure is not None:
                    client.log_metric(run, key, figure)
            passed = [it.target for it in report.artifacts if it.status == "passed"]
            for entry in (REPORT_FILE, *passed):  # Not the report's page, which shows samples.
                client.log_artifact(run, release / entry, "release")
            client.set_terminated(run, "FINISHED" if report.passed else "FAILED")


def open_experiment(name: str) -> Experiment:
    with _client(f"Cannot open the experiment {name!r}") as client:
        found = client.get_experiment_by_name(name)
        if found and found.lifecycle_stage != "active":
            raise InputError(f"The experiment {name!r} is deleted. Restore it, or name another.")
        return Experiment(found.experiment_id if found else client.create_experiment(name))


def _parameters(report: Report, origin: Origin) -> dict[str, object]:
    found: dict[str, object] = {
        "source": origin.location,
        "source_sha256": origin.sha256,
        "metric": report.reference.metric,
        "budget": report.reference.budget,
    }
    for artifact in report.artifacts:
        for key in ("status", "precision", "recipe"):
            found[f"{artifact.target}/{key}"] = getattr(artifact, key)
    return found


def _figures(report: Report) -> dict[str, float | None]:
    source = report.reference
    found: dict[str, float | None] = {"source/score": source.score, "source/bytes": source.bytes}
    for it in report.artifacts:
        found |= {f"{it.target}/{key}": getattr(it, key) for key in ("score", "drop", "bytes")}
        found[f"{it.target}/p50_ms"] = it.performance.p50_ms if it.performance else None
    return found


@contextmanager
def _client(failure: str) -> Iterator[Any]:
    """Opens an MLflow client. Its errors become Edgefleet's, and start with `failure`."""
    if not os.environ.get("MLFLOW_TRACKING_URI"):  # It would start a store in this folder.
        raise InputError(f"{failure}: set MLFLOW_TRACKING_URI to your MLflow server.")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The default takes 4 minutes.
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
    except ImportError as error:
        raise EdgefleetError(f"{failure}: install Edgefleet's extra `mlflow`.") from error
    try:
        yield MlflowClient()
    except MlflowException as error:
        is_user_error = error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
        kind = InputError if is_user_error else EdgefleetError
        raise kind(f"{failure}: {one_line(error.message)}") from error
