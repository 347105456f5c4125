import pytest

from edgefleet_targets.runtimes.llama_cpp.programs import FOLDER_VARIABLE
from tests.support.language import llama_cpp


@pytest.fixture(autouse=True)
def programs(require, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, llama_cpp(require))
