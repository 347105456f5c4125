import os
import pickle

import pytest

from edgefleet_builder import build
from edgefleet_common.lock import taking_turns
from tests.builder.environments import FREE_TARGETS, new_cache
from tests.builder.models import classifier_project, sensor_project


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(folder))
    return folder


def built_for_every_target(factory, project):
    """Once in a run, by the first of its workers that needs it."""
    own = factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / project.__name__
    folder.mkdir(exist_ok=True)
    with taking_turns(folder / "lock"), pytest.MonkeyPatch.context() as patch:
        if not (saved := folder / "report.pickle").exists():
            patch.setenv("EDGEFLEET_CACHE", new_cache(factory.mktemp("cache")))
            report = build(project(folder), FREE_TARGETS, folder / "release")
            saved.write_bytes(pickle.dumps(report))
        return folder / "release", pickle.loads(saved.read_bytes())


@pytest.fixture(scope="session")
def classifier_release(tmp_path_factory):
    """The folder and the report. Tests only read it."""
    return built_for_every_target(tmp_path_factory, classifier_project)


@pytest.fixture(scope="session")
def sensor_release(tmp_path_factory):
    return built_for_every_target(tmp_path_factory, sensor_project)
