import pytest

from edgefleet_builder import build
from tests.builder.models import classifier_project


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Tests only read it."""
    folder = tmp_path_factory.mktemp("exchange")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", str(folder / "cache"))
        spec = classifier_project(folder, version="1.0+b")
        assert build(spec, ["cpu", "arm-cpu", "jetson"], folder / "release").passed
    return folder / "release"
