import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from edgefleet_targets.privacy import silence_vendors

pytest_plugins = [
    "tests.support.fixtures",
    "tests.support.browser",
    "tests.support.engines",
    "tests.support.valuables",
]
pytest.register_assert_rewrite("tests.support")

silence_vendors()  # Some tests import vendors' libraries themselves.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engines",
        action="store_true",
        help="Run only the tests that open a site, with PostgreSQL and S3 behind it.",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("engines"):
        config.hook.pytest_deselected(
            items=[it for it in items if "open_site" not in it.fixturenames]
        )
        items[:] = [it for it in items if "open_site" in it.fixturenames]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through every imported library again.


@pytest.fixture(scope="session")
def require():
    """`require(found, what)` skips a test that lacks something, with the reason. In CI it fails."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
        return found

    return check


@pytest.fixture(scope="session")
def test_data(require):
    folder = os.environ.get("EDGEFLEET_TEST_DATA")
    require(folder and Path(folder).is_dir(), "real models and photos in EDGEFLEET_TEST_DATA")
    return Path(folder).resolve()
