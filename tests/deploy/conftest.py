import pytest

from tests.deploy.files import find_tool


@pytest.fixture(scope="session")
def tool(require):
    """`tool(name)` is the path of a program that `make setup` or `.ci/deploy-setup` installs."""
    return lambda name: require(find_tool(name), f"{name}: see docs/shipping.md")
