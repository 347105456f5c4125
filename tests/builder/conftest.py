import pytest

from edgefleet_builder import build
from edgefleet_targets.profiles import builtin_targets
from tests.builder.environments import new_cache
from tests.builder.models import classifier_project, sensor_project


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(folder))
    return folder


def built_for_every_target(factory, project):
    folder = factory.mktemp("every")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", new_cache(factory.mktemp("cache")))
        return folder / "release", build(project(folder), builtin_targets(), folder / "release")


@pytest.fixture(scope="session")
def classifier_release(tmp_path_factory):
    """The folder and the report. Tests only read it."""
    return built_for_every_target(tmp_path_factory, classifier_project)


@pytest.fixture(scope="session")
def sensor_release(tmp_path_factory):
    return built_for_every_target(tmp_path_factory, sensor_project)
