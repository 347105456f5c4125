import pytest

from tests.support.language import use_llama_cpp


@pytest.fixture(autouse=True)
def programs(require, monkeypatch):
    use_llama_cpp(require, monkeypatch)
